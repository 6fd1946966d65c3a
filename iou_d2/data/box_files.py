"""Boxes to be moved: results or labels, which are written back as they were but for the shapes."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

import pycocotools.mask as rle

from ..errors import UserError
from ..files import read_json
from ..masks import Patch, Segmentation
from ..masks.outlines import polygons
from .checks import valid_segmentation
from .conventions import is_outline_of, outline_of
from .dataset import Category, Dataset
from .formats.labels import Labels
from .formats.names import as_parts
from .formats.yolo import YoloLabels
from .records import REPEATED, Box, Records, category_name, id_key, is_crowd
from .sources import merged

logger = logging.getLogger(__name__)

_ASK_FOR_IDS = "Give the COCO file that its ids refer to with --annotations."


class Entry(NamedTuple):
    fields: dict  # part of the file's content, to be edited in place
    box: list[float]  # x, y, width, height
    name: str  # of its class
    score: float | None
    movable: bool  # crowd regions and rotated boxes are not
    mask: Segmentation | None  # unless it has none, or one that only restates the box
    mask_form: Literal["rle", "polygons", None]  # in which its file can hold a new one

    def move_to(self, box: list[float]) -> None:
        """For an entry without a mask. Also renews the fields that only restate the box."""
        if self.fields.get("segmentation") not in (None, [], [[]]):
            self.fields["segmentation"] = [outline_of(box)]
        self._set_box(box, box[2] * box[3])

    def reshape_to(self, mask: Patch, size: tuple[int, int], box: list[float] | None) -> None:
        """With the mask's area and, unless one is given, its box."""
        lengths = mask.to_rle(size)
        self.fields["segmentation"] = lengths if self.mask_form == "rle" else polygons(mask)
        self._set_box(box or rle.toBbox(lengths).tolist(), mask.area)

    def _set_box(self, box: list[float], area: float) -> None:
        self.fields["bbox"] = box
        with suppress(KeyError, TypeError, ValueError):  # the area is optional, and may be text
            if float(self.fields["area"]):
                self.fields["area"] = round(area, 3)


class ImageBoxes(NamedTuple):
    """The boxes that one file has for an image. Those of two files are never duplicates."""

    path: Path
    size: tuple[int, int]
    entries: list[Entry]


class BoxFile:
    """Every box of `parts`, checked, by image.

    Results name neither images nor classes. Those come from `labels` or else from the results' own
    `file_name` and `category_name`, or from the run's `classes` and `known` COCO files if these
    leave no doubt.
    """

    def __init__(
        self,
        parts: list[Labels],
        labels: Sequence[Labels] = (),
        classes: Sequence[Category] | None = None,
        known: Sequence[Path] = (),
    ) -> None:
        self.parts, index = parts, next(iter(labels), None)
        self.images: list[ImageBoxes] = []
        for part in parts:
            if isinstance(part, YoloLabels) and classes is not None:
                _name_classes(part, index)
            if not isinstance(part.content, list):
                self._add(part, Records(part.content, part.source, part.locate), "annotations")
            elif len(labels) > 1:
                raise UserError(f"{part.source} can refer to only one file. {_ASK_FOR_IDS}")
            else:
                header = index.content if index else _own_header(part, classes, known)
                records = Records(header, part.source, (index or part).locate, f". {_ASK_FOR_IDS}")
                self._add(part, records, "results")

    def _add(self, part: Labels, records: Records, section: str) -> None:
        if not isinstance(rows := _rows(part), list):
            raise UserError(
                f"{part.source} is neither a list of COCO results nor has `annotations`"
            )
        by_path: dict[Path, ImageBoxes] = {}

        def add(box: Box) -> None:
            fields, image, name = box.entry, box.image, box.category["name"]
            _check_agreement(fields, image.entry["file_name"], name)
            if not fields.get(REPEATED):  # such a line follows the one that it repeats
                boxes = by_path.setdefault(image.path, ImageBoxes(image.path, image.header[:2], []))
                boxes.entries.append(_entry(box, part))

        records.walk(section, rows, add)
        records.report()
        self.images += by_path.values()

    def entries(self) -> list[Entry]:
        return [entry for image in self.images for entry in image.entries]

    def remove(self, unwanted: list[Entry]) -> None:
        gone = {id(entry.fields) for entry in unwanted}
        for rows in map(_rows, self.parts):
            rows[:] = [fields for fields in rows if id(fields) not in gone]
        for image in self.images:
            image.entries[:] = [entry for entry in image.entries if id(entry.fields) not in gone]

    def files(self) -> dict[Path, bytes]:
        return {name: content for part in self.parts for name, content in part.files().items()}


