"""What the readers of all formats give: labels in COCO's shape, which can be written back."""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import UserError
from ...files import read_bytes
from ..checks import check_labels
from ..dataset import Category, Dataset
from ..images import read_header
from ..records import WHERE, Faults, Locate
from .folder import ExportFolder


class Labels:
    """Labels of one split, as `content` in COCO's shape whatever their format.

    Attributes:
        split: "train", "val", "test", or None if the export does not say.
        image_splits: each image's split, where one file covers several.
        min_score: from which a box that has a score is a label. None refuses such boxes.
    """

    content: Any
    image_splits: dict[Path, str | None] | None = None
    min_score: float | None = None

    def __init__(self, source: str, split: str | None, locate: Locate) -> None:
        self.source, self.split, self.locate = source, split, locate

    def checked(self) -> Dataset:
        return check_labels(self.content, self.source, self.locate, min_score=self.min_score)

    def has_labels(self) -> bool:
        return True

    def can_move(self, entry: dict) -> bool:
        """Whether a new `bbox` in this entry of `content` can be written back."""
        raise NotImplementedError

    def can_hold_mask(self, entry: dict) -> bool:
        """The same for a new `segmentation`."""
        return False

    def files(self) -> dict[Path, bytes]:
        """The label files with any edits to `content`, by their path within the export."""
        raise NotImplementedError


class Sample(NamedTuple):
    image: Path
    label: Path | None
    labelled: bool  # an image without a label file is either background or was never labelled


class Editable(NamedTuple):
    """What may change in an annotation."""

    bbox: list[float]
    score: float | None
    segmentation: Any

    @classmethod
    def of(cls, entry: dict) -> "Editable":
        return cls(*map(entry.get, cls._fields))  # type: ignore[arg-type]


class FileLabels(Labels):
    """Labels that are kept in a file for each image."""

    def __init__(self, export: ExportFolder, split: str | None, samples: Sequence[Sample]) -> None:
        source = f"{export.root} ({split})" if split else str(export.root)
        self.export = export
        self.samples = {export.name_of(sample.image).as_posix(): sample for sample in samples}
        super().__init__(source, split, lambda name: self.samples[name].image)

    def read(self, label: Path, image: dict, faults: Faults) -> list[dict]:
        """The annotations in a file, each with its class as `_name`.

        `image` has the true size, which is to be replaced by any that the file states.
        """
        raise NotImplementedError

    def rewrite(self, label: Path, image: dict, changed: list[dict], gone: list[dict]) -> bytes:
        """The file with the new shape and score of some annotations, and without others."""
        raise NotImplementedError

    def categories(self, used: set[str]) -> list[Category]:
        return [{"id": number, "name": name} for number, name in enumerate(sorted(used), 1)]

    @cached_property
    def content(self) -> dict[str, list[dict]]:  # type: ignore[override]
        faults = Faults(self.source)

        def read(image: dict) -> dict:
            path, label, image["_labelled"] = self.samples[image["file_name"]]
            image["height"], image["width"], _ = read_header(path)
            is_empty = label is None or not decoded(label, "replace")[0].strip()
            image["_objects"] = [] if label is None or is_empty else self.read(label, image, faults)
            return image

        images: list[dict] = [
            {"id": number, "file_name": name, WHERE: str(sample.label or sample.image)}
            for number, (name, sample) in enumerate(self.samples.items(), 1)
        ]
        images = list(faults.each("images", images, read))
        faults.report()
        categories = self.categories(
            {item["_name"] for image in images for item in image["_objects"]}
        )
        ids = {category["name"]: category["id"] for category in categories}
        annotations = []
        for image in images:
            for entry in image["_objects"]:
                entry.setdefault("category_id", ids.get(entry["_name"]))
                entry.update(image_id=image["id"], _given=Editable.of(entry))
                annotations.append(entry)
        return {"images": images, "annotations": annotations, "categories": categories}

    def has_labels(self) -> bool:
        return any(sample.label for sample in self.samples.values())

    def can_move(self, entry: dict) -> bool:
        return entry["_movable"]

    def files(self) -> dict[Path, bytes]:
        kept = set(map(id, self.content["annotations"]))
        contents = {path: read_bytes(path) for path in self.export.companions}
        for image in self.content["images"]:
            if label := self.samples[image["file_name"]].label:
                objects = image["_objects"]
                gone = [entry for entry in objects if id(entry) not in kept]
                changed = [
                    entry
                    for entry in objects
                    if id(entry) in kept and entry["_given"] != Editable.of(entry)
                ]
                is_edited = changed or gone
                contents[label] = (
                    self.rewrite(label, image, changed, gone) if is_edited else read_bytes(label)
                )
        # A file from outside the export is written under its whole path, which no other has.
        names = {path: self.export.name_of(path) for path in contents}
        return {name.relative_to(name.anchor): contents[path] for path, name in names.items()}


def decoded(path: Path, errors: str = "strict") -> tuple[str, str]:
    """A file's text and encoding. As for JSON, that is UTF-8, UTF-16 or UTF-32."""
    content = read_bytes(path)
    encoding = json.detect_encoding(content)
    try:
        return content.decode(encoding, errors), encoding
    except UnicodeDecodeError as error:
        raise UserError(f"cannot read {path}: save it as UTF-8 text") from error


def read_lines(path: Path) -> list[str]:
    return decoded(path)[0].splitlines()


def text_has(path: Path, *patterns: str) -> bool:
    """For telling a file's format. `^` is the start of a line."""
    text = decoded(path, "replace")[0].replace("\r", "\n")
    return all(re.search(pattern, text, re.MULTILINE) for pattern in patterns)


def json_like(original: Path, content: Any) -> bytes:
    """`content` as JSON, with the indentation, line ends and encoding of the `original` file."""
    text, encoding = decoded(original)
    layout = re.match(r"\s*[\[{](\r?\n)([ \t]*)", text)
    newline, indent = layout.groups() if layout else ("\n", None)
    written = json.dumps(content, indent=indent, ensure_ascii=text.isascii())
    written = written.replace("\n", newline) + text[len(text.rstrip()) :]
    return written.encode(encoding, "backslashreplace")
