"""Methods: named edits of a config."""

from . import papers, zoom_and_freeze  # noqa: F401, as they fill the table in this order
from .registry import METHODS, apply_methods, register_method

__all__ = ["METHODS", "apply_methods", "register_method"]
