"""Checks labels in COCO's shape, whatever format they came in, and lists all faults at once."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unicodedata import normalize

import pycocotools.mask as rle
from detectron2.structures import BoxMode
from tqdm import tqdm

from ..errors import UserError, listing
from .conventions import ConventionCheck, numbers, parse_box
from .dataset import Category, Dataset, tidy_name
from .images import Header, read_header

logger = logging.getLogger(__name__)

# A stated file name -> the file.
Locate = Callable[[str], Path]
# Readers of other formats say under this key where an entry stands, such as "a.txt:3".
WHERE = "_where"

_FLAGS = {"0": 0, "false": 0, "none": 0, "": 0, "1": 1, "true": 1}


def id_key(value: Any) -> str:
    """Makes 7, 7.0 and "7" one id."""
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        raise UserError(f"{value!r} is not an id")
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def under(image_root: Path) -> Locate:
    def locate(name: object) -> Path:
        path = image_root / (text := str(name).replace("\\", "/"))
        if text.isascii() or path.exists():
            return path
        # macOS writes an accent as a character of its own, and other systems do not.
        spellings = [image_root / normalize("NFC", text), image_root / normalize("NFD", text)]
        return next(filter(Path.exists, spellings), path)

    return locate


def category_name(category: dict) -> str:
    name = "" if category["name"] is None else tidy_name(category["name"])
    if not name:
        raise UserError("the name is empty")
    return name


def is_crowd(annotation: dict) -> int:
    flag = _FLAGS.get(str(annotation.get("iscrowd", 0)).lower().removesuffix(".0"))
    if flag is None:
        raise UserError(f"iscrowd is {annotation['iscrowd']!r}, not 0 or 1")
    return flag


def check_size(path: Path, image: dict) -> Header:
    """The file's header, whose size any that its record states must equal."""
    height, width, _ = header = read_header(path)
    stated = float(image.get("width") or width), float(image.get("height") or height)
    if stated != (width, height):
        turned = " when turned upright by its EXIF tag" if stated == (height, width) else ""
        raise UserError(
            f"the size is {stated[0]:g}x{stated[1]:g}, but {path} is {width}x{height}{turned}"
        )
    return header


