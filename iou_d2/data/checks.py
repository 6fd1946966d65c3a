"""From labels in COCO's shape to a checked data set."""

import logging
import math
from collections import Counter
from pathlib import Path
from typing import Any

from detectron2.structures import BoxMode

from ..errors import UserError
from ..masks.patches import compressed
from .conventions import numbers
from .dataset import Dataset
from .records import REPEATED, Box, Locate, Records, id_key, in_id_order, is_crowd

logger = logging.getLogger(__name__)


def check_labels(
    content: Any, source: str, locate: Locate, *, repeats: bool = False, min_score: Any = None
) -> Dataset:
    """Categories are ordered by id, as in Detectron2, and images by file name.

    Args:
        repeats: whether an image file may have several records.
        min_score: from which a box that has a score is a label. None refuses scores below 1.
    """
    if min_score is not None and not (isinstance(min_score, int | float) and 0 <= min_score <= 1):
        raise UserError(f"data.min_score must be a number from 0 to 1, not {min_score!r}")
    walker = Records(content, source, locate)
    if not isinstance(content.get("annotations"), list):
        raise UserError(f"{source} is not a COCO annotation file: it has no list `annotations`")
    if not content["images"]:
        raise UserError(f"{source} lists no images")
    categories = sorted(filter(None, walker.categories.values()), key=in_id_order)
    positions = {id_key(category["id"]): index for index, category in enumerate(categories)}
    records = _image_records(walker, content["images"], repeats)
    ids: set[str] = set()
    dropped: Counter[str] = Counter()
    predictions = []

    def claim_id(entry: dict) -> None:
        if entry.get("id") is not None:
            if (key := id_key(entry["id"])) in ids:
                raise UserError("the id is repeated from an earlier annotation")
            ids.add(key)

    def add(box: Box) -> None:
        if min_score is None and box.score is not None and box.score < 1:
            predictions.append(walker.faults.where)
        elif box.score is not None and box.score < (min_score or 0):
            dropped["boxes that score below data.min_score"] += 1
        elif box.entry.get(REPEATED):
            dropped["lines that repeat another"] += 1
        elif not all(box.bbox[2:]):
            dropped["boxes of zero area"] += 1
        else:
            annotation = _annotation(box, positions[id_key(box.category["id"])])
            records[id_key(box.image.entry["id"])]["annotations"].append(annotation)

    list(walker.faults.each("annotations", content["annotations"], claim_id))
    walker.walk("annotations", content["annotations"], add)
    walker.report()
    if predictions:
        raise UserError(
            f"{source} seems to hold predictions: {len(predictions)} boxes have a score, first "
            f"{predictions[0]}. To take those from some score up as labels, set it, as with "
            "data.min_score=0.5"
        )
    for what, count in dropped.items():
        logger.warning(f"{source}: dropped {count} {what}")
    if crossing := walker.conventions.crossing:
        logger.warning(f"{source}: {crossing} boxes cross the border and are clipped")
    in_order = sorted(records.values(), key=lambda record: record["file_name"])
    dataset = Dataset(source, in_order, categories)
    owners = {categories[index]["name"]: index for index in dataset.class_counts()}
    for index, category in enumerate(categories):
        if owners.get(category["name"], index) != index:
            category["unused"] = True
    return dataset


def _image_records(walker: Records, entries: list, repeats: bool) -> dict[str, dict]:
    """By the image's id, without annotations yet."""
    records: dict[str, dict] = {}
    owners: dict[Path, str] = {}
    sound = set(map(id, walker.images.values()))

    def add(entry: dict) -> None:
        if id(entry) not in sound or not (file := walker.file_of(entry)):
            return
        key = id_key(entry["id"])
        height, width, deep = file.header
        records[key] = entry.get("_extras", {}) | {
            "file_name": str(file.path),
            "height": height,
            "width": width,
            "annotations": [],
            "image_id": entry["id"],
            "name": entry["file_name"],
            "deep": deep,
        }
        if entry.get("_labelled") is False:
            records[key]["labelled"] = False
        if owners.setdefault(file.path, key) != key and not repeats:
            raise UserError(f"{file.path} is also the file of image {owners[file.path]}")

    list(walker.faults.each("images", entries, add))
    return records


def _annotation(box: Box, position: int) -> dict:
    entry, (x, y, width, height) = box.entry, box.bbox
    size = image_height, image_width = box.image.header[:2]
    if x >= image_width or y >= image_height or x + width <= 0 or y + height <= 0:
        raise UserError(f"bbox {entry.get('bbox')} lies outside its image")
    area = float(entry.get("area") or 0)
    annotation = entry.get("_extras", {}) | {
        "bbox": box.bbox,
        "bbox_mode": BoxMode.XYWH_ABS,
        "category_id": position,
        "iscrowd": is_crowd(entry),
        "area": area if 0 < area < math.inf else width * height,
    }
    if segmentation := valid_segmentation(entry.get("segmentation"), size):
        annotation["segmentation"] = segmentation
    if keypoints := numbers(entry.get("keypoints") or [], "keypoints"):
        if len(keypoints) % 3:
            raise UserError("keypoints are not triples of x, y and visibility")
        # COCO counts pixels, and Detectron2 measures from their corners.
        annotation["keypoints"] = [
            value if index % 3 == 2 else value + 0.5 for index, value in enumerate(keypoints)
        ]
    return annotation


def valid_segmentation(value: Any, size: tuple[int, int]) -> Any:
    """Compressed RLE of the image's size, or the polygons that have an area; otherwise None.

    Box models never need it to be valid. Training and scoring masks say how many objects lack it.
    """
    try:
        if isinstance(value, dict):
            counts = value["counts"]
            if tuple(map(int, value["size"])) != size:
                return None
            if isinstance(counts, str | bytes):
                return {
                    "counts": counts if isinstance(counts, str) else counts.decode(),
                    "size": list(size),
                }
            runs = [int(count) for count in counts]
            whole = sum(runs) == size[0] * size[1] and min(runs) >= 0
            return compressed(runs, size) if whole else None
        shapes = value if isinstance(value[0], list) else [value]
        polygons = [shape for shape in shapes if len(shape) >= 6 and len(shape) % 2 == 0]
        return [numbers(polygon, "segmentation") for polygon in polygons]
    except (LookupError, TypeError, ValueError):
        return None
