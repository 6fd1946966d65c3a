"""The public data sets of docs/results.md, with the splits that are scored there."""

from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
import pycocotools.mask as rle

from iou_d2.data.dataset import Dataset
from iou_d2.data.sources import read_splits
from iou_d2.files import write_json
from iou_d2.model_zoo import get_config


def read(path: Path, **settings: str) -> tuple[Dataset, Dataset]:
    """As `data.path` does, with a drawn split if the export has none."""
    data = dict(get_config("common/data.py").data) | {"path": str(path), **settings}
    splits = read_splits(data, {"train": None, "val": None})
    return splits.train, splits.val


def _whole(path: Path, **settings: str) -> Dataset:
    train, val = read(path, **settings)
    return train.with_records(sorted(train.records + val.records, key=lambda one: one["file_name"]))


def _whitefly(folder: Path) -> tuple[Dataset, Dataset]:
    labels, images = folder / "Annotations", folder / "Images"
    return (
        _whole(
            labels / "Train and Validation/Human/YOLO",
            image_root=str(images / "Train and Validation"),
        ),
        _whole(labels / "Test/YOLO", image_root=str(images / "Test")),
    )


def _braille(folder: Path) -> tuple[Dataset, Dataset]:
    everything = _whole(folder / "books")
    by_file = {Path(record["file_name"]): record for record in everything.records}

    def listed(name: str) -> list[dict]:
        lines = (folder / "books" / name).read_text().replace("\\", "/").splitlines()
        return [by_file[folder / "books" / line] for line in lines if line]

    train, val = listed("train.txt"), listed("val.txt")[::4]
    return everything.with_records(train), everything.with_records(val)


def _emps(folder: Path) -> tuple[Dataset, Dataset]:
    def record(name: str) -> dict:
        instances = cv2.imread(str(folder / f"segmaps/{name}.png"), cv2.IMREAD_UNCHANGED)
        objects = []
        for number in np.unique(instances[instances > 0]):
            mask = rle.encode(np.asfortranarray(instances == number, np.uint8))
            mask["counts"] = mask["counts"].decode()
            box = rle.toBbox(mask).tolist()
            objects.append({"bbox": box, "category_id": 0, "iscrowd": 0, "segmentation": mask})
        return {"file_name": str(folder / f"images/{name}.png"), "annotations": objects}

    def split(listing: str) -> Dataset:
        records = list(map(record, (folder / listing).read_text().split()))
        return Dataset(listing, records, [{"id": 1, "name": "particle"}])

    return split("train.csv"), split("test.csv")


SETS: dict[str, Callable[[Path], tuple[Dataset, Dataset]]] = {
    "whitefly": _whitefly,
    "braille": _braille,
    "exegesis": lambda folder: read(folder / "my-dataset"),
    "neu-det": lambda folder: read(folder / "ANNOTATIONS", image_root=str(folder / "IMAGES")),
    "emps": _emps,
    "bsdata": lambda folder: read(folder / "label", image_root=str(folder / "data")),
}


def write_coco(dataset: Dataset, path: Path) -> None:
    records = [record for record in dataset.records if record.get("labelled", True)]
    kept = ("bbox", "category_id", "iscrowd", "segmentation")
    content = {
        "images": [{"id": k, "file_name": record["file_name"]} for k, record in enumerate(records)],
        "annotations": [
            {"image_id": k} | {key: item[key] for key in kept if key in item}
            for k, record in enumerate(records)
            for item in record["annotations"]
        ],
        "categories": [category | {"id": k} for k, category in enumerate(dataset.categories)],
    }
    write_json(path, content)
