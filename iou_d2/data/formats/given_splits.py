"""For formats with a label file for each image: the split that an export gives each image."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from ...errors import UserError
from ..images import is_image
from .folder import ExportFolder
from .image_index import ImageIndex, image_as_written
from .labels import Sample, read_lines
from .names import as_parts, folded, split_called, splits_among, splits_of, subject_of

_LIST_SUFFIXES = (".txt", ".csv", ".list")
_NEVER_LABELLED = (
    "images were never labelled, so they are not scored and do not count as background "
    "(an empty label file makes one background)"
)


class SplitList(NamedTuple):
    """The images that an export lists for a split."""

    split: str
    images: list[Path]
    scope: Path  # a list for training speaks for all the images below this folder


def listed_images(index: ImageIndex, file: Path, near: Path) -> list[Path]:
    """The images that a text file names, one a line. Other columns are ignored."""
    export, images, missing = index.export, [], []

    def find(stated: str) -> Path | None:
        stated = stated.strip('"')
        try:
            return image_as_written(stated, file.parent) or index.find(stated, near)
        except UserError as error:
            raise UserError(f"{file} lists {stated}, but {error}") from error

    for number, line in enumerate(map(str.strip, read_lines(file))):
        if not line or line.startswith("#"):
            continue
        # A name may have spaces or commas of its own, so the whole line is tried first.
        cells = [cell.strip('" ') for cell in re.split("[,;\t]", line)]
        cell = next((cell for cell in cells if is_image(Path(cell))), cells[0])
        names = dict.fromkeys([line, cell, line.split()[0]])
        if image := next(filter(None, map(find, names)), None):
            images.append(image)
        elif number or file.suffix.lower() != ".csv":  # whose first line is a header
            missing.append(file.parent.joinpath(*as_parts(line)))
    export.note("are listed for a split, but are not there", missing)
    export.companions.append(file)
    return [image for image in dict.fromkeys(images) if not export.is_excluded(image)]


def find_split_lists(
    export: ExportFolder, pairs: dict[Path, Path], labels: Iterable[Path] = ()
) -> list[SplitList]:
    """The files such as train.txt and Validation.csv, wherever they lie, but for any `labels`."""
    # Masks and previews have the names of the images, but lie in folders without labels.
    index = ImageIndex(export, [*pairs, *_unlabelled_beside(export, pairs)])
    by_folder, labels = defaultdict(list), {*labels, *pairs.values()}
    for path in export.with_suffix(*_LIST_SUFFIXES):
        if path not in labels:
            by_folder[path.parent].append(path)
    lists = []
    for folder, files in by_folder.items():
        # VOC's cat_train.txt, beside its train.txt, is for classification.
        splits = {file.stem: split_called(file.stem) for file in files}
        if not any(splits.values()):
            splits = splits_among(splits)
        scope = folder
        if folded(folder.parent.name) == "imagesets":
            if folded(folder.name) != "main" and folder.with_name("Main") in by_folder:
                continue  # these are for segmentation and other tasks
            scope = folder.parent.parent
            splits["default"] = "train"  # CVAT's name for the images that are in no subset
        elif not subject_of(Path(folder.name)) and folder != export.root:
            scope = folder.parent  # they lie apart, as in ImageSets/ or splits/
        for file in files:
            if (split := splits[file.stem]) and (images := listed_images(index, file, scope)):
                lists.append(SplitList(split, images, scope))
    return lists


def note_unused_lists(export: ExportFolder, labels: Iterable[Path] = ()) -> None:
    used = {*export.companions, *labels}
    named = [path for path in export.with_suffix(*_LIST_SUFFIXES) if split_called(path.stem)]
    unused = [path for path in named if path not in used]
    export.note("split lists are left out, as other files give the split", unused)


def splits_of_images(
    export: ExportFolder, pairs: dict[Path, Path], lists: Sequence[SplitList]
) -> dict[Path, str | None]:
    """By the `lists`, or else by the folders. It lacks the images that belong to no split."""
    listed, splits = _listed_splits(export, lists), _folder_splits(export, pairs)
    scopes = {entry.scope for entry in lists if entry.split == "train"}
    in_scope = [image for image in splits if scopes and not scopes.isdisjoint(image.parents)]
    unlisted = [image for image in in_scope if image not in listed]
    export.note("images are left out, as no split lists them", unlisted)
    for image in unlisted:
        del splits[image]
    return splits | listed


def samples_by_split(
    export: ExportFolder,
    pairs: dict[Path, Path],
    labels: Sequence[Path],
    lists: Sequence[SplitList],
    omits_empty: Callable[[Path], bool] = lambda image: False,
) -> dict[str | None, list[Sample]]:
    """Each image once, in the split that the `lists` or else its folders give it.

    Args:
        labels: the label files that can be told by their content. Any without an image are noted.
        omits_empty: whether the format gives this image no label file if it has no objects.
    """
    splits = splits_of_images(export, pairs, lists)
    listed = {image for entry in lists for image in entry.images}
    homes = {image.parent for image in pairs if is_image(image)}
    others = [image for image in export.images if image not in splits and image.parent not in homes]
    export.note("images are left out, as their folders have no labels", others)
    paired = set(pairs.values())
    strays = [label for label in labels if label not in paired]
    export.note("label files are left out, as they are paired with no image", strays)
    note_unused_lists(export, [*paired, *labels])

    # Where some label files are misnamed or excluded, a missing one says nothing about its image.
    stray_folders = {label.parent for label in (*strays, *export.excluded) if not is_image(label)}
    doubtful = {image.parent for image, label in pairs.items() if label.parent in stray_folders}
    with_labels = {split for image, split in splits.items() if image in pairs}
    samples = defaultdict(list)
    for image, split in splits.items():
        is_background = image in listed or omits_empty(image)
        is_clear = split in with_labels and image.parent not in doubtful
        sample = Sample(image, pairs.get(image), image in pairs or (is_background and is_clear))
        samples[split].append(sample)
        if not sample.labelled:
            export.note(_NEVER_LABELLED, [image])
        elif sample.label is None:
            export.note("images have no label file, and count as background", [image])
    return samples


def _listed_splits(export: ExportFolder, lists: Sequence[SplitList]) -> dict[Path, str]:
    """An image that is also listed for training is held out, unless none would be left."""
    by_split: dict[str, dict[Path, str]] = {"train": {}, "test": {}, "val": {}}
    for entry in lists:
        by_split[entry.split] |= dict.fromkeys(entry.images, entry.split)
    train = by_split.pop("train")
    splits = dict(train)
    for held in by_split.values():
        if train and train.keys() <= held.keys():
            export.note("images are listed for training too, so they are not held out", train)
            held = {image: split for image, split in held.items() if image not in train}
        splits |= held
    return splits


def _unlabelled_beside(export: ExportFolder, pairs: dict[Path, Path]) -> list[Path]:
    folders = {image.parent for image in pairs if is_image(image)}
    return [image for image in export.images if image.parent in folders and image not in pairs]


def _folder_splits(export: ExportFolder, pairs: dict[Path, Path]) -> dict[Path, str | None]:
    """By the image's folder or, where the images share one, by its label file's."""
    unlabelled = _unlabelled_beside(export, pairs)
    images = {image: export.name_of(image).parent for image in [*pairs, *unlabelled]}
    labels = {image: export.name_of(label).parent for image, label in pairs.items()}
    by_image, by_label = splits_of(images.values()), splits_of(labels.values())
    return {
        image: by_image[folder] or by_label.get(labels.get(image, folder))
        for image, folder in images.items()
    }
