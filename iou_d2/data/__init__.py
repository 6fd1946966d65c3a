"""Data sets, images and loaders. Saved configs refer to these names."""

from .loaders import TestLoader, TrainLoader
from .mapper import ImageMapper
from .sources import load_dataset

__all__ = ["ImageMapper", "TestLoader", "TrainLoader", "load_dataset"]
