"""COCO's metrics, by Detectron2's compiled evaluator."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

import numpy as np
import pycocotools.mask as rle
from detectron2 import _C
from pycocotools.cocoeval import Params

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


class _Cell(NamedTuple):
    """One class in one image."""

    record: dict
    objects: list[dict]
    detections: list[dict]


def score(
    dataset: Dataset,
    results: Sequence[list[dict]],
    task: str = "bbox",
    oks_sigmas: Sequence[float] | None = None,
    max_detections: int | None = None,
) -> Scores:
    """Scores each record's COCO results, whose `category_id` is a position in the categories.

    It works on positions, so the ids in the files, 0 among them, cannot affect the score. Unlike
    pycocotools, it spends nothing on the classes that an image lacks. `max_detections`, for each
    class in an image, is COCO's unless the data is too dense for that.
    """
    params = Params(task)
    if oks_sigmas is not None:
        params.kpt_oks_sigmas = np.array(oks_sigmas)
    limit = dataset.detection_limit()
    most_people = max(len(x["annotations"]) for x in dataset.records)
    if task == "keypoints":  # for which COCO's limit is 20
        limit = 20 if most_people <= 20 else 2 * most_people
    params.maxDets = [max_detections or limit]
    # pycocotools breaks ties between images by their ids.
    pairs = zip(dataset.records, results, strict=True)
    in_order = sorted(pairs, key=lambda pair: (isinstance(x := pair[0]["image_id"], str), x))
    by_class: list[list[_Cell]] = [[] for _ in dataset.categories]
    for record, detections in in_order:
        labels = {x["category_id"] for x in [*record["annotations"], *detections]}
        cells = {label: _Cell(record, [], []) for label in labels}
        for annotation in record["annotations"]:
            cells[annotation["category_id"]].objects.append(annotation)
        for result in sorted(detections, key=lambda x: -x["score"]):
            cells[result["category_id"]].detections.append(result)
        for label, cell in cells.items():
            del cell.detections[params.maxDets[0] :]
            by_class[label].append(cell)

    ap = np.stack([_class_ap(cells, params) for cells in by_class], 1)
    by_size = {
        _SIZES[label]: float(np.nanmean(ap[..., k]))
        for k, label in enumerate(params.areaRngLbl)
        if k and not np.isnan(ap[..., k]).all()
    }
    return Scores(params.iouThrs, ap[..., 0], by_size)


def _class_ap(cells: list[_Cell], params: Params) -> np.ndarray:
    """[thresholds, sizes] for one class, from the images that have it or detect it."""
    if not any(cell.objects for cell in cells):
        return np.full((len(params.iouThrs), len(params.areaRng)), np.nan)
    task, serial = params.iouType, count(1)
    truths, found, ious = [], [], []
    for record, objects, detections in cells:
        crowds = [bool(x["iscrowd"]) for x in objects]
        unlabelled = [task == "keypoints" and not any(x["keypoints"][2::3]) for x in objects]
        truths.append(
            [
                [
                    _C.InstanceAnnotation(next(serial), 0.0, x["area"], crowd, crowd or ignored)
                    for x, crowd, ignored in zip(objects, crowds, unlabelled, strict=True)
                ]
            ]
        )
        found.append(
            [
                [
                    _C.InstanceAnnotation(next(serial), x["score"], _area(x, task), False, False)
                    for x in detections
                ]
            ]
        )
        both = objects and detections
        ious.append([_overlaps(objects, detections, record, params).tolist() if both else []])
    params.catIds, params.imgIds = [0], list(range(len(cells)))
    matches = _C.COCOevalEvaluateImages(
        params.areaRng, params.maxDets[0], params.iouThrs, ious, truths, found
    )
    totals = _C.COCOevalAccumulate(params, matches)
    # [thresholds, recalls, 1, sizes, 1], with -1 where there is no object
    precision = np.reshape(totals["precision"], totals["counts"])[:, :, 0, :, 0].mean(1)
    return np.where(precision < 0, np.nan, 100 * precision)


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
    return np.stack(
        [_keypoint_similarity(x, detections, params.kpt_oks_sigmas) for x in objects], 1
    )


def _keypoint_similarity(target: dict, detections: list[dict], sigmas: np.ndarray) -> np.ndarray:
    """COCO's OKS. For an object without labelled points, distances are to its box, tripled."""
    points = np.reshape([x["keypoints"] for x in detections], (len(detections), -1, 3))[..., :2]
    truth = np.reshape(target["keypoints"], (-1, 3)) - [0.5, 0.5, 0]
    labelled = truth[:, 2] > 0
    corner, size = np.reshape(target["bbox"], (2, 2))
    nearest = truth[:, :2] if labelled.any() else points.clip(corner - size, corner + 2 * size)
    errors = ((points - nearest) ** 2).sum(2) / (8 * sigmas**2 * (target["area"] + np.spacing(1)))
    return np.exp(-errors)[:, labelled if labelled.any() else slice(None)].mean(1)


def _outline(x: float, y: float, width: float, height: float) -> list[float]:
    """Stands in for the mask of a crowd region that has none."""
    return [x, y, x + width, y, x + width, y + height, x, y + height]
