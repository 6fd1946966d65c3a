"""Boxes to be moved: results or labels, which are written back as they were but for the boxes."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..errors import UserError
from ..files import read_json
from .checks import Faults, category_name, check_size, id_key, is_crowd, namesakes, under
from .conventions import ConventionCheck, numbers, parse_box
from .dataset import Category, Dataset
from .formats import find_labels, yolo
from .formats.coco import CocoLabels
from .formats.labels import ImageIndex, Labels, as_parts
from .images import walk
from .sources import merged

logger = logging.getLogger(__name__)


class Entry(NamedTuple):
    fields: dict  # part of the file's content, to be edited in place
    box: list[float]  # x, y, width, height
    name: str  # of its class
    score: float | None
    movable: bool  # crowd regions, polygons and rotated boxes are not


def open_labels(path: Path, image_root: Path | None = None, form: str = "") -> list[Labels]:
    """As `data.path`, but the images may be elsewhere."""
    if image_root is None:
        return find_labels(path, form)
    if not image_root.is_dir():
        raise UserError(f"there is no folder {image_root}")
    if path.suffix.lower() == ".json":
        return [CocoLabels(path, under(image_root))]
    if not path.is_dir() or image_root.resolve().is_relative_to(path.resolve()):
        return find_labels(path, form)
    files, index = walk(path), ImageIndex.of(image_root)
    if not yolo.label_files(files, index):
        raise UserError(f"{path} has no YOLO text for the images in {image_root}")
    return yolo.find_yolo(path, files, index, next(iter(yolo.descriptions(files)), None))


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
        if len(labels) > 1 and isinstance(parts[0].content, list):
            raise UserError(
                "the ids of results can refer to only one file: give that with --annotations"
            )
        self.by_image: dict[Path, list[Entry]] = defaultdict(list)
        self.sizes: dict[Path, tuple[int, int]] = {}
        for part in parts:
            if isinstance(part, yolo.YoloLabels) and not part.names and classes is not None:
                part.names = _numbered_names(part, index)
            header, entries = part.content, part.content
            if isinstance(entries, list):
                header = index.content if index else _own_header(part, classes, known)
            elif isinstance(entries, dict):
                entries = entries.get("annotations")
            if not isinstance(entries, list):
                raise UserError(
                    f"{part.source} is neither a list of COCO results nor a COCO annotation file"
                )
            self._add(part, index if index and entries is part.content else part, header, entries)

    def _add(self, part: Labels, owner: Labels, header: dict, entries: list) -> None:
        if not (
            isinstance(header, dict)
            and all(isinstance(header.get(x), list) for x in ("images", "categories"))
        ):
            raise UserError(f"{owner.source} needs `images` and `categories`")
        faults, survey, used = Faults(part.source), ConventionCheck(), {}
        names = _by_id(faults, "categories", header["categories"])
        images = _by_id(faults, "images", header["images"])

        def add(fields: dict) -> None:
            box = parse_box(fields)
            image, category = (
                _looked_up(fields, *x) for x in (("image_id", images), ("category_id", names))
            )
            name = category_name(category)
            _check_agreement(fields, image["file_name"], name)
            used[id_key(category["id"])] = {"id": category["id"], "name": name}
            file = owner.locate(image["file_name"])
            if file not in self.sizes:
                self.sizes[file] = check_size(file, image)[:2]
            survey.add(box, fields, self.sizes[file], faults.where)
            score = None if fields.get("score") is None else numbers([fields["score"]], "score")[0]
            movable = part.can_move(fields) and not is_crowd(fields)
            self.by_image[file].append(Entry(fields, box, name, score, movable))

        list(faults.each("results" if entries is part.content else "annotations", entries, add))
        faults.found += survey.faults() + namesakes(list(used.values()))
        faults.report()

    def entries(self) -> list[Entry]:
        return [x for entries in self.by_image.values() for x in entries]

    def remove(self, unwanted: list[Entry]) -> None:
        gone = {id(x.fields) for x in unwanted}
        for part in self.parts:
            rows = part.content if isinstance(part.content, list) else part.content["annotations"]
            rows[:] = [x for x in rows if id(x) not in gone]

    def files(self) -> dict[Path, bytes]:
        return {name: content for part in self.parts for name, content in part.files().items()}


def truth_for(boxes: BoxFile, labels: Sequence[Labels]) -> Dataset | None:
    """Those splits of `labels` that have objects, and images that `boxes` are on."""
    images = {x.resolve() for x in boxes.by_image}
    checked = [x.checked() for x in labels if x.content.get("annotations")]
    shared = [
        x for x in checked if any(Path(y["file_name"]).resolve() in images for y in x.records)
    ]
    return merged(shared or checked) if any(x.objects() for x in checked) else None


def _by_id(faults: Faults, section: str, entries: list) -> dict[str, dict]:
    found: dict[str, dict] = {}

    def add(entry: dict) -> None:
        if found.setdefault(id_key(entry["id"]), entry) is not entry:
            raise UserError("the id is repeated")

    list(faults.each(section, entries, add))
    return found


def _looked_up(fields: dict, key: str, table: dict[str, dict]) -> dict:
    value = fields.get(key, fields.get("file_name")) if key == "image_id" else fields[key]
    if (found := table.get(id_key(value))) is None:
        raise UserError(
            f"{key} {value!r} is unknown: give the file that lists it with --annotations"
        )
    return found


def _check_agreement(fields: dict, file_name: str, class_name: str) -> None:
    own, listed = as_parts(fields.get("file_name") or file_name), as_parts(file_name)
    if own[-len(listed) :] != listed[-len(own) :]:
        raise UserError(f"it is of {fields['file_name']}, but its image_id is that of {file_name}")
    if (fields.get("category_name") or class_name) != class_name:
        raise UserError(
            f"it is a {fields['category_name']}, but its category_id is that of {class_name}"
        )


def _numbered_names(part: Labels, index: Labels | None) -> dict[int, str]:
    if not (isinstance(index, yolo.YoloLabels) and index.names):
        raise UserError(
            f"{part.source} does not name its classes. Add a classes.txt, or give its data.yaml "
            "with --annotations."
        )
    return index.names


def _own_header(part: Labels, classes: Sequence[Category] | None, known: Sequence[Path]) -> dict:
    results = [x for x in part.content if isinstance(x, dict)]
    sources = {}
    for file in known:
        with suppress(UserError):
            sources[file] = read_json(file)
    ask = "Give the COCO file that its ids refer to with --annotations."

    named = {str(x.get("image_id", x["file_name"])): x for x in results if x.get("file_name")}
    images = [
        {"id": x.get("image_id", x["file_name"]), "file_name": x["file_name"]}
        for x in named.values()
    ]
    if unnamed := {id_key(x.get("image_id", "")) for x in results if not x.get("file_name")}:
        fitting = {}
        for file, content in sources.items():
            listed = [x for x in content["images"] if id_key(x["id"]) in unnamed]
            if len(listed) == len(unnamed) and all(
                part.locate(x["file_name"]).is_file() for x in listed
            ):
                fitting[frozenset((id_key(x["id"]), x["file_name"]) for x in listed)] = file, listed
        if len(fitting) != 1:
            cause = (
                "several of the run's files fit them"
                if fitting
                else "none of the run's files fits them"
            )
            raise UserError(f"{part.source} has only image ids, and {cause}. {ask}")
        file, listed = fitting.popitem()[1]
        logger.info(f"Found the images of {part.source} in {file}")
        images += [x for x in listed if id_key(x["id"]) not in named]

    if all(x.get("category_name") for x in results):
        own = {str(x.get("category_id")): x for x in results}.values()
        return {
            "images": images,
            "categories": [{"id": x.get("category_id"), "name": x["category_name"]} for x in own],
        }
    meanings = defaultdict(set)
    for category in [*(classes or ()), *(x for y in sources.values() for x in y["categories"])]:
        meanings[id_key(category["id"])].add(category_name(category))
    if not classes or any(len(meanings[id_key(x.get("category_id", ""))]) > 1 for x in results):
        raise UserError(
            f"{part.source} has only category ids, and the run leaves their meaning open. {ask}"
        )
    logger.info(f"Taking the category ids of {part.source} to be those of the training data")
    return {"images": images, "categories": list(classes)}
