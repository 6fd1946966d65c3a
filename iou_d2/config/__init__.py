"""Loading, editing and saving configs."""

from .loading import load_config, save_config
from .methods import apply_methods
from .nodes import build

__all__ = ["apply_methods", "build", "load_config", "save_config"]
