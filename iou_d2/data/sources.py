"""Finds the data that a config's `data` section and data set names stand for."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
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
from .formats.labels import FileLabels, Labels
from .images import read_pixels, white_level
from .loaders import prefetched_records
from .registered import read_registered
from .sides import Sides, image_key
from .splitting import hold_out

logger = logging.getLogger(__name__)

Split = Literal["train", "val"]


@dataclass
class Splits:
    train: Dataset | None = None
    val: Dataset | None = None
    drawn: list[str] | None = None  # the names of the validation images, if we chose them
    earlier: Sides = field(default_factory=Sides)  # of the run that a training continues from


def read_splits(
    data: Mapping[str, Any],
    names: Mapping[Split, str | Sequence[str] | None],
    earlier: Sides | None = None,
) -> Splits:
    """The splits that are keys of `names`: from a COCO file, `data.path` or those names.

    `earlier` is of the run that a training continues from, whose images keep their sides.
    """
    earlier = earlier or Sides()
    exported = [split for split in names if data["path"] and not data[f"{split}_json"]]
    splits = _read_export(data, exported, earlier) if exported else Splits()
    for split in names.keys() - exported:
        setattr(splits, split, _read_named(data, split, names[split]))
    if splits.train and splits.val and not splits.drawn:
        if exported == ["train"]:
            splits.train = _without(splits.train, splits.val) or splits.train
        _warn_of_leaks(splits.train, splits.val, earlier)
    splits.earlier = earlier
    return splits


def _warn_of_leaks(train: Dataset, val: Dataset, earlier: Sides) -> None:
    """A split that the user gave is honoured, even if its score will flatter."""
    files = {record["file_name"] for record in train.records}
    seen = [
        record
        for record in val.records
        if record["file_name"] in files or (earlier.train and image_key(record) in earlier.train)
    ]
    if seen:
        logger.warning(
            f"{len(seen)} of the {len(val)} validation images, such as {seen[0]['name']}, are "
            "also trained on, now or by the starting weights. Their score will be too high."
        )


def _read_named(
    data: Mapping[str, Any], split: Split, names: str | Sequence[str] | None
) -> Dataset | None:
    if annotations := data[f"{split}_json"]:
        root = data[f"{split}_image_root"] or data["image_root"]
        if root and not Path(root).is_dir():
            raise UserError(f"the folder for the images of data.{split}_json is missing: {root}")
        return read_coco(Path(annotations), Path(root) if root else None, data.get("min_score"))
    listed = list(filter(None, [names] if isinstance(names, str) else names or []))
    if split == "val" and data["train_json"]:
        # The COCO configs' own validation set says nothing about a model of other data.
        listed = [name for name in listed if not name.startswith(("coco_20", "keypoints_coco_20"))]
    if split == "val" and len(listed) > 1:
        raise UserError("dataloader.test.dataset.names must name one data set, or be empty")
    return merged([read_registered(name, split) for name in listed]) if listed else None


def merged(parts: list[Dataset]) -> Dataset:
    """The classes are matched by name. One whose id another has taken gets a new one."""
    if len(parts) == 1:
        return parts[0]
    categories = list(parts[0].categories)
    for part in parts[1:]:
        known = positions_among(categories, part.categories)
        for category, position in zip(part.categories, known, strict=True):
            if position is None:
                ids = {other["id"] for other in categories}
                free = (number for number in count(1) if number not in ids)
                categories.append(
                    category | {"id": next(free)} if category["id"] in ids else category
                )
    records = [record for part in parts for record in part.with_classes(categories).records]
    source = " + ".join(part.source for part in parts[:3])
    return Dataset(source + " + ..." if len(parts) > 3 else source, records, categories)


def _checked(parts: Sequence[Labels]) -> Dataset:
    """As one data set, in which no two images have one name or one id."""
    dataset = merged([part.checked() for part in parts])
    records = dataset.records
    if len({str(record["name"]) for record in records}) < len(records):
        top = os.path.commonpath([record["file_name"] for record in records])
        names = [Path(record["file_name"]).relative_to(top).as_posix() for record in records]
        records = [record | {"name": name} for record, name in zip(records, names, strict=True)]
    if len({record["image_id"] for record in records}) < len(records):
        records = [record | {"image_id": number} for number, record in enumerate(records, 1)]
    return dataset.with_records(records)


def _read_export(data: Mapping[str, Any], wanted: list[Split], earlier: Sides) -> Splits:
    # Beside a COCO file that is given by itself, `image_root` is that file's.
    has_json = data["train_json"] or data["val_json"]
    parts = find_labels(Path(data["path"]), {**data, "image_root": ""} if has_json else data)
    by_split = {
        split: [part for part in parts if part.split == split]
        for split in ("train", None, "val", "test")
    }
    for_training, for_val = by_split["train"] + by_split[None], by_split["val"] or by_split["test"]
    if by_split["val"] and by_split["test"]:
        logger.info(f"Scoring the validation split, and not {by_split['test'][0].source}")
    if by_split["train"] and by_split[None]:
        logger.info(f"Labels that are in no split are trained on: {by_split[None][0].source}")
    if wanted == ["val"] and for_val and not data["val_images"]:
        return Splits(val=_labelled(_checked(for_val)))
    if not for_training and by_split["val"] and by_split["test"]:
        raise UserError(f"{data['path']} has splits for validation and test, but none for training")
    train = _checked(for_training or for_val)
    if data["val_json"]:
        return Splits(train)
    if not for_training or not for_val or data["val_images"]:
        return _drawn(train, data, earlier)
    val = _labelled(_checked(for_val))
    if not (rest := _without(train, val)):
        logger.warning(
            f"{val.source} has all the training images, so it cannot serve for validation"
        )
        return _drawn(train, data, earlier)
    if isinstance(for_val[0], FileLabels):
        # Without a list of the classes, each split shows only those that it has objects of.
        rest = Dataset(rest.source, rest.records, merged([rest, val]).categories)
    return Splits(rest, val)


def _labelled(dataset: Dataset) -> Dataset:
    """A true object in an image that was never labelled would count as a false detection."""
    return dataset.with_records([x for x in dataset.records if x.get("labelled", True)])


def _without(train: Dataset, val: Dataset) -> Dataset:
    held = {os.path.realpath(record["file_name"]) for record in val.records}
    rest = [record for record in train.records if os.path.realpath(record["file_name"]) not in held]
    if 0 < len(rest) < len(train):
        logger.warning(
            f"Not training on {len(train) - len(rest)} images that are also for validation"
        )
    return train.with_records(rest)


def _drawn(dataset: Dataset, data: Mapping[str, Any], earlier: Sides) -> Splits:
    """`data.val_images` repeats an earlier draw, whatever has been added to the data since."""
    fixed = set(map(str, data["val_images"] or ()))
    names = hold_out(dataset, data["split_seed"], earlier, fixed)
    train = [record for record in dataset.records if str(record["name"]) not in names]
    val = [record for record in dataset.records if str(record["name"]) in names]
    if not any(record["annotations"] for record in val):
        if fixed:
            raise UserError(f"{dataset.source} has none of the images in data.val_images")
        logger.warning("There is no validation split, and no images with objects can be held out")
        return Splits(dataset)
    if not fixed:
        total = len(_labelled(dataset))
        logger.info(f"There is no validation split: holding out {len(val)} of {total} images")
    held = Dataset(f"the images held out of {dataset.source}", val, dataset.categories)
    return Splits(dataset.with_records(train), held, sorted(names))


def white_levels(dataset: Dataset) -> dict[str, float]:
    """One scale for all of a set's deep images of a dtype, so that a dark one stays dark."""

    def measure(record: dict) -> tuple[str, float]:
        pixels = read_pixels(record["file_name"])
        return pixels.dtype.name, white_level(pixels, record["file_name"])

    deep = [record for record in dataset.records if record["deep"]]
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
    filter_unlabelled: bool = False,
) -> Dataset:
    """Numbered as `classes`, with the scale of its deep images, and without unwanted images."""
    dataset = (_labelled(dataset) if filter_unlabelled else dataset).with_classes(classes)
    levels = dict(levels or white_levels(dataset))
    records = [x | {"white_levels": levels} if x["deep"] else x for x in dataset.records]
    if filter_empty:
        records = filter_images_with_only_crowd_annotations(records)
    if min_keypoints:
        records = filter_images_with_few_keypoints(records, min_keypoints)
    if not records:
        raise dataset.nothing_to_train_on()
    return dataset.with_records(records)


def load_dataset(
    *,
    data: Mapping[str, Any],
    split: Split,
    names: str | Sequence[str] | None = None,
    filter_empty: bool = False,
    min_keypoints: int = 0,
    filter_unlabelled: bool = False,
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
    return prepared(dataset, classes, levels, filter_empty, min_keypoints, filter_unlabelled)