def _entry(box: Box, part: Labels) -> Entry:
    fields, given = box.entry, box.entry.get("segmentation")
    mask = valid_segmentation(given, box.image.header[:2]) or None
    is_unreadable = mask is None and given not in (None, [], [[]])
    movable = part.can_move(fields) and not (is_crowd(fields) or is_unreadable)
    form: Any = "rle" if isinstance(given, dict) or isinstance(part.content, list) else "polygons"
    if box.image.is_turned or not part.can_hold_mask(fields):
        form = None
    mask = None if is_outline_of(box.bbox, mask) else mask
    return Entry(fields, box.bbox, box.category["name"], box.score, movable, mask, form)


def _rows(part: Labels) -> Any:
    return part.content if isinstance(part.content, list) else part.content.get("annotations")


def truth_for(boxes: BoxFile, labels: Sequence[Labels]) -> Dataset | None:
    """Those splits of `labels` that have objects, and images that `boxes` are on."""
    images = {image.path.resolve() for image in boxes.images}
    checked = [part.checked() for part in labels if _rows(part)]
    shared = [
        dataset
        for dataset in checked
        if any(Path(record["file_name"]).resolve() in images for record in dataset.records)
    ]
    return merged(shared or checked) if any(dataset.objects() for dataset in checked) else None


def _check_agreement(fields: dict, file_name: str, class_name: str) -> None:
    if fields.get("file_name"):
        own, listed = as_parts(fields["file_name"]), as_parts(file_name)
        if own[-len(listed) :] != listed[-len(own) :]:
            raise UserError(
                f"it is of {fields['file_name']}, but its image_id is that of {file_name}"
            )
    if (fields.get("category_name") or class_name) != class_name:
        raise UserError(
            f"it is a {fields['category_name']}, but its category_id is that of {class_name}"
        )


def _name_classes(part: YoloLabels, index: Labels | None) -> None:
    """Class numbers alone could be any model's."""
    if any(part.names.values()):
        return
    lists = index.class_lists if isinstance(index, YoloLabels) else []
    if len(lists) != 1 or not lists[0]:
        raise UserError(
            f"{part.source} does not name its classes. Add a classes.txt, or give its data.yaml "
            "with --annotations."
        )
    part.names = dict.fromkeys(part.names, lists[0])


def _own_header(part: Labels, classes: Sequence[Category] | None, known: Sequence[Path]) -> dict:
    results = [result for result in part.content if isinstance(result, dict)]
    files = {}
    for path in known:
        with suppress(UserError):
            files[path] = read_json(path)
    return {
        "images": _images_of(results, part, files),
        "categories": _categories_of(results, part, files, classes or []),
    }


def _images_of(results: list[dict], part: Labels, files: dict[Path, dict]) -> list[dict]:
    named, unnamed = {}, set()
    for result in results:
        if name := result.get("file_name"):
            image_id = result.get("image_id", name)
            named[id_key(image_id)] = {"id": image_id, "file_name": name}
        else:
            unnamed.add(id_key(result.get("image_id", "")))
    if not unnamed:
        return list(named.values())
    fitting = {}
    for path, content in files.items():
        listed = {
            id_key(image["id"]): image
            for image in content["images"]
            if id_key(image["id"]) in unnamed
        }
        names = frozenset((key, image["file_name"]) for key, image in listed.items())
        if len(listed) == len(unnamed) and all(part.locate(name).is_file() for _, name in names):
            fitting[names] = path, listed
    if len(fitting) != 1:
        cause = "several of the run's files fit" if fitting else "none of the run's files fits"
        raise UserError(f"{part.source} has only image ids, and {cause} them. {_ASK_FOR_IDS}")
    ((path, listed),) = fitting.values()
    logger.info(f"Found the images of {part.source} in {path}")
    return list((listed | named).values())


def _categories_of(
    results: list[dict], part: Labels, files: dict[Path, dict], classes: Sequence[Category]
) -> list[Category]:
    if all(result.get("category_name") for result in results):
        by_id = {str(result.get("category_id")): result for result in results}
        return [
            {"id": row.get("category_id"), "name": row["category_name"]} for row in by_id.values()
        ]
    meanings = defaultdict(set)
    for categories in (classes, *(content["categories"] for content in files.values())):
        for category in categories:
            meanings[id_key(category["id"])].add(category_name(category))
    used = {id_key(result.get("category_id", "")) for result in results}
    if not classes or any(len(meanings[key]) > 1 for key in used):
        raise UserError(
            f"{part.source} has only category ids, and the run leaves their meaning open. "
            + _ASK_FOR_IDS
        )
    logger.info(f"Taking the category ids of {part.source} to be those of the training data")
    return list(classes)
