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
from .dataset import Category, Dataset, class_names, positions_among
from .formats import excluded_names, find_labels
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
        exclude = [] if data["path"] else excluded_names(data)
        image_root = Path(root) if root else None
        return read_coco(Path(annotations), image_root, data.get("min_score"), exclude)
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
    for_training = [part for part in parts if part.split in ("train", None)]
    for_val, for_test = ([part for part in parts if part.split == name] for name in ("val", "test"))
    if for_val and for_test:
        logger.info(f"Scoring the validation split, and not {for_test[0].source}")
    if len({part.split for part in for_training}) > 1:
        unsplit = next(part for part in parts if part.split is None)
        logger.info(f"Labels that are in no split are trained on: {unsplit.source}")
    if wanted == ["val"] and (for_val or for_test) and not data["val_images"]:
        return Splits(val=labelled(_checked(for_val or for_test)))
    if for_val and for_test and not for_training:
        raise UserError(f"{data['path']} has splits for validation and test, but none for training")

    for_val = for_val or for_test
    train = _checked(for_training or for_val)
    val = _checked(for_val) if for_training and for_val and not data["val_json"] else None
    if image_splits := parts[0].image_splits:
        train, val = _divided(train, image_splits)
    if data["val_json"]:
        return Splits(train)
    if val and data["val_images"]:
        logger.info(f"Validating on data.val_images. To use {val.source}, set it to None.")
        return _drawn(_checked(parts), data, earlier, train)
    if val and (rest := _without(train, val)):
        if isinstance(parts[0], FileLabels):
            # Without a list of the classes, each split shows only those that it has objects of.
            rest = Dataset(rest.source, rest.records, merged([rest, val]).categories)
        return Splits(rest, labelled(val))
    if val:
        logger.warning(f"{val.source} has all the training images, so it cannot be for validation")
    return _drawn(train, data, earlier, train)


def _divided(dataset: Dataset, splits: dict[Path, str | None]) -> tuple[Dataset, Dataset | None]:
    records: dict[str, list[dict]] = {"train": [], "val": [], "test": [], "unlisted": []}
    for record in dataset.records:
        records[splits.get(Path(record["file_name"]), "unlisted") or "train"].append(record)
    if not records["train"]:
        return dataset, None
    val = Dataset(f"{dataset.source} (val)", records["val"] or records["test"], dataset.categories)
    return dataset.with_records(records["train"]), val or None


def labelled(dataset: Dataset) -> Dataset:
    """A true object in an image that was never labelled would count as a false detection."""
    return dataset.with_records([item for item in dataset.records if item.get("labelled", True)])


def _without(train: Dataset, val: Dataset) -> Dataset:
    held = {os.path.realpath(record["file_name"]) for record in val.records}
    rest = [record for record in train.records if os.path.realpath(record["file_name"]) not in held]
    if 0 < len(rest) < len(train):
        logger.warning(
            f"Not training on {len(train) - len(rest)} images that are also for validation"
        )
    return train.with_records(rest)


def _drawn(dataset: Dataset, data: Mapping[str, Any], earlier: Sides, usable: Dataset) -> Splits:
    """Validation images are drawn from `dataset`, and the others of `usable` are for training.

    `data.val_images` repeats an earlier draw, whatever has been added to the data since.
    """
    fixed = set(map(str, data["val_images"] or ()))
    names = hold_out(dataset, data["split_seed"], earlier, fixed)
    val = [record for record in dataset.records if str(record["name"]) in names]
    files = {record["file_name"] for record in val}
    train = [record for record in usable.records if record["file_name"] not in files]
    if not any(record["annotations"] for record in val):
        if fixed:
            raise UserError(f"{dataset.source} has none of the images in data.val_images")
        logger.warning("There is no validation split, and no images with objects can be held out")
        return Splits(dataset)
    if not fixed:
        total = len(labelled(dataset))
        logger.info(f"There is no validation split: holding out {len(val)} of {total} images")
    held = Dataset(f"the images held out of {dataset.source}", val, dataset.categories)
    return Splits(usable.with_records(train), held, sorted(names))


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
    positions = positions_among(known, [item | {"id": None} for item in classes])
    if None in positions:
        return classes
    if class_names(known) == class_names(classes):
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
    dataset = (labelled(dataset) if filter_unlabelled else dataset).with_classes(classes)
    levels = dict(levels or white_levels(dataset))
    records = [
        item | {"white_levels": levels} if item["deep"] else item for item in dataset.records
    ]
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
