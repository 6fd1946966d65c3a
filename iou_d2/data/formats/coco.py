"""COCO annotation files."""

import json
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from ...errors import UserError, listing
from ...files import read_bytes, read_json
from ..checks import Locate, under
from ..conventions import is_plain
from ..dataset import Dataset
from .labels import ImageIndex, Labels, split_named_in


class CocoLabels(Labels):
    def __init__(self, path: Path, locate: Locate, root: Path | None = None) -> None:
        self.path, self.name = path, path.relative_to(root or path.parent)
        super().__init__(str(path), split_named_in(self.name), locate)

    @cached_property
    def content(self) -> Any:  # type: ignore[override]
        return read_json(self.path)

    def can_move(self, entry: dict) -> bool:
        return is_plain(entry)

    def files(self) -> dict[Path, bytes]:
        return {self.name: json.dumps(self.content).encode()}


def read_coco(path: Path, image_root: Path) -> Dataset:
    return CocoLabels(path, under(image_root)).checked()


def annotation_files(files: list[Path]) -> list[Path]:
    def has_boxes(content: bytes) -> bool:
        content = content.replace(b"\0", b"")  # as in UTF-16
        return all(key in content for key in (b'"images"', b'"categories"', b'"bbox"'))

    found = [x for x in files if x.suffix.lower() == ".json" and has_boxes(read_bytes(x))]
    # COCO's own folders also hold keypoints and stuff.
    return [x for x in found if x.name.startswith("instances")] or found


def find_coco(paths: list[Path], index: ImageIndex) -> list[Labels]:
    found = [CocoLabels(x, partial(index.named, near=x), index.root) for x in paths]
    for split in {x.split for x in found}:
        if len(rivals := [x.path for x in found if x.split == split]) > 1:
            raise UserError(
                f"{index.root} has several annotation files for one split. Name the one to use, "
                f"or set data.train_json and data.val_json:{listing(rivals)}"
            )
    return list(found)
