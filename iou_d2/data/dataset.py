"""A checked data set, and how its classes line up with a model's."""

import hashlib
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from ..errors import UserError, listing
from ..outputs import digest

# {"id": ..., "name": ...}, "keypoints" if it has any, and "unused" on the namesake of
# a category that has objects, as Roboflow's exports often begin with.
Category = dict[str, Any]


class Dataset:
    """Records in Detectron2's format, whose `category_id` is a position in `categories`."""

    def __init__(self, source: str, records: list[dict], categories: list[Category]) -> None:
        self.source, self.records, self.categories = source, records, categories

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> dict:
        return self.records[index]

    def with_records(self, records: list[dict]) -> "Dataset":
        return Dataset(self.source, records, self.categories)

    def objects(self) -> list[dict]:
        """The annotations, without crowd regions."""
        return [annotation for annotation in self._annotations() if not annotation["iscrowd"]]

    def _annotations(self) -> Iterator[dict]:
        return chain.from_iterable(record["annotations"] for record in self.records)

    def nothing_to_train_on(self) -> UserError:
        has_only_crowds = self.class_counts() and not self.objects()
        cause = ": all are marked as crowds or as difficult" if has_only_crowds else ""
        return UserError(f"{self.source} has no objects to train on{cause}")

    def class_counts(self) -> Counter[int]:
        return Counter(annotation["category_id"] for annotation in self._annotations())

    def detection_limit(self) -> int:
        """COCO's 100 an image or, for denser data, twice the most objects that an image has."""
        most = max((len(record["annotations"]) for record in self.records), default=0)
        return 100 if most <= 100 else 2 * most

    def fingerprint(self, with_pixels: bool) -> str:
        """Changes when the labels do, and `with_pixels` when an image file does."""
        hashed = hashlib.sha256(repr(class_names(self.categories)).encode())
        for record in self.records:
            image = digest(Path(record["file_name"])) if with_pixels else record["name"]
            hashed.update(repr((image, record["annotations"])).encode())
        return hashed.hexdigest()

    def with_classes(self, classes: Sequence[Category]) -> "Dataset":
        """The same data, numbered as `classes` is. Classes are matched by name.

        The categories keep this data's own ids. One that it lacks keeps its id from `classes`,
        or has None if that id means something else here.
        """
        positions = positions_among(classes, self.categories)
        used = self.class_counts()
        if unknown := [self.categories[k]["name"] for k in sorted(used) if positions[k] is None]:
            raise UserError(
                f"{self.source} has objects of classes that the model lacks:{listing(unknown)}\n"
                f"The model's classes are:{listing(class_names(classes))}"
            )
        own_ids = {category["id"] for category in self.categories}
        categories = [item | {"id": None} if item["id"] in own_ids else item for item in classes]
        # Of namesakes, the one that has objects goes last and so stays.
        for k in sorted(range(len(positions)), key=used.__contains__):
            if (position := positions[k]) is not None:
                categories[position] = self.categories[k]
        if positions == list(range(len(positions))):
            return Dataset(self.source, self.records, categories)

        def renumbered(annotation: dict) -> dict:
            return annotation | {"category_id": positions[annotation["category_id"]]}

        records = [
            record | {"annotations": list(map(renumbered, record["annotations"]))}
            for record in self.records
        ]
        return Dataset(self.source, records, categories)

    def require(self, field: str, purpose: str) -> None:
        """Every object must have `field`."""
        lacking = [
            record["file_name"]
            for record in self.records
            if any(field not in item and not item["iscrowd"] for item in record["annotations"])
        ]
        if lacking:
            raise UserError(
                f"{self.source}: {purpose} needs a valid `{field}` on every object. "
                f"Some have none in:{listing(lacking, 5)}"
            )


def class_names(categories: Sequence[Category]) -> list[str]:
    return [category["name"] for category in categories]


def tidy_name(name: object) -> str:
    """One spelling for class names that look the same."""
    return " ".join(unicodedata.normalize("NFC", str(name)).split())


def positions_among(classes: Sequence[Category], wanted: Sequence[Category]) -> list[int | None]:
    """Where each of `wanted` is, by name. Of namesakes, the one that had objects is meant."""
    by_name, by_name_and_id = {}, {}
    for position, category in enumerate(classes):
        name = tidy_name(category["name"])
        if not category.get("unused"):
            by_name[name] = by_name_and_id[name, category["id"]] = position
        by_name.setdefault(name, position)
    keys = [(tidy_name(category["name"]), category["id"]) for category in wanted]
    return [by_name_and_id.get(key, by_name.get(key[0])) for key in keys]
