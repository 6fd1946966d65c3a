"""Data sets, images and loaders."""

from .mapper import ImageMapper

__all__ = ["ImageMapper"]
