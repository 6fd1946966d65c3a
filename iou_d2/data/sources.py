"""Finds the data that a config's `data` section and data set names stand for."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from detectron2.data.build import (
    filter_images_with_few_keypoints,
    filter_images_with_only_crowd_annotations,
)

from ..errors import UserError
from .dataset import Category, Dataset, positions_among
from .formats import find_labels
from .formats.coco import read_coco
from .images import read_pixels, white_level
from .loaders import prefetched_records
from .registered import read_registered
from .splitting import hold_out

logger = logging.getLogger(__name__)

Split = Literal["train", "val"]

_VAL_FRACTION, _MAX_VAL_IMAGES = 0.15, 1000


@dataclass
class Splits:
    train: Dataset | None = None
    val: Dataset | None = None
    drawn: list[str] | None = None  # the names of the validation images, if we chose them


def read_splits(
    data: Mapping[str, Any], names: Mapping[Split, str | Sequence[str] | None]
) -> Splits:
    """The splits that are keys of `names`: from a COCO file, `data.path` or those names."""
    exported = [x for x in names if data["path"] and not data[f"{x}_json"]]
    splits = _read_export(data, exported) if exported else Splits()
    for split in names.keys() - exported:
        setattr(splits, split, _read_named(data, split, names[split]))
    return splits


def _read_named(
    data: Mapping[str, Any], split: Split, names: str | Sequence[str] | None
) -> Dataset | None:
    if annotations := data[f"{split}_json"]:
        root = Path(data[f"{split}_image_root"] or data["image_root"] or Path(annotations).parent)
        if not root.is_dir():
            raise UserError(f"the folder for the images of data.{split}_json is missing: {root}")
        return read_coco(Path(annotations), root)
    listed = list(filter(None, [names] if isinstance(names, str) else names or []))
    if split == "val" and data["train_json"]:
        # The COCO configs' own validation set says nothing about a model of other data.
        listed = [x for x in listed if not x.startswith(("coco_20", "keypoints_coco_20"))]
    if split == "val" and len(listed) > 1:
        raise UserError("dataloader.test.dataset.names must name one data set, or be empty")
    return merged([read_registered(name, split) for name in listed]) if listed else None


def merged(parts: list[Dataset]) -> Dataset:
    if len(parts) == 1:
        return parts[0]
    categories = list(parts[0].categories)
    for part in parts[1:]:
        known = positions_among(categories, part.categories)
        categories += [x for x, k in zip(part.categories, known, strict=True) if k is None]
    records = [record for part in parts for record in part.with_classes(categories).records]
    return Dataset(" + ".join(part.source for part in parts), records, categories)


def _read_export(data: Mapping[str, Any], wanted: list[Split]) -> Splits:
    found = {x.split: x for x in find_labels(Path(data["path"]), data["format"])}
    for_training = [found[x] for x in ("train", None) if x in found]
    for_val = found.get("val") or found.get("test")
    if not for_training:  # what is not there to train on can still be scored
        assert for_val is not None
        only = for_val.checked()
        return _drawn(only, data) if "train" in wanted or data["val_images"] else Splits(val=only)
    if wanted == ["val"] and for_val and not data["val_images"]:
        return Splits(val=for_val.checked())
    train = merged([x.checked() for x in for_training])
    if data["val_json"]:
        return Splits(train)
    if for_val is None or data["val_images"]:
        return _drawn(train, data)
    val = for_val.checked()
    if {x["file_name"] for x in val.records} <= {x["file_name"] for x in train.records}:
        logger.warning(f"{val.source} has only training images, so it cannot serve for validation")
        return _drawn(train, data)
    return Splits(train, val)


def _drawn(dataset: Dataset, data: Mapping[str, Any]) -> Splits:
    """`data.val_images` repeats an earlier draw, whatever has been added to the data since."""
    names = set(data["val_images"] or ())
    if not names and (count := min(round(_VAL_FRACTION * len(dataset)), _MAX_VAL_IMAGES)):
        names = {str(dataset[k]["name"]) for k in hold_out(dataset, count, data["split_seed"])}
        logger.info(
            f"There is no validation split: holding out {len(names)} of {len(dataset)} images"
        )
    train = [x for x in dataset.records if str(x["name"]) not in names]
    val = [x for x in dataset.records if str(x["name"]) in names]
    if not any(x["annotations"] for x in val):
        if data["val_images"]:
            raise UserError(f"{dataset.source} has none of the images in data.val_images")
        return Splits(dataset)
    held = Dataset(f"the images held out of {dataset.source}", val, dataset.categories)
    return Splits(dataset.with_records(train), held, sorted(names))


def white_levels(dataset: Dataset) -> dict[str, float]:
    """One scale for all of a set's deep images of a dtype, so that a dark one stays dark."""

    def measure(record: dict) -> tuple[str, float]:
        pixels = read_pixels(record["file_name"])
        return pixels.dtype.name, white_level(pixels, record["file_name"])

    deep = [x for x in dataset.records if x["deep"]]
    return dict(sorted(prefetched_records(measure, deep)))


def given_classes(names: Sequence[Any], known: Sequence[Category] = ()) -> list[Category]:
    """`data.classes` as categories, with the ids that `known` has for them."""
    classes = [{"id": k + 1, "name": str(name)} for k, name in enumerate(names)]
    positions = positions_among(known, [x | {"id": None} for x in classes])
    if None in positions:
        return classes
    if [x["name"] for x in known] == [x["name"] for x in classes]:
        return list(known)
    return [known[k] for k in positions if k is not None]


def prepared(
    dataset: Dataset,
    classes: Sequence[Category],
    levels: Mapping[str, float] | None,
    filter_empty: bool = False,
    min_keypoints: int = 0,
) -> Dataset:
    """Numbered as `classes`, with the scale of its deep images, and without unwanted images."""
    dataset = dataset.with_classes(classes)
    levels = dict(levels or white_levels(dataset))
    records = [x | {"white_levels": levels} if x["deep"] else x for x in dataset.records]
    if filter_empty:
        records = filter_images_with_only_crowd_annotations(records)
    if min_keypoints:
        records = filter_images_with_few_keypoints(records, min_keypoints)
    if not records:
        raise UserError(f"{dataset.source} has no objects to train on")
    return dataset.with_records(records)


def load_dataset(
    *,
    data: Mapping[str, Any],
    split: Split,
    names: str | Sequence[str] | None = None,
    filter_empty: bool = False,
    min_keypoints: int = 0,
) -> Dataset:
    """A config's checked data set, for any of Detectron2's loaders.

    Its classes are `data.classes` or else those of the training files, so both splits agree.
    """
    wanted: dict[Split, Any] = {split: names}
    if not data["classes"] and (data["path"] or data["train_json"]):
        wanted.setdefault("train", None)
    splits = read_splits(data, wanted)
    dataset = getattr(splits, split)
    if dataset is None:
        raise UserError(f"there is no {split} data: set data.path or data.{split}_json")
    first = splits.train or dataset
    classes = (
        given_classes(data["classes"], first.categories) if data["classes"] else first.categories
    )
    levels = data["white_levels"] or white_levels(first)
    return prepared(dataset, classes, levels, filter_empty, min_keypoints)
