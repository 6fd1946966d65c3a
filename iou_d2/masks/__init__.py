"""Masks whose memory follows the object's size, and not the image's."""

from .cropped import CroppedMasks, patches_of
from .patches import Patch, Segmentation, as_rle

__all__ = ["CroppedMasks", "Patch", "Segmentation", "as_rle", "patches_of"]
