"""Finds the data that a config names: a COCO file, or data sets registered with Detectron2."""

from pathlib import Path
from typing import Literal

import numpy as np
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.structures import BoxMode
from omegaconf import DictConfig

from ..errors import UserError, nearest
from .coco import check_coco, read_coco
from .dataset import Dataset

Split = Literal["train", "val"]


def _registered_names(cfg: DictConfig, split: Split) -> list[str]:
    names = cfg.dataloader["train" if split == "train" else "test"].dataset.names or []
    return [names] if isinstance(names, str) else list(filter(None, names))


def image_root(cfg: DictConfig, split: Split) -> Path:
    """Defaults to the folder of the annotation file."""
    root = cfg.data[f"{split}_image_root"] or cfg.data.image_root
    return Path(root) if root else Path(cfg.data[f"{split}_json"]).parent


def load_split(cfg: DictConfig, split: Split) -> Dataset | None:
    """None if the config names no data for the split."""
    if annotations := cfg.data[f"{split}_json"]:
        root = image_root(cfg, split)
        if not root.is_dir():
            raise UserError(f"the folder for the images of data.{split}_json is missing: {root}")
        return read_coco(Path(annotations), root)
    parts = [_registered(name, split) for name in _registered_names(cfg, split)]
    if len(parts) < 2:
        return parts[0] if parts else None
    if split == "val":
        raise UserError("dataloader.test.dataset.names must name one data set, or be empty")
    categories = parts[0].categories
    records = [record for part in parts for record in part.with_classes(categories).records]
    return Dataset(" + ".join(part.source for part in parts), records, categories)


def _registered(name: str, split: Split) -> Dataset:
    own_data = f" For a COCO file of your own, set data.{split}_json and data.image_root."
    if name not in DatasetCatalog:
        raise UserError(
            f"no data set is registered as {name!r}.{nearest(name, DatasetCatalog)}{own_data}"
        )
    metadata = MetadataCatalog.get(name)
    if (
        metadata.get("evaluator_type") == "coco"
        and metadata.get("json_file")
        and metadata.get("image_root")
    ):
        if not Path(metadata.json_file).is_file():
            raise UserError(f"the data set {name} needs {metadata.json_file}.{own_data}")
        return read_coco(Path(metadata.json_file), Path(metadata.image_root))

    records = DatasetCatalog.get(name)  # may fill in the metadata
    if not metadata.get("thing_classes"):
        raise UserError(f"the data set {name} needs `thing_classes` in its metadata")
    ids = {
        k: original for original, k in metadata.get("thing_dataset_id_to_contiguous_id", {}).items()
    }
    categories = [
        {"id": ids.get(k, k), "name": label, "keypoints": metadata.get("keypoint_names")}
        for k, label in enumerate(metadata.thing_classes)
    ]
    images, annotations = [], []
    for index, record in enumerate(records):
        image_id = np.asarray(record.get("image_id", index)).item()
        images.append(record | {"id": image_id})
        for annotation in record.get("annotations", []):
            label = int(annotation["category_id"])
            box = [float(value) for value in annotation["bbox"]]
            keypoints = np.reshape(annotation.get("keypoints", []), (-1, 3)) - [0.5, 0.5, 0]
            converted = {
                "id": None,
                "image_id": image_id,
                "category_id": ids.get(label, label),
                "bbox": BoxMode.convert(box, annotation["bbox_mode"], BoxMode.XYWH_ABS),
                "keypoints": keypoints.flatten().tolist(),
            }
            annotations.append(annotation | converted)
    content = {"images": images, "annotations": annotations, "categories": categories}
    dataset = check_coco(content, name, Path())
    return dataset.with_classes(
        [x for c in categories for x in dataset.categories if x["id"] == c["id"]]
    )
