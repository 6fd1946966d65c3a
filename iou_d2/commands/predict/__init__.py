"""Detects objects in image and video files."""

from .job import Wanted, predict
from .measurements import Unit
from .sources import find_sources

__all__ = ["Unit", "Wanted", "find_sources", "predict"]
