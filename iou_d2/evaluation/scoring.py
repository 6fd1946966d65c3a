"""COCO's metrics, with the same numbers as pycocotools."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from operator import itemgetter

import cv2
import numpy as np
import pycocotools.mask as rle
from pycocotools.cocoeval import Params

from ..data.conventions import outline_of
from ..data.dataset import Dataset
from ..masks import Patch, as_rle
from .matching import HIT, IGNORED, MISS, PAIR, match

_SIZES = {"small": "APs", "medium": "APm", "large": "APl"}
_COCO_PEOPLE_LIMIT = 20
_MASK_TASKS = ("segm", "boundary")
_BOUNDARY_WIDTH = 0.02  # of the image's diagonal, as in the paper
_OBJECT = np.dtype(
    [("label", "i4"), ("area", "f8"), ("crowd", "?"), ("ignored", "?"), ("image", "i4")]
)
_DETECTION = np.dtype([("label", "i4"), ("area", "f8"), ("score", "f8"), ("image", "i4")])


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
    max_detections: int | None = None,
) -> Scores:
    """Scores each record's COCO results, whose `category_id` is a position in the categories.

    It works on positions, so the ids in the files, 0 among them, cannot affect the score. Unlike
    pycocotools, it spends nothing on the classes that an image lacks. `max_detections`, for each
    class in an image, is COCO's unless the data is too dense for that.

    Beside COCO's tasks there is "boundary", for Boundary AP (Cheng et al. 2021).
    """
    params = Params("segm" if task == "boundary" else task)
    params.iouType = task
    if oks_sigmas is not None:
        params.kpt_oks_sigmas = np.array(oks_sigmas)
    limit = max_detections or _detection_limit(dataset, task)
    images = sorted(zip(dataset.records, results, strict=True), key=_tie_breaker)
    objects, detections, pairs = _tabulate(images, params, limit)

    by_score = np.argsort(-detections["score"], kind="stable")
    labels = detections["label"][by_score]
    ranking = {label: by_score[labels == label] for label in np.unique(objects["label"])}
    ap = np.full((len(params.iouThrs), len(dataset.categories), len(params.areaRng)), np.nan)
    for size, area_range in enumerate(params.areaRng):
        ignored = objects["ignored"] | _outside(objects["area"], area_range)
        outcomes = match(pairs, len(detections), params.iouThrs, ignored, objects["crowd"])
        outcomes[(outcomes == MISS) & _outside(detections["area"], area_range)[:, None]] = IGNORED
        for label, count in Counter(objects["label"][~ignored]).items():
            ranked = outcomes[ranking[label]].T
            ap[:, label, size] = _average_precisions(ranked, count, params.recThrs)

    by_size = {
        _SIZES[name]: float(np.nanmean(ap[..., size]))
        for size, name in enumerate(params.areaRngLbl)
        if name in _SIZES and not np.isnan(ap[..., size]).all()
    }
    return Scores(params.iouThrs, ap[..., 0], by_size)


def resampled_aps(dataset: Dataset, results: Sequence[list[dict]], draws: np.ndarray) -> np.ndarray:
    """The box AP of each row of `draws`, which says how often to count each image."""
    params = Params("bbox")
    images = list(zip(dataset.records, results, strict=True))
    objects, detections, pairs = _tabulate(images, params, dataset.detection_limit())
    outcomes = match(pairs, len(detections), params.iouThrs, objects["ignored"], objects["crowd"])
    by_score = np.argsort(-detections["score"], kind="stable")
    ap = np.full((len(draws), len(dataset.categories)), np.nan)
    for label in np.unique(objects["label"]):
        ranked = by_score[detections["label"][by_score] == label]
        counted = objects["image"][(objects["label"] == label) & ~objects["ignored"]]
        for row, times in enumerate(draws):
            if count := times[counted].sum():
                drawn = outcomes[ranked.repeat(times[detections["image"][ranked]])].T
                ap[row, label] = np.mean(_average_precisions(drawn, count, params.recThrs))
    return np.nanmean(ap[~np.isnan(ap).all(1)], axis=1)


def _detection_limit(dataset: Dataset, task: str) -> int:
    if task != "keypoints":
        return dataset.detection_limit()
    most_people = max(len(record["annotations"]) for record in dataset.records)
    return _COCO_PEOPLE_LIMIT if most_people <= _COCO_PEOPLE_LIMIT else 2 * most_people


def _tie_breaker(image: tuple[dict, list[dict]]) -> tuple:
    """pycocotools ranks equal scores in different images by the images' ids."""
    image_id = image[0]["image_id"]
    return isinstance(image_id, str), image_id


