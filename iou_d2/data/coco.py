"""Reads COCO annotation files as people export them, and lists all their faults at once."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pycocotools.mask as rle
from detectron2.structures import BoxMode
from tqdm import tqdm

from ..errors import UserError, listing
from ..files import read_json
from .dataset import Category, Dataset
from .images import image_size

logger = logging.getLogger(__name__)

_FLAGS = {"0": 0, "false": 0, "none": 0, "": 0, "1": 1, "true": 1}


def read_coco(path: Path, image_root: Path) -> Dataset:
    return check_coco(read_json(path), str(path), image_root)


def id_key(value: Any) -> str:
    """Makes 7, 7.0 and "7" one id."""
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        raise UserError(f"{value!r} is not an id")
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def image_path(image_root: Path, file_name: Any) -> Path:
    return image_root / str(file_name).replace("\\", "/")


def parse_box(value: Any) -> list[float]:
    """[x, y, width, height]. A box may start outside the image."""
    try:
        x, y, width, height = box = [float(number) for number in value]
    except (TypeError, ValueError):
        raise UserError(f"bbox {value!r} is not four numbers") from None
    if not math.isfinite(x + y + width + height):
        raise UserError(f"bbox {value} is not finite")
    if width < 0 or height < 0:
        raise UserError(f"bbox {value} has a negative size")
    return box


def category_name(category: dict) -> str:
    name = "" if category["name"] is None else str(category["name"]).strip()
    if not name:
        raise UserError("the name is empty")
    return name


def is_crowd(annotation: dict) -> int:
    flag = _FLAGS.get(str(annotation.get("iscrowd", 0)).lower().removesuffix(".0"))
    if flag is None:
        raise UserError(f"iscrowd is {annotation['iscrowd']!r}, not 0 or 1")
    return flag


def check_size(path: Path, image: dict) -> tuple[int, int]:
    """The file's (height, width), which any size that its record states must equal."""
    height, width = image_size(path)
    stated = float(image.get("width") or width), float(image.get("height") or height)
    if stated != (width, height):
        turned = " when turned upright by its EXIF tag" if stated == (height, width) else ""
        raise UserError(
            f"the size is {stated[0]:g}x{stated[1]:g}, but {path} is {width}x{height}{turned}"
        )
    return height, width