class Faults:
    """Collects what is wrong with a file's records, to be reported together."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.found: list[str] = []
        self.where = ""  # the entry that is being parsed

    def each(self, section: str, entries: list, parse: Callable[[dict], Any]) -> Iterator[Any]:
        """`parse(entry)` for the entries that it accepts."""
        progress = tqdm(entries, f"Checking {section}", delay=2, leave=False)
        for index, entry in enumerate(progress):
            self.where = f"{section}[{index}]"
            try:
                if not isinstance(entry, dict):
                    raise UserError("it is not an object")
                name = f" (id {entry['id']!r})" if "id" in entry else ""
                self.where = entry.get(WHERE) or self.where + name
                yield parse(entry)
            except (KeyError, TypeError, ValueError, OverflowError) as error:
                cause = f"{error} is missing" if isinstance(error, KeyError) else error
                self.found.append(f"{self.where}: {cause}")

    def report(self) -> None:
        """Raises if there are any. Each kind is shown, however many there are of another."""
        shown: Counter[str] = Counter()
        lines = []
        for fault in self.found:
            kind = " ".join(filter(str.isalpha, fault.partition(": ")[2].split()))
            shown[kind] += 1
            if shown[kind] <= 10:
                lines.append(fault)
        if lines:
            more = len(self.found) - len(lines)
            tail = f"\n  ... and {more} more like these" if more else ""
            raise UserError(
                f"{self.source} has {len(self.found)} faults:{listing(lines, 100)}{tail}"
            )


def check_labels(content: Any, source: str, locate: Locate, repeats: bool = False) -> Dataset:
    """Categories are ordered by id, as in Detectron2, and images by file name.

    With `repeats`, an image file may have several records.
    """
    for section in ("images", "annotations", "categories"):
        if not isinstance(content, dict) or not isinstance(content.get(section), list):
            raise UserError(f"{source} is not a COCO annotation file: it has no list `{section}`")
    if not content["images"] or not content["categories"]:
        raise UserError(f"{source} needs at least one image and one category")
    faults = Faults(source)
    reader = _Reader(locate, faults, repeats)
    categories = list(faults.each("categories", content["categories"], reader.category))
    categories.sort(key=_by_id)
    reader.positions = {id_key(x["id"]): k for k, x in enumerate(categories)}
    records = list(faults.each("images", content["images"], reader.image))
    boxes = list(faults.each("annotations", content["annotations"], reader.annotation))
    dataset = Dataset(source, sorted(records, key=lambda x: x["file_name"]), categories)
    used = sorted(dataset.class_counts())
    faults.found += reader.survey.faults() + namesakes([categories[k] for k in used])
    faults.report()
    owners = {categories[k]["name"]: k for k in used}
    for k, category in enumerate(categories):
        if owners.get(category["name"], k) != k:
            category["unused"] = True
    if empty := sum(not (width and height) for _, _, width, height in boxes):
        logger.warning(f"{source}: dropped {empty} boxes of zero area")
    if reader.survey.crossing:
        logger.warning(f"{source}: {reader.survey.crossing} boxes cross the border and are clipped")
    return dataset


def namesakes(used: list[Category]) -> list[str]:
    """Classes are matched by name, so two that have objects cannot share one."""
    first: dict[str, Category] = {}
    return [
        f"categories: ids {first[x['name']]['id']!r} and {x['id']!r} are both named {x['name']!r}"
        for x in used
        if first.setdefault(x["name"], x) is not x
    ]


def _by_id(category: Category) -> tuple[float, str]:
    key = id_key(category["id"])
    return int(key) if key.removeprefix("-").isdecimal() else math.inf, key


class _Reader:
    """Parses one entry at a time: categories first, then images, then annotations."""

    def __init__(self, locate: Locate, faults: Faults, repeats: bool) -> None:
        self.locate, self.faults, self.repeats, self.survey = (
            locate,
            faults,
            repeats,
            ConventionCheck(),
        )
        self.seen: dict[str, set[str]] = {"category": set(), "image": set(), "annotation": set()}
        self.positions: dict[str, int] = {}
        self.records: dict[str, dict] = {}
        self.owners: dict[Path, str] = {}

    def _claim(self, kind: str, entry: dict) -> str:
        key = id_key(entry["id"])
        if key in self.seen[kind]:
            raise UserError(f"the id is repeated from an earlier {kind}")
        self.seen[kind].add(key)
        return key

    def category(self, entry: dict) -> Category:
        self._claim("category", entry)
        keypoints: dict[str, list] = (
            {"keypoints": list(map(str, entry["keypoints"]))} if entry.get("keypoints") else {}
        )
        if pairs := entry.get("keypoint_flip_map"):
            keypoints["keypoint_flip_map"] = [list(map(str, pair)) for pair in pairs]
        return {"id": entry["id"], "name": category_name(entry), **keypoints}

    def image(self, entry: dict) -> dict:
        key, path = self._claim("image", entry), self.locate(entry["file_name"])
        if self.owners.setdefault(path, key) != key and not self.repeats:
            raise UserError(f"{path} is also the file of image {self.owners[path]}")
        height, width, deep = check_size(path, entry)
        record = {"file_name": str(path), "height": height, "width": width, "annotations": []}
        record |= {"image_id": entry["id"], "name": entry["file_name"], "deep": deep}
        self.records[key] = entry.get("_extras", {}) | record
        return self.records[key]

    def annotation(self, entry: dict) -> list[float]:
        if entry.get("id") is not None:
            self._claim("annotation", entry)
        x, y, width, height = box = parse_box(entry)
        image, category = id_key(entry["image_id"]), id_key(entry["category_id"])
        if image not in self.seen["image"]:
            raise UserError(f"image_id {entry['image_id']!r} is not among the images")
        if category not in self.seen["category"]:
            raise UserError(f"category_id {entry['category_id']!r} is not among the categories")
        record = self.records.get(image)
        if record is None or category not in self.positions or not (width and height):
            return box  # reported already, or to be counted
        size = record["height"], record["width"]
        self.survey.add(box, entry, size, self.faults.where)
        if x >= record["width"] or y >= record["height"] or x + width <= 0 or y + height <= 0:
            raise UserError(f"bbox {entry.get('bbox')} lies outside its image")
        area = float(entry.get("area") or 0)
        annotation = entry.get("_extras", {}) | {
            "bbox": box,
            "bbox_mode": BoxMode.XYWH_ABS,
            "category_id": self.positions[category],
            "iscrowd": is_crowd(entry),
            "area": area if 0 < area < math.inf else width * height,
        }
        if segmentation := _segmentation(entry.get("segmentation"), size):
            annotation["segmentation"] = segmentation
        if keypoints := numbers(entry.get("keypoints") or [], "keypoints"):
            if len(keypoints) % 3:
                raise UserError("keypoints are not triples of x, y and visibility")
            # COCO counts pixels, and Detectron2 measures from their corners.
            annotation["keypoints"] = [v + 0.5 * (k % 3 < 2) for k, v in enumerate(keypoints)]
        record["annotations"].append(annotation)
        return box


def _segmentation(value: Any, size: tuple[int, int]) -> Any:
    """Compressed RLE of the image's size, or the polygons that have an area; otherwise None.

    Box models never need it to be valid. Training or scoring masks lists the images that lack it.
    """
    try:
        if isinstance(value, dict):
            counts = value["counts"]
            if tuple(map(int, value["size"])) != size:
                return None
            if isinstance(counts, str | bytes):
                return {"counts": counts, "size": list(size)}
            runs = [int(x) for x in counts]
            whole = sum(runs) == size[0] * size[1] and min(runs) >= 0
            return rle.frPyObjects({"counts": runs, "size": list(size)}, *size) if whole else None
        shapes = value if isinstance(value[0], list) else [value]
        return [numbers(x, "segmentation") for x in shapes if len(x) >= 6 and len(x) % 2 == 0]
    except (LookupError, TypeError, ValueError):
        return None
