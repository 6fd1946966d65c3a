"""Detections as the files that labelling tools and Ultralytics import."""

import json
from collections.abc import Callable, Sequence
from itertools import count
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import yaml

from ...data.conventions import hull, outline_of
from ...data.formats.labelme import as_polygon_shapes
from ...data.formats.yolo import yolo_numbers
from ...masks import Patch
from ...masks.outlines import polygons
from .frames import Found

_DECIMALS = 2
_LABELME_VERSION = "5.0.0"  # the first with all the keys that are written here


class Label(NamedTuple):
    number: int  # of the class
    box: list[float]  # x, y, width, height
    polygons: list[list[float]] | None
    area: float
    to_review: bool


class LabelledImage(NamedTuple):
    name: Path  # within the folder of images
    size: tuple[int, int]  # height, width
    labels: list[Label]


class LabelFile(NamedTuple):
    path: Path
    content: bytes
    images: Sequence[LabelledImage] = ()  # that it labels


class Format(NamedTuple):
    image_folder: Path
    files: Callable[[Sequence[LabelledImage], Sequence[str]], list[LabelFile]]


def as_label(result: dict, found: Found) -> Label:
    """No tool should meet an object without a polygon among those that have one."""
    box, shape = [round(value, _DECIMALS) for value in result["bbox"]], None
    area = round(box[2] * box[3], _DECIMALS)
    if "segmentation" in result:
        mask = Patch.of(result["segmentation"], (found.height, found.width))
        shape, area = polygons(mask) or [outline_of(box)], mask.area or area
    return Label(result["category_id"], box, shape, area, not result.get("accepted"))


def class_list(class_names: Sequence[str]) -> bytes:
    lines = "".join(" ".join(name.splitlines()) + "\n" for name in class_names)
    return lines.encode(errors="backslashreplace")


def _coco(images: Sequence[LabelledImage], class_names: Sequence[str]) -> list[LabelFile]:
    """In CVAT's layout. Ids count from 1, as CVAT takes 0 for no class."""
    entries, annotations = [], list[dict]()
    for image_id, (name, (height, width), labels) in enumerate(images, 1):
        entries.append(
            {"id": image_id, "file_name": name.as_posix(), "height": height, "width": width}
        )
        for label in labels:
            corners = [value for polygon in label.polygons or () for value in polygon]
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": image_id,
                    "category_id": label.number + 1,
                    "bbox": [round(value, _DECIMALS) for value in hull(corners)]
                    if corners
                    else label.box,
                    "segmentation": label.polygons or [],
                    "area": label.area,
                    "iscrowd": 0,
                    "attributes": {"review": label.to_review},
                }
            )
    categories = [
        {"id": number, "name": name, "supercategory": ""}
        for number, name in enumerate(class_names, 1)
    ]
    content = {"info": {}, "images": entries, "annotations": annotations, "categories": categories}
    return [
        LabelFile(Path("annotations/instances_default.json"), json.dumps(content).encode(), images)
    ]


def _yolo(images: Sequence[LabelledImage], class_names: Sequence[str]) -> list[LabelFile]:
    # Ultralytics needs both splits, and the images are not ours to divide.
    description = {"train": "images", "val": "images", "names": dict(enumerate(class_names))}
    files = [
        LabelFile(
            Path("data.yaml"), yaml.safe_dump(description, encoding="utf-8", allow_unicode=True)
        ),
        LabelFile(Path("classes.txt"), class_list(class_names)),  # where Label Studio looks
        LabelFile(Path("labels/classes.txt"), class_list(class_names)),  # and where LabelImg does
    ]
    for image in images:
        lines = (
            f"{label.number} {yolo_numbers(label.box, label.polygons, image.size)}\n"
            for label in image.labels
        )
        files.append(
            LabelFile("labels" / image.name.with_suffix(".txt"), "".join(lines).encode(), [image])
        )
    return files


def _voc(images: Sequence[LabelledImage], class_names: Sequence[str]) -> list[LabelFile]:
    files = []
    for image in images:
        (height, width), root = image.size, ElementTree.Element("annotation")
        _add(root, filename=image.name.name, size={"width": width, "height": height, "depth": 3})
        for label in image.labels:
            # LabelImg reads only whole numbers.
            x, y, box_width, box_height = label.box
            left, top = min(round(x), width - 1), min(round(y), height - 1)
            right, bottom = max(round(x + box_width), left + 1), max(round(y + box_height), top + 1)
            fields = {
                "name": class_names[label.number],
                "difficult": 0,
                "bndbox": {"xmin": left, "ymin": top, "xmax": right, "ymax": bottom},
                "attributes": {"attribute": {"name": "review", "value": label.to_review}},
            }
            _add(root, object=fields)
        ElementTree.indent(root)
        content = ElementTree.tostring(root, "unicode").encode(errors="replace")
        files.append(LabelFile(image.name.with_suffix(".xml"), content, [image]))
    return files


def _add(parent: ElementTree.Element, **children: object) -> None:
    for tag, value in children.items():
        child = ElementTree.SubElement(parent, tag)
        if isinstance(value, dict):
            _add(child, **value)
        else:
            child.text = str(value)


def _labelme(images: Sequence[LabelledImage], class_names: Sequence[str]) -> list[LabelFile]:
    files = []
    for image in images:
        shapes, groups = list[dict](), count()
        for label in image.labels:
            corners = outline_of(label.box)
            shape = {
                "label": class_names[label.number],
                "points": [corners[:2], corners[4:6]],
                "group_id": None,
                "shape_type": "rectangle",
                "flags": {"review": label.to_review},
            }
            shapes += (
                as_polygon_shapes(shape, label.polygons, groups) if label.polygons else [shape]
            )
        document: dict = {
            "version": _LABELME_VERSION,
            "flags": {},
            "shapes": shapes,
            "imagePath": image.name.name,
            "imageData": None,
            "imageHeight": image.size[0],
            "imageWidth": image.size[1],
        }
        files.append(
            LabelFile(image.name.with_suffix(".json"), json.dumps(document).encode(), [image])
        )
    return files


FORMATS = {
    "coco": Format(Path("images/default"), _coco),
    "yolo": Format(Path("images"), _yolo),
    "voc": Format(Path(), _voc),
    "labelme": Format(Path(), _labelme),
}
