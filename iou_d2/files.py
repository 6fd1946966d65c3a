"""Reading and writing files so that failures are clear and lose nothing."""

import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, count
from pathlib import Path
from typing import IO, Any

from .errors import UserError

# Twice the largest annotation file of COCO or LVIS. Parsing takes about ten times the size.
MAX_TEXT_BYTES = 2 * 2**30


def absolute(path: Path) -> Path:
    """Without "..", but with its links, whose names may tell the split."""
    return Path(os.path.normpath(path.absolute()))


def first_free(path: Path) -> Path:
    """`path` if nothing is there, or else the first free one of a.1.json, a.2.json, ..."""
    numbered = (path.with_name(f"{path.stem}.{number}{path.suffix}") for number in count(1))
    return next(choice for choice in chain([path], numbered) if not os.path.lexists(choice))


@contextmanager
def replacing(path: Path, keep_earlier: bool = False) -> Iterator[IO[bytes]]:
    """Opens a file that takes the place of `path` only once it is whole and on the disk.

    With `keep_earlier`, what was there moves to :func:`first_free`.
    """
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if keep_earlier and path.exists():
                path.rename(first_free(path))
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from error


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content))


def read_bytes(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise UserError(f"{path} is larger than the limit of {MAX_TEXT_BYTES // 2**30} GiB")
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error


def read_text(path: Path) -> str:
    try:
        return read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"cannot read {path}: save it as UTF-8 text") from error


def read_json(path: Path) -> Any:
    content = read_bytes(path)
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise UserError(f"cannot read {path} as JSON: {error}") from error
