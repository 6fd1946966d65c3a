"""Detects objects in image and video files."""

from .job import predict
from .sources import find_sources

__all__ = ["find_sources", "predict"]
