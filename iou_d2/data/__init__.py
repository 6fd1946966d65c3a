"""Data sets, images and loaders. Saved configs refer to these names."""

from .loaders import TestLoader, TrainLoader
from .mapper import ImageMapper
from .mosaic import Mosaic
from .scales import Scales
from .sources import load_dataset
from .symmetries import RandomSymmetry, Symmetries

__all__ = [
    "ImageMapper",
    "Mosaic",
    "RandomSymmetry",
    "Scales",
    "Symmetries",
    "TestLoader",
    "TrainLoader",
    "load_dataset",
]
