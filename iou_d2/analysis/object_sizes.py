"""Whether a run misses objects because they are too small or too large for its scales."""

import math
from typing import Any

from omegaconf import DictConfig, OmegaConf

from ..config.shorthands import size_at_test
from ..data.scales import Scales
from .diagnosis import Diagnosis

_LEAST_SIDE = 12  # in the detector's pixels: a cell and a half of stride 8
# A size is a cause if it has this many misses, this share of all of them, and this multiple of
# the other objects' rate.
_LEAST_MISSES, _LEAST_SHARE, _WORSE = 3, 0.2, 2


def size_causes(diagnosis: Diagnosis, cfg: DictConfig, scales: Scales | None) -> dict[str, Any]:
    """For "small" and "large", where a cause: the limit, and the objects beyond and missed."""
    if not (scales or (size := size_at_test(cfg))):
        return {}
    scales = scales or Scales(size=size)
    mosaic = OmegaConf.select(cfg, "dataloader.train.mapper.mosaic.size") or math.inf
    objects, missed = (dict.fromkeys(["small", "fitting", "large"], 0) for _ in range(2))
    for index, record in enumerate(diagnosis.dataset.records):
        found = {id(judged.target) for judged in diagnosis.kept(index) if not judged.fault}
        for item in record["annotations"]:
            width, height = item["bbox"][2:]
            factor = scales.factor_for(max(width, height), record["height"], record["width"])
            kind = "large" if max(width, height) * factor > mosaic else "fitting"
            kind = "small" if math.sqrt(width * height) * factor < _LEAST_SIDE else kind
            objects[kind] += not item["iscrowd"]
            missed[kind] += not (item["iscrowd"] or id(item) in found)
    usual_rate = missed["fitting"] / max(objects["fitting"], 1)
    return {
        kind: {"limit": limit, "objects": objects[kind], "missed": missed[kind]}
        for kind, limit in (("small", _LEAST_SIDE), ("large", mosaic))
        if missed[kind] >= max(_LEAST_MISSES, _LEAST_SHARE * sum(missed.values()))
        and missed[kind] >= _WORSE * usual_rate * objects[kind]
    }
