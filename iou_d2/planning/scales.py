"""The sizes at which a detector sees the images, from the sizes of their objects."""

import math
from collections.abc import Iterator

import numpy as np
from detectron2.data import transforms as T
from omegaconf import DictConfig

from ..config.shorthands import image_size_settings, size_at_test
from ..data import ImageMapper
from ..lazy import calls, target_of
from .budgets import Budget
from .choices import Choice, untyped
from .measurements import Measurements

# The smallest fifth of the objects should be three cells of stride 8 across. Two will do where
# more would mean enlarging an image that is large already, since the time grows with the square.
_SMALL_SHARE, _SMALL_OBJECT, _LEAST_OBJECT = 0.2, 24, 16
_CELL = 32
_MAX_ENLARGEMENT = 1.5  # more adds no detail
# An object fits a level if a mosaic shows it with some of its surroundings.
_FITS_MOSAIC = 0.85
# A further level costs time on every image, so objects may be this much larger than the mosaic
# before they get one: this share of them by the first factor, and none by more than the second.
_RARE, _OVERSIZE, _RARE_OVERSIZE = 0.025, 1.15, 1.75
_MAX_LEVEL_RATIO = 4  # a coarser level's smallest objects are then still large
# Images have one pixel size if theirs differ by this factor, and the sizes of objects vary by less
# than this share of what they do relative to their images.
_MIXED_IMAGES, _STEADIER = 2, 0.7


def choose_image_size(cfg: DictConfig, data: Measurements, budget: Budget) -> Iterator[Choice]:
    if cfg.train.scales and not _can_use_scales(cfg):
        reason = "The detector sees whole images at one size, since it does not train on mosaics"
        yield Choice({"train.scales": None}, reason)
    elif cfg.train.scales and not cfg.model.get("freeze_detector"):
        yield _pixel_size(cfg, data)
    if cfg.train.image_size != "auto":
        return
    sides = _relative_sides(cfg, data)
    sizes = np.sqrt(sides.prod(1))
    # Neither a common class nor a rare one should be too small.
    small = min(float(np.quantile(sizes, _SMALL_SHARE)), _quantile(sizes, _SMALL_SHARE, data))
    least, usual = budget.sizes
    own = np.median(reference_sides(cfg, data)[data.object_images])
    size = min(_SMALL_OBJECT / small, max(usual, own, _LEAST_OBJECT / small))
    if cfg.train.scales:
        size = max(size, min(least, _max_object(cfg) / sides.max()))
    else:
        size = np.clip(size, least, usual)
    size = min(size, _MAX_ENLARGEMENT * own)
    # Whole cells of the coarsest map need no padding, but an image's own size needs no resampling.
    size = round(own) if abs(size - own) < _CELL / 2 else _CELL * max(2, round(size / _CELL))
    yield Choice(
        image_size_settings(cfg, size),
        f"Images have {size} px on the shorter side, which gives the smallest fifth of the objects "
        f"up to {size * small:.0f} px",
    )


def choose_levels(cfg: DictConfig, data: Measurements) -> Iterator[Choice]:
    if not cfg.train.scales or cfg.model.get("freeze_detector"):
        return
    size, max_object = size_at_test(cfg), _max_object(cfg)
    sides, mosaic = _relative_sides(cfg, data).max(1), cfg.dataloader.train.mapper.mosaic.size
    largest, large = float(sides.max()), _quantile(sides, 1 - _RARE, data)
    levels, reason = [1.0], ""
    if size * large > _OVERSIZE * mosaic or size * largest > _RARE_OVERSIZE * mosaic:
        coarsest = max_object / (size * largest)
        steps = math.ceil(math.log(1 / coarsest, _MAX_LEVEL_RATIO))
        levels = [round(coarsest ** (k / steps), 4) for k in range(steps + 1)]
        sizes = " and ".join(f"{size * level:.0f}" for level in levels[1:])
        reason = (
            f"Objects reach {size * largest:.0f} px there, so those above {max_object} px are "
            f"found in images of {sizes} px"
        )
    settings = {
        "train.scales.levels": levels,
        "train.scales.max_object": max_object,
        "train.scales.largest_object": round(largest, 4),
    }
    yield Choice(untyped(cfg, settings), reason)


def _can_use_scales(cfg: DictConfig) -> bool:
    """They take the place of the test mapper's resize, and only a mosaic trains for them."""
    train, test = cfg.dataloader.train.get("mapper"), cfg.dataloader.test.get("mapper")
    if not (target_of(train) is target_of(test) is ImageMapper and train.get("mosaic")):
        return False
    return len(test.augmentations) == 1 and calls(test.augmentations[0], T.ResizeShortestEdge)


def _pixel_size(cfg: DictConfig, data: Measurements) -> Choice:
    shorter = data.image_sizes.min(1)[data.object_images]
    settings: dict[str, int] = {"train.scales.typical_side": int(np.median(shorter))}
    in_pixels = np.log(data.object_sizes.prod(1)) / 2
    low, high = np.percentile(shorter, [10, 90])
    is_steadier = _spread(in_pixels, data) < _STEADIER * _spread(in_pixels - np.log(shorter), data)
    key = "train.scales.same_pixel_size"
    if high < _MIXED_IMAGES * low or not is_steadier or key in cfg.overridden:
        return Choice(untyped(cfg, settings))
    reason = "All images are scaled alike, since objects have about as many pixels in any of them"
    return Choice(untyped(cfg, settings) | {key: True}, reason)


def _spread(values: np.ndarray, data: Measurements) -> float:
    """The deviation within the classes."""
    classes = data.object_classes
    means = np.bincount(classes, values) / np.bincount(classes).clip(1)
    return float(np.std(values - means[classes]))


def reference_sides(cfg: DictConfig, data: Measurements) -> np.ndarray:
    scales, shorter = cfg.train.scales, data.image_sizes.min(1)
    is_fixed = scales and scales.get("same_pixel_size")
    return np.full_like(shorter, scales.typical_side) if is_fixed else shorter


def _relative_sides(cfg: DictConfig, data: Measurements) -> np.ndarray:
    """[R, 2] as shares of the side that `train.image_size` sets."""
    sizes = np.minimum(data.object_sizes, data.image_sizes[data.object_images])
    return sizes / reference_sides(cfg, data)[data.object_images, None]


def _quantile(values: np.ndarray, share: float, data: Measurements) -> float:
    """Classes count as they do in a mosaic, by the root of their number of objects."""
    weights = np.bincount(data.object_classes)[data.object_classes] ** -0.5
    return float(np.quantile(values, share, weights=weights, method="inverted_cdf"))


def _max_object(cfg: DictConfig) -> int:
    return round(_FITS_MOSAIC * cfg.dataloader.train.mapper.mosaic.size)
