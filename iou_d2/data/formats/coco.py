"""COCO annotation files, and lists of COCO results."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from ...errors import UserError
from ...files import absolute, read_json
from ..checks import check_labels
from ..conventions import is_plain
from ..dataset import Dataset
from ..records import Locate, id_key, is_from_label_studio, under
from .folder import ExportFolder
from .given_splits import find_split_lists, note_unused_lists, splits_of_images
from .image_index import index_of
from .labels import Labels, json_like, text_has
from .names import as_parts, split_called, split_in, splits_among, splits_of

logger = logging.getLogger(__name__)

# So many file names are tried in each folder that could hold a file's images.
_NAMES_TRIED = 50
# A run of empty images at a file's end is unfinished work if it is this long and this unlikely.
_SHORTEST_TAIL, _TAIL_CHANCE = 10, 1e-3


class CocoLabels(Labels):
    """File names start from `image_root`. Without one, the images are looked for in `export`."""

    def __init__(
        self,
        path: Path,
        export: ExportFolder,
        image_root: Path | None = None,
        split: str | None = None,
    ) -> None:
        export.refuse_unreviewed(path)
        self.path, self.export = path, export
        self._found: dict[str, Path] = {}
        locate: Locate = under(image_root) if image_root else self._locate
        super().__init__(str(path), split, locate)

    @cached_property
    def content(self) -> Any:  # type: ignore[override]
        return read_json(self.path)

    def _stated_names(self) -> list[str]:
        entries = self.content.get("images") if isinstance(self.content, dict) else self.content
        if not isinstance(entries, list):
            return []
        named = [entry for entry in entries if isinstance(entry, dict) and "file_name" in entry]
        return [str(entry["file_name"]) for entry in named]

    @cached_property
    def _home(self) -> Path | None:
        """The folder that the names start from, among those that COCO, CVAT and others use."""
        own = self.export.image_root / self.export.name_of(self.path).parent
        subset = self.path.stem.removeprefix("instances_").removeprefix("person_keypoints_")
        homes = [own if self.export.image_root == self.export.root else self.export.image_root]
        folders = (f"images/{subset}", subset, "images", "JPEGImages", ".")
        for top in (own, own.parent, self.export.image_root):
            if top.is_relative_to(self.export.image_root):
                homes += [top / folder for folder in folders]
        names = self._stated_names()[:_NAMES_TRIED]
        found = {home: sum(under(home)(name).is_file() for name in names) for home in homes}
        return max(found, key=found.__getitem__) if any(found.values()) else None

    def _locate(self, stated: str) -> Path:
        if (stated := str(stated)) not in self._found:
            home = self._home or self.export.image_root / self.export.name_of(self.path).parent
            path = under(home)(stated)
            # Where the other images are, a bare name that is missing is not looked for elsewhere.
            is_missing = self._home and len(as_parts(stated)) == 1
            if not path.is_file():
                found = index_of(self.export).find(stated, home)
                path = found if found and (not is_missing or found.parent == path.parent) else path
            self._found[stated] = absolute(path)
        return self._found[stated]

    def images(self) -> set[Path]:
        found = set()
        for name in self._stated_names():
            with suppress(UserError):  # the checks list these
                found.add(self.locate(name))
        return found

    def checked(self) -> Dataset:
        content = self.content
        if isinstance(content, list):
            raise UserError(
                f"{self.source} is a list, as a detector's results or Label Studio's own JSON are, "
                "and not a COCO annotation file"
            )
        # The checks name whatever is malformed.
        with suppress(AttributeError, KeyError, TypeError, UserError):
            content = self._without_excluded(content)
            content = content | {"annotations": _with_masks_as_objects(content)}
            if self.split not in ("val", "test") and (count := _unfinished_images(content)):
                done, rest = content["images"][:-count], content["images"][-count:]
                content["images"] = done + [image | {"_labelled": False} for image in rest]
                logger.warning(
                    f"{self.source}: the last {count} images, from {rest[0]['file_name']}, have no "
                    "objects, and are taken as not labelled yet. If they are background, set "
                    "dataloader.train.dataset.filter_unlabelled=False"
                )
        return check_labels(content, self.source, self.locate, min_score=self.min_score)

    def _without_excluded(self, content: dict) -> dict:
        if not self.export.excluded:
            return content
        images, is_excluded = content["images"], self.export.is_excluded
        gone = {
            id_key(item["id"]) for item in images if is_excluded(self.locate(item["file_name"]))
        }
        return content | {
            section: [entry for entry in content[section] if id_key(entry[key]) not in gone]
            for section, key in (("images", "id"), ("annotations", "image_id"))
        }

    def can_move(self, entry: dict) -> bool:
        return is_plain(entry)

    def can_hold_mask(self, entry: dict) -> bool:
        return True

    def files(self) -> dict[Path, bytes]:
        return {self.export.name_of(self.path): json_like(self.path, self.content)}


def _is_from_cvat(content: dict) -> bool:
    return content.get("licenses") == [{"name": "", "id": 0, "url": ""}]


def _unfinished_images(content: dict) -> int:
    """CVAT and Label Studio also list the images that nobody has reached, which come last."""
    if not (_is_from_cvat(content) or is_from_label_studio(content)):
        return 0
    used = {id_key(entry["image_id"]) for entry in content["annotations"]}
    has_objects = [id_key(image["id"]) in used for image in content["images"]]
    if not any(has_objects):
        return 0
    tail = has_objects[::-1].index(True)
    empty_share = 1 - sum(has_objects) / (len(has_objects) - tail)
    return tail if tail >= _SHORTEST_TAIL and empty_share**tail < _TAIL_CHANCE else 0


def _with_masks_as_objects(content: dict) -> list[dict]:
    """CVAT marks every mask as a crowd. It also gives each shape an `occluded` flag."""
    is_from_cvat = _is_from_cvat(content)

    def is_drawn_mask(entry: dict) -> bool:
        is_mask = isinstance(entry.get("segmentation"), dict)
        return is_mask and (is_from_cvat or "occluded" in (entry.get("attributes") or ()))

    return [
        item | {"iscrowd": 0} if is_drawn_mask(item) else item for item in content["annotations"]
    ]


def export_around(path: Path, image_root: Path | None, exclude: Sequence[str]) -> ExportFolder:
    """That of a file which was named by itself."""
    folder = path.absolute().parent
    root = folder.parent if folder.name.lower() == "annotations" else folder
    return ExportFolder(root, image_root, exclude)


def read_coco(
    path: Path, image_root: Path | None, min_score: float | None = None, exclude: Sequence[str] = ()
) -> Dataset:
    path = path if image_root else absolute(path)
    labels = CocoLabels(path, export_around(path, None, exclude), image_root)
    labels.min_score = min_score
    return labels.checked()


def label_files(export: ExportFolder) -> list[Path]:
    keys = (r'"images"\s*:\s*\[', r'"annotations"\s*:\s*\[', '"file_name"')
    return [
        path
        for path in export.with_suffix(".json")
        # A val.json that was cut short must be refused, or its split would be drawn anew.
        if text_has(path, *keys)
        or (split_called(path.stem) and text_has(path, rf"{keys[0]}|\A\s*\Z"))
    ]


def find(export: ExportFolder, recognised: list[Path]) -> list[Labels]:
    # COCO's own folders also hold captions, keypoints and stuff.
    has_instances = {path.parent for path in recognised if path.name.startswith("instances")}
    tasks = ("captions_", "person_keypoints_", "stuff_", "panoptic_", "image_info_", "labels_")
    others = {
        path for path in recognised if path.parent in has_instances and path.name.startswith(tasks)
    }
    export.note("COCO files are left out, as they are for other tasks", sorted(others))
    paths = [path for path in recognised if path not in others]
    unread = set(export.with_suffix(".json")) - set(recognised)
    export.note("JSON files are left out, as they are not COCO annotations", sorted(unread))

    splits = _splits(export, paths)
    parts = [CocoLabels(path, export, split=splits[path]) for path in paths]
    has_train = "train" in splits.values()
    owners: dict[Path, dict[str | None, Path]] = defaultdict(dict)
    used = []
    for part in sorted(parts, key=lambda part: part.split is None):
        images = part.images()
        if (
            has_train
            and part.split is None
            and any("train" in owners.get(image, ()) for image in images)
        ):
            export.note("COCO files are left out, as the splits have their images", [part.path])
            continue
        for image in sorted(images):
            if (rival := owners[image].setdefault(part.split, part.path)) != part.path:
                raise UserError(
                    f"{rival} and {part.path} both label {image}. Leave one out, as with "
                    f"{export.exclusion_hint(part.path)}"
                )
        used.append(part)
    unlisted = [image for image in export.images if image not in owners]
    export.note("images are left out, as no COCO file lists them", unlisted)
    if not any(splits.values()):
        # One file may cover images that lists or their own folders divide.
        pairs = {image: files[None] for image, files in owners.items()}
        divided = splits_of_images(export, pairs, find_split_lists(export, pairs))
        for part in used:
            part.image_splits = divided
    note_unused_lists(export)
    return list(used)


def split_of_file(export: ExportFolder, path: Path) -> str | None:
    return _splits(export, [path])[path]


def _splits(export: ExportFolder, paths: list[Path]) -> dict[Path, str | None]:
    """By the file's own name, or else by its folders."""
    folders = {path: export.name_of(path).parent for path in paths}
    by_folder, by_stem = splits_of(folders.values()), splits_among(path.stem for path in paths)
    loosely = {stem: split_in(stem) for stem in by_stem}
    if None not in loosely.values() and len(set(loosely.values())) > 1:
        by_stem = loosely  # each names a split among other words, as train_v2 and test_small do
    elif len(set(by_stem.values())) == 1 and any(by_folder.values()):
        by_stem = {}  # such as an instances_Train.json in both train/ and val/
    return {path: by_stem.get(path.stem) or by_folder[folder] for path, folder in folders.items()}
