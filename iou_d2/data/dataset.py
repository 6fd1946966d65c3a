"""A checked data set, and how its classes line up with a model's."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import UserError, listing

# {"id": ..., "name": ...}, and "keypoints" if it has any.
Category = dict[str, Any]


@dataclass
class Dataset:
    """Records in Detectron2's format, whose `category_id` is a position in `categories`."""

    source: str
    records: list[dict]
    categories: list[Category]

    def with_classes(self, classes: Sequence[Category]) -> "Dataset":
        """The same data, numbered as `classes` is. Classes are matched by name.

        The categories keep this data's own ids. One that it lacks keeps its id from `classes`,
        or has None if that id means something else here.
        """
        by_both = {(x["name"], x["id"]): k for k, x in enumerate(classes)}
        by_name = {x["name"]: k for k, x in enumerate(classes)}
        positions = [
            by_both.get((x["name"], x["id"]), by_name.get(x["name"])) for x in self.categories
        ]
        used = {x["category_id"] for record in self.records for x in record["annotations"]}
        if unknown := [self.categories[k]["name"] for k in sorted(used) if positions[k] is None]:
            raise UserError(
                f"{self.source} has objects of classes that the model lacks:{listing(unknown)}\n"
                f"The model's classes are:{listing(by_name)}"
            )
        own_ids = {x["id"] for x in self.categories}
        categories = [x | {"id": None} if x["id"] in own_ids else x for x in classes]
        # Of namesakes, the one that has objects goes last and so stays.
        for k in sorted(range(len(positions)), key=used.__contains__):
            if (position := positions[k]) is not None:
                categories[position] = self.categories[k]
        if positions == list(range(len(positions))):
            return Dataset(self.source, self.records, categories)
        records = [
            record
            | {
                "annotations": [
                    x | {"category_id": positions[x["category_id"]]} for x in record["annotations"]
                ]
            }
            for record in self.records
        ]
        return Dataset(self.source, records, categories)

    def require(self, field: str, purpose: str) -> None:
        """Every object must have `field`."""
        lacking = [
            record["file_name"]
            for record in self.records
            if any(field not in x and not x["iscrowd"] for x in record["annotations"])
        ]
        if lacking:
            raise UserError(
                f"{self.source}: {purpose} needs a valid `{field}` on every object. "
                f"Some have none in:{listing(lacking, 5)}"
            )


def class_names(categories: Sequence[Category]) -> list[str]:
    return [category["name"] for category in categories]
