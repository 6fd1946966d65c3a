"""Whether zoom learns masks."""

import math
from collections.abc import Iterator

import numpy as np
from omegaconf import DictConfig

from ..data import TrainLoader
from ..errors import UserError
from ..lazy import calls, plain
from .choices import Choice, untyped
from .measurements import Measurements

MASKS_KEY, REPEATS_KEY = "model.zoom.network.masks", "dataloader.train.mask_repeats"
# Where few images have masks, they are repeated until they are this share of an epoch. More repeats
# than these would cost the boxes what the other images have to teach.
_LEAST_SHARE, _MOST_REPEATS = 1 / 3, 10


def choose_masks(cfg: DictConfig, data: Measurements) -> Iterator[Choice]:
    wanted, trained = cfg.train.masks, plain(cfg.model.get("freeze_detector"))
    if wanted not in (True, False, "auto"):
        raise UserError(f"train.masks must be True, False or auto, not {wanted!r}")
    if not cfg.model.get("zoom") or (isinstance(trained, list) and "zoom" not in trained):
        if wanted is True:
            raise UserError("train.masks needs a zoom that trains: add --methods zoom")
        return
    count, total = np.count_nonzero(data.object_has_mask), len(data.object_has_mask)
    if wanted is True and not count:
        raise UserError("train.masks needs polygons or run lengths, and the labels have none")
    learns = data.has_outlines if wanted == "auto" else wanted
    if not (settings := untyped(cfg, {MASKS_KEY: learns})):
        return
    if not learns:
        reason = "The labels have masks, but train.masks is off" if data.has_outlines else ""
        yield Choice(settings, reason)
        return
    objects = f"all {total}" if count == total else f"{count} of the {total}"
    yield Choice(settings, f"Zoom learns masks from {objects} objects, unless train.masks=False")

    with_masks = len(np.unique(data.object_images[data.object_has_mask]))
    others = np.count_nonzero(data.has_objects) - with_masks
    repeats = min(math.ceil(others / with_masks * _LEAST_SHARE / (1 - _LEAST_SHARE)), _MOST_REPEATS)
    if repeats > 1 and calls(cfg.dataloader.train, TrainLoader):
        reason = f"The {with_masks} images that have masks come {repeats} times in an epoch"
        if settings := untyped(cfg, {REPEATS_KEY: repeats}):
            yield Choice(settings, reason)
