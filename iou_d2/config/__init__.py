"""Loading, editing and saving configs."""

from ..lazy import build
from .integration import add_methods
from .loading import load_config
from .saving import save_config, unpickle

__all__ = ["add_methods", "build", "load_config", "save_config", "unpickle"]
