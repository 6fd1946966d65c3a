"""Boxes from elsewhere: a COCO results list or annotation file, kept as it is but for its boxes."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import UserError
from ..files import read_json
from .coco import Faults, category_name, check_size, id_key, image_path, is_crowd, parse_box
from .dataset import Category
from .images import find_images

logger = logging.getLogger(__name__)


class Entry(NamedTuple):
    fields: dict  # part of the file's content, to be edited in place
    box: list[float]  # x, y, width, height
    label: int | None  # None for a crowd region, or a class that the model lacks


@dataclass
class BoxFile:
    content: Any
    by_image: dict[Path, list[Entry]]


def read_boxes(
    path: Path,
    image_root: Path,
    classes: Sequence[Category],
    index: Path | None,
    known: Sequence[Path] = (),
) -> BoxFile:
    """Results name neither images nor classes, so those come from `index`, a COCO file.

    Without one, category ids are those of `classes`. Images are found by each result's
    `file_name`, or else by the `known` COCO files and by numbered file names, if these agree.
    """
    content = read_json(path)
    is_results = isinstance(content, list)
    entries = content if is_results or not isinstance(content, dict) else content.get("annotations")
    if not isinstance(entries, list):
        raise UserError(f"{path} is neither a list of COCO results nor a COCO annotation file")
    faults = Faults(str(path))
    header = content if not is_results else read_json(index) if index else None
    labels: dict[str, int | None]
    if header is None:
        labels = {id_key(x["id"]): k for k, x in enumerate(classes)}
        unnamed = [x for x in entries if isinstance(x, dict) and "file_name" not in x]
        images = _infer_images(path, {str(x.get("image_id")) for x in unnamed}, image_root, known)
    else:
        if not (isinstance(header, dict) and {"images", "categories"} <= header.keys()):
            raise UserError(f"{index if is_results else path} needs `images` and `categories`")
        labels, images = _listed_in(header, classes, faults)
    found: dict[Path, list[Entry]] = defaultdict(list)

    def add(fields: dict) -> None:
        box, category = parse_box(fields["bbox"]), id_key(fields["category_id"])
        image = (
            fields
            if header is None and "file_name" in fields
            else images.get(id_key(fields["image_id"]))
        )
        if image is None:
            raise UserError(f"image_id {fields['image_id']!r} is not among the images")
        if category not in labels:
            whose = (
                "the model's: name its classes with --annotations" if header is None else "known"
            )
            raise UserError(f"category_id {fields['category_id']!r} is not {whose}")
        file = image_path(image_root, image["file_name"])
        if file not in found:
            check_size(file, {} if image is fields else image)
        found[file].append(Entry(fields, box, None if is_crowd(fields) else labels[category]))

    list(faults.each("results" if is_results else "annotations", entries, add))
    faults.report()
    return BoxFile(content, found)


def _listed_in(
    header: dict, classes: Sequence[Category], faults: Faults
) -> tuple[dict[str, int | None], dict[str, dict]]:
    """By id: the model's class for each category, if it has one, and each image's record."""
    by_name = {x["name"]: k for k, x in enumerate(classes)}
    names = faults.each(
        "categories", header["categories"], lambda x: (id_key(x["id"]), category_name(x))
    )
    labels = {key: by_name.get(name) for key, name in names}
    return labels, dict(faults.each("images", header["images"], lambda x: (id_key(x["id"]), x)))


def _infer_images(
    path: Path, ids: set[str], image_root: Path, known: Sequence[Path]
) -> dict[str, dict]:
    if not ids:
        return {}
    numbered = [x.relative_to(image_root) for x in find_images([image_root]) if x.stem.isdecimal()]
    sources = {
        "their numbered names": [{"id": int(x.stem), "file_name": x.as_posix()} for x in numbered]
    }
    sources |= {str(file): read_json(file)["images"] for file in known if file.is_file()}
    fitting = {}
    for source, listed in sources.items():
        images = {key: x for x in listed if (key := id_key(x["id"])) in ids}
        if images.keys() == ids and all(
            image_path(image_root, x["file_name"]).is_file() for x in images.values()
        ):
            fitting[source] = images
    readings = {
        frozenset((key, x["file_name"]) for key, x in images.items()) for images in fitting.values()
    }
    if len(readings) != 1:
        cause = "several sources fit them" if readings else "no source fits them"
        raise UserError(
            f"{path} has only image ids, and {cause}. "
            "Give the COCO file that lists its images with --annotations."
        )
    source, images = fitting.popitem()
    logger.info(f"Found the images of {path} by {source}")
    return images
