"""All that a plan may know about the training data."""

from dataclasses import dataclass

import numpy as np

from ..data.conventions import is_outline_of
from ..data.dataset import Category, Dataset
from ..data.loaders import mosaics_from
from .symmetry_probe import Effect


@dataclass(frozen=True, kw_only=True)
class Measurements:
    """Of N images and R objects. Crowd regions are no objects."""

    classes: list[Category]
    image_sizes: np.ndarray  # [N, 2] as width, height
    is_labelled: np.ndarray  # [N]: False where nobody has said what the image shows
    mosaics: np.ndarray  # [N]: how many an epoch cuts from each
    object_sizes: np.ndarray  # [R, 2]
    object_images: np.ndarray  # [R]
    object_classes: np.ndarray  # [R]
    object_keypoints: np.ndarray  # [R]: how many are labelled
    object_has_mask: np.ndarray  # [R]
    has_outlines: bool  # whether any mask is more than its box
    has_rle: bool
    max_detections: int  # that the densest image needs
    effects: dict[str, Effect] | None  # of each mirror and turn, if they were probed

    @property
    def has_objects(self) -> np.ndarray:
        return np.bincount(self.object_images, minlength=len(self.image_sizes)) > 0


def measure(
    train: Dataset, val: Dataset | None = None, effects: dict[str, Effect] | None = None
) -> Measurements:
    records, objects = train.records, train.objects()
    counts = [sum(not item["iscrowd"] for item in record["annotations"]) for record in records]
    return Measurements(
        classes=train.categories,
        image_sizes=np.array([(record["width"], record["height"]) for record in records]),
        is_labelled=np.array([record.get("labelled", True) for record in records]),
        mosaics=np.array(list(map(mosaics_from, records))),
        object_sizes=np.array([item["bbox"][2:] for item in objects], float),
        object_images=np.repeat(np.arange(len(records)), counts),
        object_classes=np.array([item["category_id"] for item in objects]),
        object_keypoints=np.array(
            [np.count_nonzero(item.get("keypoints", [])[2::3]) for item in objects]
        ),
        object_has_mask=np.array(["segmentation" in item for item in objects], bool),
        has_outlines=any(
            "segmentation" in item and not is_outline_of(item["bbox"], item["segmentation"])
            for item in objects
        ),
        has_rle=any(isinstance(item.get("segmentation"), dict) for item in objects),
        max_detections=max(train.detection_limit(), val.detection_limit() if val else 0),
        effects=effects,
    )
