"""Finds the labels in what a labelling tool exported: COCO, YOLO or Pascal VOC."""

import os
from pathlib import Path

from ...errors import UserError, listing
from ..images import walk
from . import coco, voc, yolo
from .labels import ImageIndex, Labels

FORMATS = ("coco", "yolo", "voc")


def find_labels(path: Path, form: str = "") -> list[Labels]:
    """One entry a split. `path` is a folder, a COCO file or a YOLO data.yaml."""
    if form not in ("", *FORMATS):
        raise UserError(f"the format must be one of {', '.join(FORMATS)}, not {form!r}")
    if not path.exists():
        raise UserError(f"there is no file or folder {path}")
    path = Path(os.path.normpath(path.absolute()))
    root = path if path.is_dir() else path.parent
    if path.is_file() and root.name.lower() == "annotations":
        root = root.parent
    files = walk(root)
    index = ImageIndex(root, files)
    if path.is_file():
        if path.suffix.lower() == ".json":
            return coco.find_coco([path], index)
        if path.suffix.lower() in (".yaml", ".yml"):
            return yolo.find_yolo(root, files, index, path)
        raise UserError(f"{path} is no folder, COCO file or data.yaml. Unpack an archive first.")

    signs = {
        "coco": coco.annotation_files(files),
        "yolo": yolo.label_files(files, index),
        "voc": voc.label_files(files),
    }
    present = [name for name in FORMATS if signs[name] and form in ("", name)]
    if len(present) > 1:
        raise UserError(
            f"{path} has labels in several formats. Choose one with data.format:"
            + listing(f"{name}, such as {signs[name][0]}" for name in present)
        )
    if not present:
        raise UserError(
            f"{path} has {len(index.images)} images, and no {form or 'COCO, YOLO or VOC'} labels "
            "for them"
        )
    if present == ["coco"]:
        return coco.find_coco(signs["coco"], index)
    if present == ["voc"]:
        return voc.find_voc(files, index)
    if len(described := yolo.descriptions(files)) > 1:
        raise UserError(f"{path} has several descriptions. Name one:{listing(described)}")
    return yolo.find_yolo(root, files, index, next(iter(described), None))
