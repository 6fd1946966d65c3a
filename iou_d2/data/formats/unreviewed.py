"""Tells the labels that `predict` proposed from those that a person has saved since."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

from ...errors import UserError
from ...files import read_json
from ...outputs import digest

MARKER = "UNREVIEWED"
ADVICE = f"Correct them, or delete the file {MARKER} beside them if they are right as they are"


def marker_for(files: Iterable[tuple[Path, bytes, list[Path]]]) -> bytes:
    """From each label file's path, its content and its images, all within the marker's folder."""
    rows = {
        path.as_posix(): [hashlib.sha256(content).hexdigest(), *map(Path.as_posix, images)]
        for path, content, images in files
    }
    return json.dumps(rows, indent=1).encode()


def untouched(marker: Path) -> dict[Path, list[Path]]:
    """The label files that are still as they were written, each with its images."""
    folder, rows = marker.parent, read_json(marker)
    try:
        return {
            folder / name: [folder / image for image in images]
            for name, (hashed, *images) in rows.items()
            if (folder / name).is_file() and digest(folder / name) == hashed
        }
    except (AttributeError, TypeError, ValueError) as error:
        raise UserError(f"{marker} is damaged, so it cannot tell which labels to trust") from error