def _tabulate(
    images: list[tuple[dict, list[dict]]], params: Params, limit: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Tables of the objects, the detections, and the pairs of them that overlap enough to match."""
    task = params.iouType
    # Packed records, which grow in place and take a tenth of the memory of Python's objects.
    objects, detections, pairs = bytearray(), bytearray(), bytearray()
    num_objects = num_detections = 0
    for image, (record, results) in enumerate(images):
        annotations = _by_class(record["annotations"])
        found = _by_class(sorted(results, key=itemgetter("score"), reverse=True))
        object_rows: list[tuple] = []
        detection_rows: list[tuple] = []
        for label in annotations.keys() | found.keys():
            targets, kept = annotations[label], found[label][:limit]
            if targets and kept:
                ious = _overlaps(targets, kept, record, params)
                pairs += _close_pairs(ious, num_detections, num_objects, params).tobytes()
            for target in targets:
                row = label, target["area"], _is_crowd(target, task), _is_ignored(target, task)
                object_rows.append((*row, image))
            for result in kept:
                detection_rows.append((label, _area(result, task), result["score"], image))
            num_objects += len(targets)
            num_detections += len(kept)
        objects += np.array(object_rows, _OBJECT).tobytes()
        detections += np.array(detection_rows, _DETECTION).tobytes()
    return (
        np.frombuffer(objects, _OBJECT),
        np.frombuffer(detections, _DETECTION),
        np.frombuffer(pairs, PAIR),
    )


def _by_class(items: Iterable[dict]) -> dict[int, list[dict]]:
    groups = defaultdict(list)
    for item in items:
        groups[item["category_id"]].append(item)
    return groups


def _close_pairs(
    ious: np.ndarray, first_detection: int, first_object: int, params: Params
) -> np.ndarray:
    ranks, columns = np.nonzero(ious >= params.iouThrs[0])
    pairs = np.empty(len(ranks), PAIR)
    pairs["rank"] = ranks
    pairs["detection"] = first_detection + ranks
    pairs["object"] = first_object + columns
    pairs["iou"] = ious[ranks, columns]
    return pairs


def _outside(areas: np.ndarray, area_range: Sequence[float]) -> np.ndarray:
    smallest, largest = area_range
    return (areas < smallest) | (areas > largest)


def _average_precisions(ranked: np.ndarray, num_objects: int, recalls: np.ndarray) -> list[float]:
    """AP at each IoU threshold, from outcomes as [thresholds, detections by falling score]."""
    num_found = np.arange(1, num_objects + 1)
    hit_reaching_recall = np.searchsorted(num_found / num_objects, recalls)
    averages = []
    for outcomes in ranked:
        places = np.flatnonzero(outcomes[outcomes != IGNORED] == HIT) + 1
        precision = np.zeros(num_objects)
        precision[: len(places)] = num_found[: len(places)] / places
        best_from_here = np.maximum.accumulate(precision[::-1])[::-1]
        averages.append(100 * best_from_here[hit_reaching_recall].sum() / len(recalls))
    return averages


def _is_crowd(target: dict, task: str) -> bool:
    """Where only some objects have masks, any mask within the others' boxes may be right."""
    return target["iscrowd"] or (task in _MASK_TASKS and not target.get("segmentation"))


def _is_ignored(target: dict, task: str) -> bool:
    return _is_crowd(target, task) or (task == "keypoints" and not any(target["keypoints"][2::3]))


def _area(result: dict, task: str) -> float:
    if task in _MASK_TASKS:
        return float(rle.area(result["segmentation"]))
    return result["bbox"][2] * result["bbox"][3]


def _overlaps(targets: list[dict], results: list[dict], record: dict, params: Params) -> np.ndarray:
    """[results, targets]"""
    crowds = [_is_crowd(target, params.iouType) for target in targets]
    if params.iouType == "bbox":
        boxes = [target["bbox"] for target in targets]
        return rle.iou([result["bbox"] for result in results], boxes, crowds)
    if params.iouType in _MASK_TASKS:
        found = [result["segmentation"] for result in results]
        masks = [_mask(target, record) for target in targets]
        ious = rle.iou(found, masks, crowds)
        if params.iouType == "segm":
            return ious
        of_boundaries = rle.iou(list(map(_boundary, found)), list(map(_boundary, masks)), crowds)
        return np.where(crowds, ious, np.minimum(ious, of_boundaries))
    points = np.reshape([result["keypoints"] for result in results], (len(results), -1, 3))[..., :2]
    sigmas = params.kpt_oks_sigmas
    return np.stack([_keypoint_similarity(target, points, sigmas) for target in targets], 1)


def _mask(target: dict, record: dict) -> dict:
    """Run-length encoded. A crowd region that has no mask gets its box."""
    shape = target.get("segmentation") or [outline_of(target["bbox"])]
    return as_rle(shape, (record["height"], record["width"]))


def _boundary(mask: dict) -> dict:
    """The part of a mask that lies near its outline."""
    size = mask["size"]
    patch, width = Patch.of(mask, size), max(1, round(_BOUNDARY_WIDTH * math.hypot(*size)))
    depth = cv2.distanceTransform(np.pad(patch.pixels, 1).astype(np.uint8), cv2.DIST_C, 3)
    return patch._replace(pixels=patch.pixels & (depth[1:-1, 1:-1] <= width)).to_rle(size)


def _keypoint_similarity(target: dict, points: np.ndarray, sigmas: np.ndarray) -> np.ndarray:
    """COCO's OKS. For an object without labelled points, distances are to its box, tripled."""
    truth = np.reshape(target["keypoints"], (-1, 3)) - [0.5, 0.5, 0]
    labelled = truth[:, 2] > 0
    corner, size = np.reshape(target["bbox"], (2, 2))
    nearest = truth[:, :2] if labelled.any() else points.clip(corner - size, corner + 2 * size)
    errors = ((points - nearest) ** 2).sum(2) / (8 * sigmas**2 * (target["area"] + np.spacing(1)))
    return np.exp(-errors)[:, labelled if labelled.any() else slice(None)].mean(1)
