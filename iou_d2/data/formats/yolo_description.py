"""What describes a YOLO export: Ultralytics' data.yaml, Darknet's obj.data, and class lists."""

from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from ...errors import UserError, listing
from ...files import absolute, read_json
from ..dataset import tidy_name
from ..images import is_image
from .folder import ExportFolder
from .given_splits import SplitList, listed_images
from .image_index import index_of
from .labels import decoded, read_lines, text_has
from .names import as_parts, split_called, subject_of

Names = dict[int, str]

_NULLS = ("", "~", "null", "Null", "NULL", "None")


def is_class_list(path: Path) -> bool:
    name = path.name.lower()
    return name in ("classes.txt", "labels.txt") or name.endswith((".names", ".labels"))


def find_description(export: ExportFolder) -> Path | None:
    """The topmost one, as in Ultralytics, under any name."""
    keys = r"^(names|kpt_shape)\s*:|^nc\s*:[\s\S]*^train\s*:|^train\s*:[\s\S]*^nc\s*:"
    found = [
        path
        for path in export.with_suffix(".yaml", ".yml")
        if (path.stem == "data" or text_has(path, keys)) and not _is_of_a_batch(path, export)
    ]
    found = found or [
        path for path in export.with_suffix(".data") if text_has(path, r"^classes\s*=")
    ]
    if not found:
        return None
    depth = min(len(path.parts) for path in found)
    first, *rivals = [path for path in found if len(path.parts) == depth]
    if rivals:
        raise UserError(
            f"{export.root} has several descriptions. Give one in place of the folder:"
            + listing([first, *rivals])
        )
    export.note(f"descriptions are left out, as {first.name} applies", sorted(set(found) - {first}))
    return first


def _is_of_a_batch(path: Path, export: ExportFolder) -> bool:
    """Labels that were added to a folder, as `predict` writes them: they have no split of their
    own, and a list of their classes."""
    has_classes = path.parent != export.root and path.with_name("classes.txt").is_file()
    return has_classes and text_has(path, r"^train: images$", r"^val: images$")


class Description:
    """A data.yaml or obj.data, or the lack of one.

    Attributes:
        names: of the classes, if it gives them.
        count: of the classes, or 0.
        keypoints: the fields of a COCO category that name them, if the lines have any.
        keypoint_shape: how many points follow a box, and the numbers of each. None is unknown.
    """

    def __init__(self, export: ExportFolder, path: Path | None) -> None:
        self.export, self.path = export, path
        self.settings = _settings(path) if path else {}
        try:
            self.names, self.count = self._names(), int(self.settings.get("nc", 0))
            self.keypoint_shape, self.keypoints = self._keypoints()
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            if isinstance(error, UserError):
                raise
            raise UserError(
                f"{path}: `names` must be a list or a map from class numbers, `nc` a number, "
                "`kpt_shape` two numbers, and `flip_idx` a number for each keypoint"
            ) from error

    def _names(self) -> Names | None:
        given = self.settings.get("names")
        if self.path and isinstance(given, str):  # Darknet names a file
            if (file := _by_its_ending(as_parts(given), self.path.parent)) is None:
                raise UserError(f"{self.path}: there is no file of class names {given}")
            self.export.companions.append(file)
            return _class_list(file)
        if not given:
            return None
        items = enumerate(given) if isinstance(given, list) else given.items()
        return {int(number): tidy_name(name) for number, name in items}

    def _keypoints(self) -> tuple[tuple[int, int] | None, dict[str, list]]:
        shape = self.settings.get("kpt_shape")
        if shape is None:
            # Label Studio writes no description, but lists the keypoints in its notes.
            with suppress(UserError, LookupError, TypeError):
                notes = read_json(self.export.root / "notes.json")
                shape = [len(notes["categories"][0]["keypoints"]), 3]
        if shape is None:
            return None, {}
        count, width = map(int, shape or (0, 2))
        names = next(iter(self.settings.get("kpt_names", {}).values()), range(count))
        names = list(map(str, names))
        mirrored = [int(index) for index in self.settings.get("flip_idx", ())]
        pairs = [[names[one], names[other]] for one, other in enumerate(mirrored) if one < other]
        return (count, width), {"keypoints": names, "keypoint_flip_map": pairs}

    def split_lists(self) -> list[SplitList]:
        """The images of the folders, lists and files that it gives for each split."""
        entries = [
            (key, split, as_parts(entry))
            for key, value in self.settings.items()
            if (split := "train" if key == "default" else split_called(key))
            for entry in (value if isinstance(value, list) else [value])
        ]
        if self.path is None:
            return []
        base, lists, is_portable = self._base([parts for *_, parts in entries]), [], True
        for key, split, parts in entries:
            path = _resolved(parts, base, self.path.parent, self.export)
            images = self._images_at(path) if path else []
            if not images:
                missing = path or (base or self.path.parent).joinpath(*parts)
                self.export.note(
                    f"paths under `{key}` in {self.path.name} have no images", [missing]
                )
            # A copy of a description that leads back to these labels would hide any corrections.
            is_portable &= base in (None, self.path.parent) and path != Path(*parts)
            lists.append(SplitList(split, images, Path(self.export.root.anchor)))
        for_training = [entry for entry in lists if entry.split == "train"]
        if for_training and not any(entry.images for entry in for_training):
            self.export.refuse_unreviewed()
            stated = next("/".join(parts) for _, split, parts in entries if split == "train")
            start = f"`path`, {self.settings['path']}" if "path" in self.settings else "its folder"
            raise UserError(f"{self.path}: there are no images at {stated}, starting from {start}")
        if is_portable:
            self.export.companions.append(self.path)
        return lists

    def _base(self, entries: list[tuple[str, ...]]) -> Path | None:
        """The folder that `path` means, or None if that is stale."""
        assert self.path is not None
        folder, given = self.path.parent, Path(*as_parts(self.settings.get("path", ".")))
        if given.is_absolute():
            return absolute(given) if given.is_dir() else None
        # Ultralytics starts from the working directory and then from its datasets/ folder.
        # CVAT writes "." and means the description's own folder.
        starts = [Path.cwd(), Path.cwd() / "datasets", folder]
        starts += [start for parent in folder.parents for start in (parent, parent / "datasets")]
        if given == Path():
            starts = [folder]
        for base in (absolute(start / given) for start in starts):
            if any(base.joinpath(*parts).exists() for parts in entries if parts[:1] != ("/",)):
                return base
        return None

    def _images_at(self, path: Path) -> list[Path]:
        if path.is_dir():
            return list(filter(is_image, self.export.walk(path)))
        return [path] if is_image(path) else listed_images(index_of(self.export), path, path.parent)


