"""What a command may write. Nothing that it did not write itself is ever replaced."""

import hashlib
import json
import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from filelock import FileLock, Timeout

from .errors import UserError
from .files import first_free, replacing

logger = logging.getLogger(__name__)

# In a folder that a command wrote to: a JSON line of [command, name, SHA-256] for each file.
RECORD = ".iou_d2_outputs"


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def recorded(folder: Path) -> list[list[str]]:
    """Without lines that a crash cut short, or that are otherwise not ours."""
    rows = []
    with suppress(OSError):
        for line in (folder / RECORD).read_bytes().splitlines():
            with suppress(ValueError, RecursionError):
                match json.loads(line):
                    case [str(), str(), str()] as row:
                        rows.append(row)
    return rows


@contextmanager
def owning(folder: Path) -> Iterator[None]:
    """One job at a time. The system frees the lock when its process ends, however that happens."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / ".iou_d2_lock").acquire(blocking=False)
    except Timeout:
        raise UserError(
            f"{folder} is in use by another job. Wait, or choose another folder."
        ) from None
    except OSError as error:
        raise UserError(f"cannot write to {folder}: {error.strerror}") from error
    with lock:
        yield


class Outputs:
    """A command's files in and below `folder`.

    A path is the command's to write if it is free, or holds exactly what the same command once
    wrote there and is not among the `inputs`.
    """

    def __init__(self, folder: Path, command: str, inputs: Iterable[Path] = ()) -> None:
        self.folder, self.command = folder, command
        if (folder / RECORD).is_symlink():  # in a run from elsewhere, it could lead to any file
            raise UserError(f"{folder / RECORD} is a link. Delete it, or choose another --output.")
        self.inputs = {os.path.realpath(x) for x in inputs}
        self.written: dict[str, set[str]] = defaultdict(set)
        for by, name, hashed in recorded(folder):
            if by == command:
                self.written[name].add(hashed)

    def _name(self, path: Path) -> str:
        return path.relative_to(self.folder).as_posix()

    def claim(self, *paths: Path) -> None:
        """Raises unless all can be written. Call it before the work, so that none is wasted."""
        for path in filter(os.path.lexists, paths):
            if os.path.realpath(path) in self.inputs:
                cause = "is an input"
            elif path.is_symlink() or not path.is_file():
                cause = "is a folder or a link"
            elif digest(path) not in self.written[self._name(path)]:
                cause = f"exists, and is not as `{self.command}` wrote it"
            else:
                continue
            raise UserError(f"{path} {cause}. Choose another --output.")

    def write(self, path: Path, content: bytes, keep_earlier: bool = True) -> None:
        """An earlier result that differs is kept under a numbered name, unless it is derived."""
        self.claim(path)
        hashed = hashlib.sha256(content).hexdigest()
        if os.path.lexists(path):
            if digest(path) == hashed:
                return
            if keep_earlier:
                logger.info(f"The earlier {path.name} is kept as {first_free(path).name}")
                self._record(first_free(path), digest(path))
        with replacing(path, keep_earlier) as file:
            file.write(content)
            self._record(path, hashed)

    @contextmanager
    def writing(self, path: Path) -> Iterator[IO[bytes]]:
        """For a derived file that is too large to hold in memory."""
        self.claim(path)
        with replacing(path) as file:
            yield file
            file.flush()
            self._record(path, digest(Path(file.name)))

    def write_json(self, path: Path, content: Any) -> None:
        self.write(path, json.dumps(content).encode())

    def _record(self, path: Path, hashed: str) -> None:
        self.written[self._name(path)].add(hashed)
        with (self.folder / RECORD).open("a") as file:
            file.write(json.dumps([self.command, self._name(path), hashed]) + "\n")
