"""How many boxes the heads train on, from how many objects a mosaic holds."""

from collections.abc import Iterator

import numpy as np
from omegaconf import DictConfig

from ..config.shorthands import size_at_test
from .choices import Choice, untyped
from .measurements import Measurements
from .scales import reference_sides

# From this many objects on, the usual 32 positives of a mosaic leave most of them unused.
_CROWDED = 24
_FOR_CROWDS = {
    "model.roi_heads.batch_size_per_image": 192,
    "model.roi_heads.positive_fraction": 0.6,
    "model.proposal_generator.batch_size_per_image": 256,
}


def choose_sampling(cfg: DictConfig, data: Measurements) -> Iterator[Choice]:
    if not cfg.train.scales or cfg.model.get("freeze_detector") or "roi_heads" not in cfg.model:
        return
    areas = data.image_sizes.prod(1) * (size_at_test(cfg) / reference_sides(cfg, data)) ** 2
    counts = np.bincount(data.object_images, minlength=len(areas))
    in_a_mosaic = counts * cfg.dataloader.train.mapper.mosaic.size**2 / areas
    # Around the typical object, since that is where tiles are cut.
    crowd = np.median(in_a_mosaic[data.object_images])
    drawn = cfg.model.roi_heads.batch_size_per_image
    if crowd >= _CROWDED and drawn < _FOR_CROWDS["model.roi_heads.batch_size_per_image"]:
        reason = f"The heads train on more boxes, since a mosaic holds about {crowd:.0f} objects"
        if settings := untyped(cfg, _FOR_CROWDS):
            yield Choice(settings, reason)