def _settings(path: Path) -> dict[str, Any]:
    if path.suffix.lower() == ".data":
        lines = (line.partition("=") for line in read_lines(path) if not line.startswith("#"))
        settings = {key.strip(): value.strip() for key, _, value in lines}
    else:
        try:
            # Every value stays text, so that a class named "no" or "01" keeps its name.
            settings = yaml.load(decoded(path)[0], yaml.BaseLoader)
        except yaml.YAMLError as error:
            raise UserError(f"cannot read {path}: {error}") from error
    if not isinstance(settings, dict):
        raise UserError(f"{path} does not describe a data set: it has no `names` or `train`")
    return {key: value for key, value in settings.items() if value not in _NULLS}


def _resolved(
    parts: tuple[str, ...], base: Path | None, folder: Path, export: ExportFolder
) -> Path | None:
    """As in Ultralytics. Only a path that leads nowhere is looked for beside the description."""
    written = [(base or folder).joinpath(*parts)]
    if parts[:1] == ("..",):  # Roboflow writes one too many
        written.append((base or folder).joinpath(*parts[1:]))
    if path := next(filter(Path.exists, written), None):
        return absolute(path)
    if base not in (None, folder):
        return None
    return _by_its_ending(parts, folder) or _by_its_ending(parts, export.image_root)


def _by_its_ending(parts: tuple[str, ...], folder: Path) -> Path | None:
    """The longest ending of a stale path that exists in `folder`."""
    endings = [Path(*parts[start:]) for start in range(len(parts))]
    # Without its val/, the images/ of val/images/ could be those of another split.
    if len(parts) > 1 and split_called(parts[-2]) and not subject_of(endings[-1]):
        endings.pop()
    return next((absolute(folder / end) for end in endings if (folder / end).exists()), None)


def _class_list(path: Path) -> Names:
    lines = enumerate(map(tidy_name, read_lines(path)))
    if not (names := {number: name for number, name in lines if name}):
        raise UserError(f"{path} should name the classes, one a line, but is empty")
    return names


def names_by_folder(description: Description, pairs: dict[Path, Path]) -> dict[Path, Names]:
    """For each folder of labels: the description's classes, or else the nearest list's."""
    export, folders = description.export, {x.parent: image.parent for image, x in pairs.items()}
    lists = {path: _class_list(path) for path in export.files if is_class_list(path)}
    export.companions += lists
    if description.names:
        differing = [path for path, names in lists.items() if names != description.names]
        export.note("class lists are left out, as the description has other names", differing)
        return dict.fromkeys(folders, description.names)
    if not lists:
        numbered = {number: f"class_{number}" for number in range(description.count)}
        return dict.fromkeys(folders, numbered)
    by_folder = defaultdict(list)
    for path in lists:
        by_folder[path.parent].append(path)
    chosen, agreed = {}, {}
    for folder, image_folder in folders.items():
        places = [folder, image_folder, *folder.parents]
        place = next((place for place in places if place in by_folder), None)
        if place not in agreed:
            first, *others = by_folder[place] if place else lists
            if rival := next((path for path in others if lists[path] != lists[first]), None):
                raise UserError(
                    f"{first} and {rival} could both name the classes of {folder}. Put the right "
                    "one there as its only list, or leave one out, as with "
                    + export.exclusion_hint(rival)
                )
            agreed[place] = lists[first]
        chosen[folder] = agreed[place]
    return chosen
