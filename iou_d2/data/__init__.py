"""Data sets, images and loaders. Saved configs refer to these names."""

from .loaders import TestLoader, TrainLoader
from .mapper import ImageMapper
from .mosaic import Mosaic
from .sources import load_dataset

__all__ = ["ImageMapper", "Mosaic", "TestLoader", "TrainLoader", "load_dataset"]
