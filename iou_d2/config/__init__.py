"""Loading, editing and saving configs."""

from ..lazy import build
from .integration import add_methods
from .loading import load_config
from .saving import save_config, unpickle

apply_methods = add_methods  # its name in config files

__all__ = ["add_methods", "apply_methods", "build", "load_config", "save_config", "unpickle"]
