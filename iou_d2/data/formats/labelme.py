"""LabelMe: a JSON file of shapes for each image, which may hold the image itself."""

import base64
import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pycocotools.mask as rle

from ...errors import UserError
from ...files import read_bytes, read_json
from ..conventions import hull, numbers
from ..dataset import tidy_name
from ..images import read_image
from ..likeness import is_same_picture
from ..records import WHERE, Faults
from .folder import ExportFolder
from .given_splits import find_split_lists, samples_by_split
from .image_index import image_as_written
from .labels import FileLabels, Labels, json_like, text_has
from .names import as_parts
from .pairing import add_pair, pair_by_name, with_neighbours

_WITH_AREA = ("rectangle", "polygon", "circle", "mask", "oriented_rectangle", "rotation")
_WITHOUT_AREA = ("point", "points", "line", "linestrip")
# LabelMe's own converters give these names to what is not an object.
_NO_CLASS = ("__ignore__", "_background_")
# A multiple of four, so that the polygon touches the box. It has 99.8% of the circle's area.
_CIRCLE_CORNERS = 64


def label_files(export: ExportFolder) -> list[Path]:
    files = export.with_suffix(".json")
    return [path for path in files if text_has(path, r'"shapes"\s*:', r'"image(Path|Data)"\s*:')]


def find(export: ExportFolder, recognised: list[Path]) -> list[Labels]:
    """As in LabelMe, the image is the embedded one, or else that at `imagePath`."""
    documents = {label: _outline(label) for label in recognised}
    pairs: dict[Path, Path] = {}

    def is_its_image(label: Path, image: Path) -> bool:
        return not documents.get(label, {}).get("imageData") or _embeds(label, image)

    def stated_name(label: Path) -> str:
        return "".join(as_parts(documents.get(label, {}).get("imagePath") or "")[-1:])

    stale = []
    for label in with_neighbours(export, recognised, ".json"):
        image = image_as_written(documents.get(label, {}).get("imagePath"), label.parent)
        if not (image and is_its_image(label, image)):
            stale.append(label)
        elif not export.is_excluded(image):
            add_pair(pairs, image, label, export)
    free = [image for image in export.images if image not in pairs]
    by_name = pair_by_name(export, stale, free, stated=stated_name)
    namesakes = {label: image for image, label in by_name.items() if is_its_image(label, image)}
    for label in stale:
        if label in namesakes or documents.get(label, {}).get("imageData"):
            pairs[namesakes.get(label, label)] = label
    unused = [label for label, document in documents.items() if document.get("has_other_shapes")]
    export.note("label files have points, lines or ignored regions, which are left out", unused)
    lists = find_split_lists(export, pairs)
    samples = samples_by_split(export, pairs, recognised, lists)
    return [LabelMeLabels(export, split, part) for split, part in samples.items()]


def _outline(label: Path) -> dict[str, Any]:
    """What pairing needs to know of a file. Its faults are listed later, with those of others."""
    with suppress(UserError, AttributeError, KeyError, TypeError):
        document = read_json(label)
        return {
            "imagePath": document.get("imagePath"),
            "imageData": bool(document.get("imageData")),
            "has_other_shapes": not all(map(_is_object, document["shapes"])),
        }
    return {}


def _embeds(label: Path, image: Path) -> bool:
    """Whether the file is the embedded picture. LabelMe may have compressed that anew."""
    try:
        embedded = base64.b64decode(read_json(label)["imageData"])
        return embedded == read_bytes(image) or is_same_picture(
            read_image(label), read_image(image)
        )
    except (TypeError, ValueError):
        return True  # the embedded copy is damaged, or the file is and will be named


def _kind(shape: dict) -> str:
    return shape.get("shape_type") or "polygon"  # the only shape of early versions


def _is_object(shape: dict) -> bool:
    return _kind(shape) not in _WITHOUT_AREA and shape["label"] not in _NO_CLASS


class LabelMeLabels(FileLabels):
    def read(self, label: Path, image: dict, faults: Faults) -> list[dict]:
        document, size = read_json(label), (image["height"], image["width"])
        image.update(height=document.get("imageHeight"), width=document.get("imageWidth"))
        groups = defaultdict(list)
        for index, shape in enumerate(document["shapes"]):
            if _is_object(shape):
                group = shape.get("group_id")
                groups[index if group is None else (shape["label"], group)].append(index)

        def parse(entry: dict) -> dict:
            return entry | _object([document["shapes"][index] for index in entry["_indices"]], size)

        entries = [
            {WHERE: f"{label}, shape {indices[0] + 1}", "_indices": indices}
            for indices in groups.values()
        ]
        return list(faults.each("shapes", entries, parse))

    def can_hold_mask(self, entry: dict) -> bool:
        return True

    def rewrite(self, label: Path, image: dict, changed: list[dict], gone: list[dict]) -> bytes:
        document = read_json(label)
        shapes = document["shapes"]
        groups = [shape.get("group_id") for shape in shapes]
        free_groups = (number for number in count() if number not in groups)
        replaced: dict[int, list[dict]] = {
            index: [] for entry in changed + gone for index in entry["_indices"]
        }
        for entry in changed:
            shape = shapes[first := entry["_indices"][0]]
            if entry["score"] is not None:
                shape["score"] = entry["score"]
            if entry.get("segmentation"):
                replaced[first] = as_polygon_shapes(shape, entry["segmentation"], free_groups)
            else:
                replaced[first] = [shape | {"points": _moved_corners(shape["points"], entry)}]
        document["shapes"] = [
            new for index, shape in enumerate(shapes) for new in replaced.get(index, [shape])
        ]
        return json_like(label, document)


