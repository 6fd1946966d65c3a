"""YOLO text: a file for each image, whose lines are a class number and fractions of the image."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import UserError
from ...masks.outlines import as_one_polygon
from ..conventions import hull, numbers, outline_of
from ..dataset import Category
from ..records import REPEATED, WHERE, Faults
from .folder import ExportFolder
from .given_splits import find_split_lists, samples_by_split
from .labels import FileLabels, Labels, Sample, decoded, read_lines, text_has
from .pairing import pair_by_name, swapped, with_neighbours
from .yolo_columns import LARGEST_FRACTION, Columns, find_columns, other_convention
from .yolo_description import Description, Names, find_description, is_class_list, names_by_folder

# Loose enough for a file with commas or a class name to be told why it is refused.
_LINE = r"^[ \t]*[^\s,;]+([ \t,;]+-?[\d.][\d.eE+-]*){4,}[ \t,;]*$"
_LAYOUT = ("images", "labels")


def label_files(export: ExportFolder) -> list[Path]:
    return [path for path in export.with_suffix(".txt") if text_has(path, _LINE)]


def find(export: ExportFolder, recognised: list[Path], path: Path | None = None) -> list[Labels]:
    """`path` is the description, if the user named one."""
    description = Description(export, path or find_description(export))
    lists = description.split_lists()
    listed = list(dict.fromkeys(image for entry in lists for image in entry.images))
    labels = with_neighbours(export, recognised, ".txt")
    if export.image_root == export.root:
        # A description may lead out of the export, or through a link.
        for folder in dict.fromkeys(image.parent for image in listed):
            files = sorted(swapped(folder, *_LAYOUT).glob("*.txt"))
            labels += [file for file in files if not export.is_excluded(file)]
    labels = [label for label in dict.fromkeys(labels) if not is_class_list(label)]
    images = list(dict.fromkeys(listed + export.images))
    pairs = pair_by_name(export, labels, images, _LAYOUT)
    paired = set(pairs.values())
    if not lists:
        lists = find_split_lists(export, pairs, recognised)

    def omits_empty(image: Path) -> bool:
        """Ultralytics' layout does. Labelling tools that save beside the image do not."""
        return swapped(image.parent, *_LAYOUT) in ultralytics_folders

    ultralytics_folders = {x.parent for image, x in pairs.items() if x.parent != image.parent}
    outside = [label for label in labels if label not in paired and text_has(label, _LINE)]
    samples = samples_by_split(export, pairs, [*recognised, *outside], lists, omits_empty)
    names = names_by_folder(description, pairs)
    return [YoloLabels(export, split, part, description, names) for split, part in samples.items()]


