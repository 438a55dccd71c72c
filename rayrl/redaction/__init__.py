"""The one rule for secrets: what counts as one, and how it is kept out of files, messages, workers and the model.

A process learns the secrets of its environment, the run's options and users' source, and hands them to its actors.
Text is masked by those values, and by the shapes that keys have, before it is written or shown.
"""

from .environment import tell_withheld, worker_environment
from .known import LEFT_OUT, MASK, WithSecrets, learn, learn_source, remember
from .masking import SecretScreen, mask, mask_cut_off, mask_data, mask_source, secret_spans
from .options import differ, masking_secrets, without_secrets

__all__ = [
    "LEFT_OUT",
    "MASK",
    "SecretScreen",
    "WithSecrets",
    "differ",
    "learn",
    "learn_source",
    "mask",
    "mask_cut_off",
    "mask_data",
    "mask_source",
    "masking_secrets",
    "remember",
    "secret_spans",
    "tell_withheld",
    "without_secrets",
    "worker_environment",
]
