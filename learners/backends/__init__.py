"""The libraries that spread training over ranks, behind one interface."""

from rayrl.algorithms.auxiliary import Head
from rayrl.config import Config
from rayrl.device import Device

from .. import mesh
from .base import Backend, Model

__all__ = ["Backend", "Model", "create_backend"]


def create_backend(config: Config, device: Device, head: Head = "tokens") -> Backend:
    """Loads the model into the configured backend. Collective; `torch.distributed` must be initialised."""
    if config.learner.backend == "fsdp":
        from .fsdp import FsdpBackend

        return FsdpBackend(config, device, head)

    mesh.lend_to_deepspeed(device.kind)
    from .zero import ZeroBackend

    return ZeroBackend(config, device, head)
