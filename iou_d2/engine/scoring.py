"""COCO's metrics, by Detectron2's compiled evaluator."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pycocotools.mask as rle
from detectron2 import _C
from pycocotools.cocoeval import COCOeval, Params

from ..data.dataset import Dataset

_SIZES = {"small": "APs", "medium": "APm", "large": "APl"}


@dataclass
class Scores:
    """AP in percent, and NaN where there is no object to find."""

    thresholds: np.ndarray  # [T] IoUs
    by_class: np.ndarray  # [T, K]
    by_size: dict[str, float]

    def at_thresholds(self) -> np.ndarray:
        return self.by_class[:, ~np.isnan(self.by_class[0])].mean(1)

    def summary(self, class_names: Sequence[str] = ()) -> dict[str, float]:
        """Detectron2's metrics and AP90, without those that are undefined."""
        if np.isnan(self.by_class).all():
            return {}
        curve = self.at_thresholds()
        metrics = {"AP": curve.mean(), "AP50": curve[0], "AP75": curve[5], "AP90": curve[8]}
        metrics |= self.by_size
        metrics |= {f"AP-{name}": self.by_class[:, k].mean() for k, name in enumerate(class_names)}
        return {name: float(value) for name, value in metrics.items() if not np.isnan(value)}


def score(
    dataset: Dataset,
    results: Sequence[list[dict]],
    task: str = "bbox",
    oks_sigmas: Sequence[float] | None = None,
) -> Scores:
    """Scores each record's COCO results, whose `category_id` is a position in the categories.

    It works on positions, so the ids in the files, 0 among them, cannot affect the score. Unlike
    pycocotools, it measures overlaps only for the classes that an image has.
    """
    params = Params(task)
    params.catIds = list(range(len(dataset.categories)))
    params.imgIds = list(range(len(dataset.records)))
    if oks_sigmas is not None:
        params.kpt_oks_sigmas = np.array(oks_sigmas)
    limit = params.maxDets[-1]
    params.maxDets = [limit]
    # pycocotools breaks ties between images by their ids.
    order = sorted(
        params.imgIds, key=lambda k: (isinstance(x := dataset.records[k]["image_id"], str), x)
    )
    ious, truths, found = ([[[] for _ in params.catIds] for _ in order] for _ in range(3))  # type: ignore[var-annotated]
    serial = 0
    for image, index in enumerate(order):
        record = dataset.records[index]
        by_class: dict[int, tuple[list[dict], list[dict]]] = defaultdict(lambda: ([], []))
        for annotation in record["annotations"]:
            by_class[annotation["category_id"]][0].append(annotation)
        for result in sorted(results[index], key=lambda x: -x["score"]):
            by_class[result["category_id"]][1].append(result)
        for label, (objects, detections) in by_class.items():
            del detections[limit:]
            for x in objects:
                serial += 1
                ignored = bool(x["iscrowd"]) or (
                    task == "keypoints" and not any(x["keypoints"][2::3])
                )
                truths[image][label].append(
                    _C.InstanceAnnotation(serial, 0.0, x["area"], bool(x["iscrowd"]), ignored)
                )
            for x in detections:
                serial += 1
                found[image][label].append(
                    _C.InstanceAnnotation(serial, x["score"], _area(x, task), False, False)
                )
            if objects and detections:
                ious[image][label] = _overlaps(objects, detections, record, params).tolist()

    per_image = _C.COCOevalEvaluateImages(
        params.areaRng, limit, params.iouThrs, ious, truths, found
    )
    totals = _C.COCOevalAccumulate(params, per_image)
    # [thresholds, recalls, classes, sizes, 1], with -1 where there is no object
    precision = np.reshape(totals["precision"], totals["counts"])[..., 0].mean(1)
    ap = np.where(precision < 0, np.nan, 100 * precision)
    by_size = {
        _SIZES[label]: float(np.nanmean(ap[..., k]))
        for k, label in enumerate(params.areaRngLbl)
        if k and not np.isnan(ap[..., k]).all()
    }
    return Scores(params.iouThrs, ap[..., 0], by_size)


def _area(result: dict, task: str) -> float:
    if task == "segm":
        return float(rle.area(result["segmentation"]))
    return result["bbox"][2] * result["bbox"][3]


def _overlaps(
    objects: list[dict], detections: list[dict], record: dict, params: Params
) -> np.ndarray:
    """[detections, objects]"""
    crowds = [x["iscrowd"] for x in objects]
    if params.iouType == "bbox":
        return rle.iou([x["bbox"] for x in detections], [x["bbox"] for x in objects], crowds)
    if params.iouType == "segm":
        size = record["height"], record["width"]
        shapes = (x.get("segmentation") or [_outline(*x["bbox"])] for x in objects)
        masks = [x if isinstance(x, dict) else rle.merge(rle.frPyObjects(x, *size)) for x in shapes]
        return rle.iou([x["segmentation"] for x in detections], masks, crowds)
    evaluator = COCOeval(iouType="keypoints")
    evaluator.params = params
    evaluator._dts[0, 0] = detections
    evaluator._gts[0, 0] = [
        x | {"keypoints": (np.reshape(x["keypoints"], (-1, 3)) - [0.5, 0.5, 0]).flatten()}
        for x in objects
    ]
    return evaluator.computeOks(0, 0)


def _outline(x: float, y: float, width: float, height: float) -> list[float]:
    """Stands in for the mask of a crowd region that has none."""
    return [x, y, x + width, y, x + width, y + height, x, y + height]
