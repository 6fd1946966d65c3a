"""What the readers of all formats share."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any
from unicodedata import normalize
from urllib.parse import unquote

from ...errors import UserError, listing
from ..checks import Locate, check_labels
from ..dataset import Dataset
from ..images import is_image, walk

_SPLITS = {"train": "train", "training": "train", "trainval": "train", "test": "test"}
_SPLITS |= dict.fromkeys(["val", "valid", "validation"], "val")


class Labels:
    """One split's labels, in COCO's shape whatever their format.

    Attributes:
        split: "train", "val", "test", or None if the export does not say.
    """

    content: Any

    def __init__(self, source: str, split: str | None, locate: Locate) -> None:
        self.source, self.split, self.locate = source, split, locate

    def checked(self) -> Dataset:
        return check_labels(self.content, self.source, self.locate)

    def can_move(self, entry: dict) -> bool:
        """Whether a new `bbox` in this entry of `content` can be written back."""
        raise NotImplementedError

    def files(self) -> dict[Path, bytes]:
        """The label files with any edits to `content`, by their path within the export."""
        raise NotImplementedError


def split_named_in(path: Path) -> str | None:
    """From the last such word in a relative path, as in instances_val2017.json or train/a.xml."""
    words = re.findall("[a-z]+", path.as_posix().lower())
    return next((_SPLITS[x] for x in reversed(words) if x in _SPLITS), None)


def as_parts(stated: object) -> tuple[str, ...]:
    return PurePosixPath(str(stated).strip().replace("\\", "/")).parts


class ImageIndex:
    """Finds the file that a label means, although the paths of another machine are stale."""

    def __init__(self, root: Path, files: Iterable[Path]) -> None:
        self.root = root
        self.images = [x for x in files if is_image(x)]
        self.by_name: dict[str, list[Path]] = defaultdict(list)
        self.by_stem: dict[str, list[Path]] = defaultdict(list)
        for path in self.images:
            self.by_name[normalize("NFC", path.name)].append(path)
            self.by_stem[path.stem].append(path)

    @classmethod
    def of(cls, folder: Path) -> "ImageIndex":
        return cls(folder, walk(folder))

    def named(self, stated: object, near: Path) -> Path:
        """The image whose path ends most like `stated`, for the label file `near`."""
        parts = as_parts(stated) or ("",)
        direct = near.parent.joinpath(*parts)
        if parts[0] != "/" and direct.is_file():
            return direct
        name = normalize("NFC", parts[-1])
        found = self.by_name.get(name) or self.by_name.get(unquote(name), [])
        if not found:
            return direct
        shared = [_shared(x.parts[::-1], parts[::-1]) for x in found]
        return self.nearest(
            [x for x, n in zip(found, shared, strict=True) if n == max(shared)], near
        )

    def nearest(self, found: list[Path], label: Path) -> Path:
        """Of images with one name, that in the label's own split and folders. It must be clear."""

        def kinship(image: Path) -> tuple[bool, int, int]:
            folder, own = image.parent.relative_to(self.root), label.relative_to(self.root)
            same_split = split_named_in(folder) in (split_named_in(own.parent), split_named_in(own))
            ends = _shared(folder.parts[::-1], own.parent.parts[::-1])
            return same_split, _shared(folder.parts, own.parts), ends

        ranks = [kinship(x) for x in found] if len(found) > 1 else [(True, 0, 0)]
        best = [x for x, rank in zip(found, ranks, strict=True) if rank == max(ranks)]
        if len(best) > 1:
            raise UserError(f"it could mean any of:{listing(best, 5)}")
        return best[0]


def _shared(a: tuple[str, ...], b: tuple[str, ...]) -> int:
    pairs = enumerate(zip(a, b, strict=False))
    return next((k for k, (x, y) in pairs if x != y), min(len(a), len(b)))
