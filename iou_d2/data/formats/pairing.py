"""For formats with a label file for each image: which image that is."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from ...errors import UserError
from ...files import read_bytes
from .folder import ExportFolder
from .names import UPLOAD_PREFIX, folded, subject_of

# From a folder's path within the export, to what it has in common with those that it pairs with.
FolderKeys = Callable[[Path], Iterable[object]]


def swapped(folder: Path, old: str, new: str) -> Path:
    """With the last part that is named `old` replaced, as images/train gives labels/train."""
    return Path(re.sub(rf"(?i)^(.*/|){old}(?=/|$)", rf"\1{new}", folder.as_posix()))


def pair_by_name(
    export: ExportFolder,
    labels: Sequence[Path],
    images: Sequence[Path],
    layout: tuple[str, str] | None = None,
    stated: Callable[[Path], str] = lambda label: "",
) -> dict[Path, Path]:
    """Each image's label file: by the tool's layout, or beside it, or else in a related folder.

    Folders that one rule has paired are closed to the later ones, so that stray files elsewhere
    never become the labels of a background image.

    Args:
        layout: what the tool calls its folders of images and of labels.
        stated: the image's name as a label file has it. It only helps out, as renaming the two
            files leaves it stale.
    """

    def by_layout(folder: Path) -> list[Path]:
        own = swapped(folder, *layout) if layout else folder
        return [] if own == folder else by_path(own)

    def by_path(folder: Path) -> list[Path]:
        return [Path(folded(str(folder)))]

    def by_subject(folder: Path) -> list[tuple[str, ...]]:
        return [subject_of(folder)]

    def by_wider_subject(folder: Path) -> list[tuple[str, ...]]:
        """One side may be divided further, as images/cats and images/dogs are for Annotations."""
        words = subject_of(folder)
        return [words[:length] for length in range(len(words))]

    rules: list[tuple[FolderKeys, FolderKeys]] = [
        (by_layout, by_path),
        (by_path, by_path),
        (by_subject, by_subject),
        (by_wider_subject, by_subject),
        (by_subject, by_wider_subject),
    ]
    pairs: dict[Path, Path] = {}
    for image_keys, label_keys in rules:
        found = _pair(
            export, _keyed(export, images, image_keys), _keyed(export, labels, label_keys), stated
        )
        pairs |= found
        images, labels = _in_other_folders(images, found), _in_other_folders(labels, found.values())
    return pairs


def _keyed(export: ExportFolder, files: Sequence[Path], keys: FolderKeys) -> dict[Path, list]:
    one_each = {file.parent: file for file in files}
    by_folder = {folder: list(keys(export.name_of(x).parent)) for folder, x in one_each.items()}
    return {file: by_folder[file.parent] for file in files}


def _in_other_folders(files: Sequence[Path], paired: Iterable[Path]) -> list[Path]:
    folders = {file.parent for file in paired}
    return [file for file in files if file.parent not in folders]


def _pair(
    export: ExportFolder,
    images: dict[Path, list],
    labels: dict[Path, list],
    stated: Callable[[Path], str],
) -> dict[Path, Path]:
    """The files of one name that have a key in common."""
    index = defaultdict(list)
    for image, keys in images.items():
        for key in keys:
            index[key, folded(image.stem)].append(image)
            index[key, folded(image.name)].append(image)
    known = {key for key, _ in index}
    waiting = [label for label, keys in labels.items() if known.intersection(keys)]
    pairs: dict[Path, Path] = {}
    for name_of in (lambda file: file.stem, lambda file: UPLOAD_PREFIX.sub("", file.stem), stated):
        taken = set(pairs)  # by label files that are named after them
        for label in waiting:
            name = folded(name_of(label))
            found = [image for key in labels[label] for image in index.get((key, name), ())]
            if found and (image := _one_of(found, label, stated, export)) not in taken:
                add_pair(pairs, image, label, export)
        paired = set(pairs.values())
        waiting = [label for label in waiting if label not in paired]
    return pairs


def _one_of(
    found: list[Path], label: Path, stated: Callable[[Path], str], export: ExportFolder
) -> Path:
    if len(found) > 1:
        exact = [image for image in found if image.stem == label.stem] or found
        found = [image for image in exact if image.name == stated(label)] or exact
    if len(found) > 1:
        raise UserError(f"{label} could label {export.either(*found[:2])}")
    return found[0]


def add_pair(pairs: dict[Path, Path], image: Path, label: Path, export: ExportFolder) -> None:
    first = pairs.setdefault(image, label)
    if first != label:
        raise UserError(f"the labels of {image} could be {export.either(first, label)}")


def with_neighbours(export: ExportFolder, recognised: Sequence[Path], suffix: str) -> list[Path]:
    """Also the empty or damaged label files, which cannot be told by their content."""
    folders = {label.parent for label in recognised}
    return [
        path
        for path in export.with_suffix(suffix)
        if path.parent in folders or not read_bytes(path).strip()
    ]
