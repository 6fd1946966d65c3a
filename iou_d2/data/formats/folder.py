"""The files of an export, and a record of those that are not used."""

import json
import logging
import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

from ...errors import UserError, listing
from ...files import absolute
from ..images import is_image, walk
from .names import as_parts
from .unreviewed import ADVICE, MARKER, untouched

logger = logging.getLogger(__name__)

# Where Ultralytics and YOLOv5 save their predictions and the pictures with those drawn in.
_PREDICTIONS = re.compile(
    r"(^|/)(runs/(detect|segment|pose|obb|track)|runs/(train|val)/exp\d*|predict-?\d*/labels)/"
)
_SHOWN_FILES = 3


class ExportFolder:
    """Labels are looked for under `root`, and images under `image_root` or else there too.

    Args:
        exclude: files and folders to leave out, relative to `root`.
    """

    def __init__(
        self, root: Path, image_root: Path | None = None, exclude: Sequence[str] = ()
    ) -> None:
        self.root, self.image_root = absolute(root), absolute(image_root or root)
        self.exclude = list(exclude)
        self.excluded = {absolute(root.joinpath(*as_parts(name))) for name in exclude}
        if missing := [path for path in self.excluded if not path.exists()]:
            raise UserError(f"data.exclude names what is not there:{listing(missing)}")
        self._withheld: set[Path] = set()
        self.notes: dict[str, dict[Path, None]] = defaultdict(dict)
        # Class lists, split lists and descriptions, without which a copy of the labels means less.
        self.companions: list[Path] = []
        self.unreviewed: dict[Path, list[Path]] = {}  # label files, each with its images
        self._heed(folder / MARKER for folder in [self.root, *self.root.parents])

    def _heed(self, markers: Iterable[Path]) -> None:
        """A proposal's image goes with it, or it would count as background."""
        for marker in filter(Path.is_file, markers):
            proposals = untouched(marker)
            self.unreviewed |= proposals
            self._withheld.update(proposals, *proposals.values())
            self.note(
                f"label files are left out, as `predict` wrote them for review. {ADVICE}", proposals
            )

    def refuse_unreviewed(self, path: Path | None = None) -> None:
        """For when `path`, or else nothing but proposals, is there to be read."""
        if self.unreviewed and (path is None or absolute(path) in self.unreviewed):
            raise UserError(
                f"{path or self.root} holds predictions that nobody has reviewed. {ADVICE}."
            )

    def is_excluded(self, path: Path) -> bool:
        if path in self._withheld:
            return True
        return bool(self.excluded) and not self.excluded.isdisjoint([path, *path.parents])

    def walk(self, folder: Path) -> list[Path]:
        files, found = [], walk(folder)
        self._heed(path for path in found if path.name == MARKER)
        for path in found:
            if path in self._withheld:
                continue
            if self.is_excluded(path):
                self.note("left out by data.exclude", [path])
            elif _PREDICTIONS.search(path.as_posix()[len(folder.as_posix()) :]):
                self.note("left out, as they are a detector's output", [path])
            else:
                files.append(path)
        return files

    @cached_property
    def files(self) -> list[Path]:
        return self.walk(self.root)

    @cached_property
    def images(self) -> list[Path]:
        files = self.files if self.image_root == self.root else self.walk(self.image_root)
        return list(filter(is_image, files))

    def with_suffix(self, *suffixes: str) -> list[Path]:
        return [path for path in self.files if path.suffix.lower() in suffixes]

    def name_of(self, path: Path) -> Path:
        """Within the export. A file that lies outside it keeps its whole path."""
        root = (self.image_root if is_image(path) else self.root).parts
        return Path(*path.parts[len(root) :]) if path.parts[: len(root)] == root else path

    def exclusion_hint(self, path: Path) -> str:
        name = path.relative_to(self.root) if path.is_relative_to(self.root) else path
        names = json.dumps([*self.exclude, name.as_posix()], ensure_ascii=False)
        return f"data.exclude={shlex.quote(names)}"

    def either(self, first: Path, other: Path) -> str:
        """Ends a message about two files of which only one can be right."""
        hint = self.exclusion_hint(other if other.parent in first.parents else other.parent)
        return f"{first} or {other}. Leave one out, as with {hint}"

    def note(self, what_happened: str, paths: Iterable[Path]) -> None:
        for path in paths:
            self.notes[what_happened][path] = None

    def log_summary(self) -> None:
        lines = []
        for what_happened, paths in self.notes.items():
            names = [self.name_of(path).as_posix() for path in list(paths)[:_SHOWN_FILES]]
            if len(paths) > len(names):
                names.append("...")
            lines.append(f"{len(paths)} {what_happened}: {', '.join(names)}")
        if lines:
            logger.warning(f"Of the files in {self.root}:{listing(lines)}")
