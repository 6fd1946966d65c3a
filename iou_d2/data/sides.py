"""Which images a run's weights have learnt from, and which were held out."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

from ..errors import UserError
from ..files import read_json, write_json
from ..outputs import digest
from .dataset import Dataset

# In these formats any stretch of a file depends on the picture, so its middle is enough.
_COMPRESSED, _BYTES_READ = (".jpg", ".jpeg", ".png", ".webp"), 2**14


def image_key(record: dict) -> str:
    """The same for an image that was moved or renamed, and quick for a large one."""
    path = Path(record["file_name"])
    if path.suffix.lower() not in _COMPRESSED:
        return digest(path)[:16]
    with path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(size - _BYTES_READ, 0) // 2)
        return hashlib.sha256(b"%d " % size + file.read(_BYTES_READ)).hexdigest()[:16]


@dataclass(frozen=True)
class Sides:
    """Sets of :func:`image_key`.

    Attributes:
        val_names: the `data.val_images` of a run that saved no keys. It trained on all the others.
    """

    train: frozenset[str] = frozenset()
    val: frozenset[str] = frozenset()
    val_names: frozenset[str] = frozenset()

    @classmethod
    def load(cls, path: Path, val_images: list[str] | None = None) -> "Sides":
        """They are empty if no run saved any at `path`."""
        saved = read_json(path) if path.is_file() else {}
        if not isinstance(saved, dict) or "trained_on" not in saved:
            return cls(val_names=frozenset(map(str, val_images or ())))
        try:
            return cls(frozenset(saved["trained_on"]), frozenset(saved["held_out"]))
        except (KeyError, TypeError) as error:
            raise UserError(f"{path} is damaged. Without it, the split is drawn anew.") from error

    def including(self, train: Dataset | None, val: Dataset | None) -> "Sides":
        """After a training that continued from these."""
        trained_on = self.train.union(map(image_key, train.records if train else []))
        held_out = self.val.union(map(image_key, val.records if val else []))
        return Sides(trained_on, held_out - trained_on)

    def save(self, path: Path) -> None:
        write_json(path, {"trained_on": sorted(self.train), "held_out": sorted(self.val)})
