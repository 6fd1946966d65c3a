"""What a model's boxes on held-out images turned out to be."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pycocotools.mask as rle

from ..data.dataset import Dataset

FOUND = 0.5  # the IoU from which a box has found an object

BOX = np.dtype(
    [
        ("image", "i4"),
        ("score", "f8"),
        ("pred_iou", "f8"),  # before calibration, and 0 where the model gave none
        ("iou", "f8"),  # with the nearest object of its class
        ("is_first", "?"),  # whether it found that object before any box of a higher score
    ]
)


class HeldOut(NamedTuple):
    """`boxes` is a table of `BOX`. Some of the images may have none."""

    boxes: np.ndarray
    images: int
    objects: int

    @classmethod
    def of_results(cls, dataset: Dataset, results: Sequence[list[dict]]) -> "HeldOut":
        """From each record's COCO results, whose `category_id` is a position in the categories."""
        rows = [
            (image, *row)
            for image, (record, own) in enumerate(zip(dataset.records, results, strict=True))
            for row in _judged(own, record["annotations"])
        ]
        return cls(np.array(rows, BOX), len(dataset), len(dataset.objects()))

    def are_right(self, least_iou: float) -> np.ndarray:
        return self.boxes["is_first"] & (self.boxes["iou"] >= least_iou)

    def best_threshold(self) -> float:
        """The score with the best balance of precision and recall. There must be boxes."""
        ranked = self.boxes[np.argsort(-self.boxes["score"])]
        f1 = ranked["is_first"].cumsum() / (np.arange(1, len(ranked) + 1) + self.objects)
        return float(ranked["score"][f1.argmax()])


def same_class_ious(results: list[dict], objects: list[dict]) -> np.ndarray:
    """[results, objects]. For a crowd region it is the share of the result that lies in it."""
    if not (results and objects):
        return np.zeros((len(results), len(objects)))
    boxes = [[item["bbox"] for item in items] for items in (results, objects)]
    classes = [[item["category_id"] for item in items] for items in (results, objects)]
    return rle.iou(*boxes, [item["iscrowd"] for item in objects]) * np.equal.outer(*classes)


def _judged(results: list[dict], annotations: list[dict]) -> list[tuple]:
    """Without the boxes that only a crowd region speaks for."""
    results = sorted(results, key=lambda result: -result["score"])
    is_crowd = np.array([item["iscrowd"] for item in annotations], bool)
    ious = same_class_ious(results, annotations)
    in_crowd, ious = (ious[:, is_crowd] >= FOUND).any(1), ious[:, ~is_crowd]
    rows, taken = [], set()
    for result, own, is_in_crowd in zip(results, ious, in_crowd, strict=True):
        iou, is_first = own.max(initial=0), False
        if iou >= FOUND:
            is_first = own.argmax() not in taken
            taken.add(own.argmax())
        if iou >= FOUND or not is_in_crowd:
            rows.append((result["score"], result.get("pred_iou", 0), iou, is_first))
    return rows
