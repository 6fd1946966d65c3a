"""Finds the labels in what a labelling tool exported."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...errors import UserError, listing
from ...files import absolute
from . import coco, labelme, voc, yolo
from .folder import ExportFolder
from .labels import Labels
from .yolo_description import find_description

# Each module has `label_files(export)`, which tells its files by their content, and
# `find(export, files)`, which gives their `Labels`.
FORMATS = {"coco": coco, "yolo": yolo, "voc": voc, "labelme": labelme}


def find_labels(path: Path, data: Mapping[str, Any] | None = None) -> list[Labels]:
    """The labels in a folder, a COCO file or a YOLO description. A split may have several.

    `data` is that section of a config, for its `format`, `image_root`, `exclude` and `min_score`.
    """
    form, image_root, exclude, min_score = _settings(data or {})
    if not path.exists():
        raise UserError(f"there is no file or folder {path}")
    path, parts = absolute(path), list[Labels]()
    if path.is_dir():
        export = ExportFolder(path, image_root, exclude)
        parts = _find_in_folder(export, form)
    elif path.suffix.lower() in (".yaml", ".yml", ".data"):
        export = ExportFolder(path.parent, image_root, exclude)
        parts = yolo.find(export, yolo.label_files(export), path)
    elif path.suffix.lower() == ".json":
        export = coco.export_around(path, image_root, exclude)
        parts = [coco.CocoLabels(path, export, split=coco.split_of_file(export, path))]
    else:
        raise UserError(
            f"{path} is no folder, COCO file or data.yaml. Give the folder that holds the labels, "
            "and unpack an archive first."
        )
    for part in parts:
        part.min_score = min_score
    export.log_summary()
    if not (parts := [part for part in parts if part.has_labels()]):
        export.refuse_unreviewed()
        raise UserError(
            f"none of the label files in {export.root} belongs to one of the {len(export.images)} "
            f"images in {export.image_root}. Set data.image_root to the folder of their images."
        )
    return parts


def _settings(data: Mapping[str, Any]) -> tuple[str, Path | None, list[str], float | None]:
    form, image_root, min_score = (
        data.get("format") or "",
        data.get("image_root"),
        data.get("min_score"),
    )
    if form not in ("", *FORMATS):
        raise UserError(f"data.format must be one of {', '.join(FORMATS)}, not {form!r}")
    if image_root and not Path(image_root).is_dir():
        raise UserError(f"there is no folder {image_root} for the images")
    return form, Path(image_root) if image_root else None, excluded_names(data), min_score


def excluded_names(data: Mapping[str, Any]) -> list[str]:
    exclude = data.get("exclude") or []
    return list(map(str, [exclude] if isinstance(exclude, str | int) else exclude))


def _find_in_folder(export: ExportFolder, form: str) -> list[Labels]:
    found = {
        name: files for name, module in FORMATS.items() if (files := module.label_files(export))
    }
    # A table of numbers, such as a camera's calibration, looks like YOLO text but has no image.
    stems = {image.stem for image in export.images}
    if len(found) > 1 and not any(path.stem in stems for path in found.get("yolo", ())):
        found.pop("yolo", None)
    if len(found) > 1 and not form:
        choices = (
            f"data.format={name}, for files such as {files[0]}" for name, files in found.items()
        )
        raise UserError(
            f"{export.root} has labels in several formats. Choose one:{listing(choices)}"
        )
    form = form or next(iter(found), "")
    if form == "yolo" or (not form and find_description(export)):
        form, found["yolo"] = "yolo", found.get("yolo", [])
    if form not in found:
        export.refuse_unreviewed()
        export.log_summary()
        raise UserError(
            f"{export.root} has {len(export.images)} images, and no labels for them in the format "
            f"{form or ', '.join(FORMATS)}. From CVAT or Label Studio, export as COCO."
        )
    for name in found.keys() - {form}:
        export.note(f"label files are left out, as they are {name} and not {form}", found[name])
    return FORMATS[form].find(export, found[form])
