"""The options of a run. Nothing here imports torch, ray or transformers."""

from .loading import Settings, load_config, with_options
from .schema import Config

__all__ = ["Config", "Settings", "load_config", "with_options"]
