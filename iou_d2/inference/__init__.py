"""A trained run, applied to images in memory."""

from .model import TrainedModel
from .opening import open_run

__all__ = ["TrainedModel", "open_run"]