class YoloLabels(FileLabels):
    """`names` has the classes of each folder of labels. They are empty where nothing names them."""

    def __init__(
        self,
        export: ExportFolder,
        split: str | None,
        samples: Sequence[Sample],
        description: Description,
        names: dict[Path, Names],
    ) -> None:
        super().__init__(export, split, samples)
        self.description, self.names = description, names

    @cached_property
    def class_lists(self) -> list[Names]:
        return list({tuple(names.items()): names for names in self.names.values()}.values())

    def _lines(self, label: Path) -> Iterator[tuple[int, list[str]]]:
        for index, line in enumerate(read_lines(label)):
            if words := line.partition("#")[0].split():
                yield index, words

    @cached_property
    def columns(self) -> Columns:
        lines = []
        for label in filter(None, (sample.label for sample in self.samples.values())):
            with suppress(UserError):  # `read` lists the faults
                for _, words in self._lines(label):
                    numbers(words, "the line")
                    lines.append(words[1:])
        try:
            return find_columns(lines, self.description.keypoint_shape)
        except UserError as error:
            raise UserError(f"{self.source}: {error}") from error

    @cached_property
    def content(self) -> dict[str, list[dict]]:  # type: ignore[override]
        _ = self.columns  # raises here, as a doubt about all lines is not a fault of each
        content = super().content
        boxes = [entry for entry in content["annotations"] if "segmentation" not in entry]
        if boxes and (found := other_convention(np.array([entry["_shape"] for entry in boxes]))):
            index, cause = found
            raise UserError(
                f"{boxes[index][WHERE]}: this and other boxes {cause}, but must be cx cy w h"
            )
        return content

    def read(self, label: Path, image: dict, faults: Faults) -> list[dict]:
        names, seen = self.names[label.parent], dict[tuple, list[int]]()

        def parse(entry: dict) -> dict:
            number, *values = numbers(entry.pop("_words"), "the line")
            shape, keypoints, score = self.columns.parts(values)
            if not number.is_integer() or number < 0 or (names and number not in names):
                raise UserError(f"class {number:g} is not among the {len(names)} named")
            if len(shape) > 4 and max(shape) == 2:
                raise UserError("the line seems to have keypoints: give `kpt_shape` in data.yaml")
            if max(shape) > LARGEST_FRACTION:
                raise UserError("the numbers seem to be pixels, but must be fractions of the image")
            entry["_name"] = names.get(int(number), f"{number:.0f}")
            if len(self.class_lists) == 1:
                entry["category_id"] = int(number)
            # As in Ultralytics, a line that is repeated is one object.
            lines = seen.setdefault((number, *values), [])
            lines.append(entry.pop("_line"))
            entry |= {"score": score, "_lines": lines, REPEATED: len(lines) > 1}
            return entry | _geometry(shape, keypoints, self.columns.keypoint_shape[1], image)

        entries = [
            {WHERE: f"{label}:{index + 1}", "_line": index, "_words": words}
            for index, words in self._lines(label)
        ]
        return list(faults.each("lines", entries, parse))

    def categories(self, used: set[str]) -> list[Category]:
        """They keep their numbers, unless folders have lists of their own that differ."""
        lists = self.class_lists
        if len(lists) > 1:
            names = dict(enumerate(dict.fromkeys(name for own in lists for name in own.values())))
        else:
            names = lists[0] or {int(name): name for name in used}
        count = self.columns.keypoint_shape[0]
        keypoints = self.description.keypoints or {"keypoints": list(map(str, range(count)))}
        return [{"id": number, "name": name} | keypoints for number, name in names.items()]

    def can_hold_mask(self, entry: dict) -> bool:
        return not self.columns.keypoint_shape[0]

    def rewrite(self, label: Path, image: dict, changed: list[dict], gone: list[dict]) -> bytes:
        text, encoding = decoded(label)
        lines, size = text.splitlines(keepends=True), (image["height"], image["width"])
        # Ultralytics takes every line of a file for a polygon if one is.
        if any(entry.get("segmentation") and not entry["_given"].segmentation for entry in changed):
            plain = (
                entry
                for entry in image["_objects"]
                if not (entry.get("segmentation") or entry[REPEATED])
            )
            boxes = [entry | {"segmentation": [outline_of(entry["bbox"])]} for entry in plain]
            changed = [entry for entry in changed if entry.get("segmentation")] + boxes
        for entry in changed:
            shape = yolo_numbers(entry["bbox"], entry.get("segmentation"), size)
            for index in entry["_lines"]:
                lines[index] = self._edited(lines[index], shape, entry)
        for entry in gone:
            for index in entry["_lines"]:
                lines[index] = ""
        return "".join(lines).encode(encoding)

    def _edited(self, line: str, shape: str, entry: dict) -> str:
        # Words are at the odd positions, between the spaces that were there.
        pieces, count = re.split(r"([^\s#]+)", line), len(entry["_shape"])
        if entry["score"] != entry["_given"].score:
            keypoints = math.prod(self.columns.keypoint_shape)
            pieces[2 * (1 + count + keypoints) + 1] = f"{entry['score']:.6f}"
        pieces[3 : 2 * count + 2] = [shape.replace(" ", pieces[4])]
        return "".join(pieces)


def yolo_numbers(box: Sequence[float], polygons: Any, size: Sequence[int]) -> str:
    """A line's part after the class: the polygons as one, if there are any, or else the box."""
    x, y, width, height = box
    points = as_one_polygon(polygons) if polygons else [[x + width / 2, y + height / 2], box[2:]]
    return " ".join(f"{value:.6f}" for value in np.divide(points, size[::-1]).flat)


def _size(image: dict) -> list[int]:
    return [image["width"], image["height"]]


def _geometry(shape: list[float], keypoints: list[float], columns: int, image: dict) -> dict:
    """COCO's fields, in pixels. `columns` is how many numbers each keypoint has."""
    size = _size(image)
    pixels = [value * size[index % 2] for index, value in enumerate(shape)]
    if len(shape) > 4:
        return {"bbox": hull(pixels), "segmentation": [pixels], "_shape": shape, "_movable": True}
    x, y, width, height = pixels
    fields = {"bbox": [x - width / 2, y - height / 2, width, height], "_shape": shape}
    triples = []
    for start in range(0, len(keypoints), columns):
        x, y, *stated = keypoints[start : start + columns]
        visibility = round(stated[0]) if stated else 2
        if visibility and min(x, y) >= 0 and max(x, y) > 0:
            triples += [x * size[0] - 0.5, y * size[1] - 0.5, visibility]  # COCO counts pixels
        else:
            triples += [0, 0, 0]
    return fields | {"keypoints": triples, "_movable": True}
