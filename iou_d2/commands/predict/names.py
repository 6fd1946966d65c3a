"""Names for what is written about each input, of which no two are the same on any file system."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from .frames import Source

_ENDINGS = (".jpg", ".json", ".mp4", ".png", ".txt", ".xml")


class OutputNames:
    """a.jpg gives a.txt, and frame 7 of a.mp4 gives a_000007.txt, in the input's own subfolder.

    Where those would clash, a.jpg gives a_jpg.txt, or else a_jpg~2.txt and so on.

    Args:
        reserved: stems in the top folder that no input may have.
        flat: b/a.jpg gives b_a.txt, as some labelling tools do not look in subfolders.
    """

    def __init__(
        self, sources: Sequence[Source], reserved: Iterable[str] = (), flat: bool = False
    ) -> None:
        self.root = Path(os.path.commonpath([source.path.parent for source in sources]))
        paths = {source: source.path.relative_to(self.root) for source in sources}
        if flat:
            paths = {source: Path("_".join(path.parts)) for source, path in paths.items()}
        self._stems: dict[Source, Path] = {}
        self._taken: set[str] = set()
        self._numbered: set[str] = set()  # the stems whose frames would clash with a taken one
        self._tries: Counter[str] = Counter()
        folders = {folder for path in paths.values() for folder in path.parents}
        lookalikes = [folder for folder in folders if folder.suffix.lower() in _ENDINGS]
        for stem in [*map(Path, reserved), *(folder.with_suffix("") for folder in lookalikes)]:
            self._take(stem)

        plain = {source: path.with_name(path.stem) for source, path in paths.items()}
        counts = Counter(map(_folded, plain.values()))
        is_shared = {source: counts[_folded(stem)] > 1 for source, stem in plain.items()}
        # Stills choose first, as other tools pair a text file with the image of the same stem.
        for source in sorted(sources, key=lambda x: (x.kind != "still", is_shared[x])):
            stem = plain[source]
            if is_shared[source] or not self._is_free(stem, source):
                stem = self._free_variant(paths[source], source)
            self._stems[source] = stem
            self._take(stem)

    def file_name(self, source: Source) -> str:
        """The input's own name in the results."""
        return source.path.relative_to(self.root).as_posix()

    def of(self, source: Source, ending: str, frame: int | None = None) -> Path:
        """Relative to the folder of pictures or labels."""
        number = "" if frame is None else f"_{frame:06d}"
        return Path(f"{self._stems[source]}{number}{ending}")

    def _is_free(self, stem: Path, source: Source) -> bool:
        key = _folded(stem)
        return key not in self._taken and (source.kind == "still" or key not in self._numbered)

    def _free_variant(self, path: Path, source: Source) -> Path:
        stem = first = path.with_name(path.name.replace(".", "_"))
        while not self._is_free(stem, source):
            self._tries[_folded(first)] += 1
            stem = Path(f"{first}~{self._tries[_folded(first)] + 1}")
        return stem

    def _take(self, stem: Path) -> None:
        self._taken.add(key := _folded(stem))
        if like_a_frame := re.fullmatch(r"(.*)_\d{6,}", key, re.DOTALL):
            self._numbered.add(like_a_frame[1])


def _folded(path: Path) -> str:
    """Equal for names that macOS or Windows take for the same."""
    return unicodedata.normalize("NFD", path.as_posix()).casefold()
