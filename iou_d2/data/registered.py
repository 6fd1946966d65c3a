"""Data sets registered with Detectron2, put through our checks."""

from pathlib import Path
from typing import Any

import numpy as np
from detectron2.data import DatasetCatalog, MetadataCatalog

from ..errors import UserError, nearest
from .checks import check_labels
from .dataset import Dataset
from .formats.coco import read_coco
from .records import under

_STANDARD = {"bbox", "bbox_mode", "category_id", "iscrowd", "area", "segmentation", "keypoints"}


def is_coco_file(metadata: Any) -> bool:
    keys = ("json_file", "image_root")
    return metadata.get("evaluator_type") == "coco" and all(map(metadata.get, keys))


def read_registered(name: str, split: str) -> Dataset:
    own_data = f" For files of your own, set data.path or data.{split}_json."
    if name not in DatasetCatalog:
        raise UserError(
            f"no data set is registered as {name!r}.{nearest(name, DatasetCatalog)}{own_data}"
        )
    metadata = MetadataCatalog.get(name)
    if is_coco_file(metadata):
        if not Path(metadata.json_file).is_file():
            raise UserError(f"the data set {name} needs {metadata.json_file}.{own_data}")
        return read_coco(Path(metadata.json_file), Path(metadata.image_root), min_score=0)

    records = DatasetCatalog.get(name)  # may fill in the metadata
    if not metadata.get("thing_classes"):
        raise UserError(f"the data set {name} needs `thing_classes` in its metadata")
    positions = metadata.get("thing_dataset_id_to_contiguous_id", {})
    ids = {position: given for given, position in positions.items()}
    keypoints = {
        "keypoints": metadata.get("keypoint_names"),
        "keypoint_flip_map": metadata.get("keypoint_flip_map"),
    }
    categories = [
        {"id": ids.get(k, k), "name": name, **keypoints}
        for k, name in enumerate(metadata.thing_classes)
    ]
    images, annotations = [], []
    for index, record in enumerate(records):
        image_id = np.asarray(record.get("image_id", index)).item()
        # A user's mapper may read fields of its own.
        extras = {k: v for k, v in record.items() if k != "annotations"}
        images.append(record | {"id": image_id, "_extras": extras})
        for annotation in record.get("annotations", []):
            label = int(annotation["category_id"])
            points = np.reshape(annotation.get("keypoints", []), (-1, 3)) - [0.5, 0.5, 0]
            converted = {
                "id": None,
                "image_id": image_id,
                "category_id": ids.get(label, label),
                "bbox": np.asarray(annotation["bbox"]).tolist(),
                "keypoints": points.flatten().tolist(),
                "_extras": {k: v for k, v in annotation.items() if k not in _STANDARD},
            }
            annotations.append(annotation | converted)
    content = {"images": images, "annotations": annotations, "categories": categories}
    dataset = check_labels(content, name, under(Path()), repeats=True, min_score=0)
    by_id = {category["id"]: category for category in dataset.categories}
    return dataset.with_classes([by_id[category["id"]] for category in categories])
