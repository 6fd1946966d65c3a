"""How closely a model's masks follow the labelled ones."""

from typing import Any

import numpy as np
import pycocotools.mask as rle

from ..evaluation.scoring import score
from ..masks import as_rle
from .diagnosis import Diagnosis


def mask_quality(diagnosis: Diagnosis, results: list[list[dict]]) -> dict[str, Any]:
    """Empty unless both sides have masks. The area's error is of the objects that were found."""
    dataset = diagnosis.dataset
    sides = (dataset.objects(), [result for own in results for result in own])
    if not all(any("segmentation" in item for item in side) for side in sides):
        return {}
    errors = []
    for index, record in enumerate(dataset.records):
        for judged in diagnosis.kept(index):
            if not judged.fault and judged.target and (shape := judged.target.get("segmentation")):
                labelled = int(rle.area(as_rle(shape, (record["height"], record["width"]))))
                errors.append(int(rle.area(judged.result["segmentation"])) / max(labelled, 1) - 1)
    figures: dict[str, Any] = {
        "masks": score(dataset, results, "segm").summary(),
        "boundaries": score(dataset, results, "boundary").summary(),
    }
    if errors:
        figures["area_error"] = 100 * float(np.median(np.abs(errors)))
        figures["area_bias"] = 100 * float(np.median(errors))
    return {"mask_metrics": figures}