def as_polygon_shapes(
    shape: dict, polygons: list[list[float]], free_groups: Iterator[int]
) -> list[dict]:
    """Copies of `shape`, one for each part. A group makes them one object."""
    if len(polygons) > 1 and shape.get("group_id") is None:
        shape = shape | {"group_id": next(free_groups)}
    points = (np.reshape(polygon, (-1, 2)).tolist() for polygon in polygons)
    return [shape | {"shape_type": "polygon", "points": own} for own in points]


def _moved_corners(points: list, entry: dict) -> list[list[float]]:
    """Each point stays the corner that it was, however the rectangle was drawn."""
    left, top, old_width, old_height = entry["_given"].bbox
    x, y, width, height = entry["bbox"]
    return [
        [
            round(x + width, 3) if float(point_x) > left + old_width / 2 else x,
            round(y + height, 3) if float(point_y) > top + old_height / 2 else y,
        ]
        for point_x, point_y in points
    ]


def _object(shapes: list[dict], size: tuple[int, int]) -> dict:
    """The shapes of one label and group are one object. A rectangle gives it no mask."""
    first = shapes[0]
    if not (name := tidy_name(first["label"] or "")):
        raise UserError("the label is empty")
    outlines = [_points(shape) for shape in shapes]
    kinds = list(map(_kind, shapes))
    has_area = all(len(outline) >= 6 for outline in outlines)
    is_plain = kinds == ["rectangle"] or (set(kinds) == {"polygon"} and has_area)
    entry: dict[str, Any] = {
        "_name": name,
        "_movable": is_plain and not any(shape.get("locked") for shape in shapes),
        "score": first.get("score"),  # tools that build on LabelMe add it to predictions
    }
    polygons = [
        outline
        for outline, kind in zip(outlines, kinds, strict=True)
        if kind not in ("rectangle", "mask") and len(outline) >= 6
    ]
    masks = [_mask(shape, size) for shape in shapes if _kind(shape) == "mask"]
    points = [
        value
        for outline, kind in zip(outlines, kinds, strict=True)
        if kind != "mask"
        for value in outline
    ]
    for x, y, width, height in map(rle.toBbox, masks):
        points += [float(x), float(y), float(x + width), float(y + height)]
    if masks:
        merged = rle.merge(masks + (rle.frPyObjects(polygons, *size) if polygons else []))
        entry["segmentation"] = merged | {"counts": merged["counts"].decode()}
    elif polygons:
        entry["segmentation"] = polygons
    return entry | {"bbox": hull(points)}


def _points(shape: dict) -> list[float]:
    """[x, y, x, y, ...]. A circle is saved as its centre and a point on it."""
    points = numbers([value for x, y in shape["points"] for value in (x, y)], "points")
    if (kind := _kind(shape)) not in _WITH_AREA:
        raise UserError(f"the shape_type {kind!r} is unknown")
    if not points or (kind in ("circle", "mask") and len(points) != 4):
        raise UserError(f"a {kind} cannot have {len(points) // 2} points")
    if kind != "circle":
        return points
    angles = np.linspace(0, 2 * np.pi, _CIRCLE_CORNERS, endpoint=False)
    radius = math.dist(points[:2], points[2:])
    outline = points[:2] + radius * np.column_stack([np.cos(angles), np.sin(angles)])
    return outline.flatten().tolist()


def _mask(shape: dict, size: tuple[int, int]) -> Any:
    """RLE of the whole image. The shape holds a PNG patch, whose top left is its first point."""
    png = np.frombuffer(base64.b64decode(shape["mask"]), np.uint8)
    patch = cv2.imdecode(png, cv2.IMREAD_GRAYSCALE) if png.size else None
    if patch is None:
        raise UserError("the mask is not a PNG image")
    rows, columns = np.nonzero(patch)
    left, top = (int(float(value)) for value in shape["points"][0])
    rows, columns = rows + top, columns + left
    inside = (rows >= 0) & (rows < size[0]) & (columns >= 0) & (columns < size[1])
    whole = np.zeros(size, np.uint8, order="F")
    whole[rows[inside], columns[inside]] = 1
    return rle.encode(whole)