class Faults:
    """Collects what is wrong with a file's records, to be reported together."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.found: list[str] = []

    def each(self, section: str, entries: list, parse: Callable[[dict], Any]) -> Iterator[Any]:
        """`parse(entry)` for the entries that it accepts."""
        progress = tqdm(entries, f"Checking {section}", delay=2, leave=False)
        for index, entry in enumerate(progress):
            try:
                if not isinstance(entry, dict):
                    raise UserError("it is not an object")
                yield parse(entry)
            except (KeyError, TypeError, ValueError) as error:
                name = f" (id {entry['id']!r})" if isinstance(entry, dict) and "id" in entry else ""
                cause = f"{error} is missing" if isinstance(error, KeyError) else error
                self.found.append(f"{section}[{index}]{name}: {cause}")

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


def check_coco(content: Any, source: str, image_root: Path) -> Dataset:
    """Categories are ordered by id, as in Detectron2, and images by file name."""
    for section in ("images", "annotations", "categories"):
        if not isinstance(content, dict) or not isinstance(content.get(section), list):
            raise UserError(f"{source} is not a COCO annotation file: it has no list `{section}`")
    if not content["images"] or not content["categories"]:
        raise UserError(f"{source} needs at least one image and one category")
    faults, reader = Faults(source), _Reader(image_root)
    categories = list(faults.each("categories", content["categories"], reader.category))
    categories.sort(key=_by_id)
    reader.positions = {id_key(x["id"]): k for k, x in enumerate(categories)}
    records = list(faults.each("images", content["images"], reader.image))
    boxes = list(faults.each("annotations", content["annotations"], reader.annotation))
    if boxes and all(x + w <= 1.5 and y + h <= 1.5 for x, y, w, h in boxes):
        faults.found.append("annotations: every bbox is a fraction of the image, not in pixels")
    faults.report()
    if empty := sum(not (width and height) for _, _, width, height in boxes):
        logger.warning(f"{source}: dropped {empty} boxes of zero area")
    return Dataset(source, sorted(records, key=lambda x: x["file_name"]), categories)


def _by_id(category: Category) -> tuple[float, str]:
    key = id_key(category["id"])
    return int(key) if key.removeprefix("-").isdecimal() else math.inf, key


class _Reader:
    """Parses one entry at a time: categories first, then images, then annotations."""

    def __init__(self, image_root: Path) -> None:
        self.image_root = image_root
        self.seen: dict[str, set[str]] = {"category": set(), "image": set(), "annotation": set()}
        self.positions: dict[str, int] = {}
        self.records: dict[str, dict] = {}

    def _claim(self, kind: str, entry: dict) -> str:
        key = id_key(entry["id"])
        if key in self.seen[kind]:
            raise UserError(f"the id is repeated from an earlier {kind}")
        self.seen[kind].add(key)
        return key

    def category(self, entry: dict) -> Category:
        self._claim("category", entry)
        keypoints = (
            {"keypoints": list(map(str, entry["keypoints"]))} if entry.get("keypoints") else {}
        )
        return {"id": entry["id"], "name": category_name(entry), **keypoints}

    def image(self, entry: dict) -> dict:
        key, path = self._claim("image", entry), image_path(self.image_root, entry["file_name"])
        height, width = check_size(path, entry)
        record = {"file_name": str(path), "height": height, "width": width, "annotations": []}
        self.records[key] = record | {"image_id": entry["id"], "name": entry["file_name"]}
        return self.records[key]

    def annotation(self, entry: dict) -> list[float]:
        if entry.get("id") is not None:
            self._claim("annotation", entry)
        x, y, width, height = box = parse_box(entry["bbox"])
        image, category = id_key(entry["image_id"]), id_key(entry["category_id"])
        if image not in self.seen["image"]:
            raise UserError(f"image_id {entry['image_id']!r} is not among the images")
        if category not in self.seen["category"]:
            raise UserError(f"category_id {entry['category_id']!r} is not among the categories")
        record = self.records.get(image)
        if record is None or category not in self.positions or not (width and height):
            return box  # reported already, or to be counted
        if x >= record["width"] or y >= record["height"] or x + width <= 0 or y + height <= 0:
            raise UserError(f"bbox {entry['bbox']} lies outside its image")
        area = float(entry.get("area") or 0)
        annotation = {
            "bbox": box,
            "bbox_mode": BoxMode.XYWH_ABS,
            "category_id": self.positions[category],
            "iscrowd": is_crowd(entry),
            "area": area if 0 < area < math.inf else width * height,
        }
        if segmentation := _segmentation(entry.get("segmentation")):
            annotation["segmentation"] = segmentation
        if keypoints := entry.get("keypoints"):
            if len(keypoints) % 3:
                raise UserError("keypoints are not triples of x, y and visibility")
            # COCO counts pixels, and Detectron2 measures from their corners.
            annotation["keypoints"] = [v + 0.5 * (k % 3 < 2) for k, v in enumerate(keypoints)]
        record["annotations"].append(annotation)
        return box


def _segmentation(value: Any) -> Any:
    """Compressed RLE, or the polygons that have an area. Box models never need it to be valid."""
    if isinstance(value, dict) and {"counts", "size"} <= value.keys():
        return (
            rle.frPyObjects(value, *value["size"]) if isinstance(value["counts"], list) else value
        )
    if isinstance(value, list):
        return [x for x in value if isinstance(x, list) and len(x) >= 6 and len(x) % 2 == 0]
    return None
