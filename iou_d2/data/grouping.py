"""Groups the images that must not be parted: copies of a photograph, and frames of a clip."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from .formats.names import UPLOAD_PREFIX
from .images import read_image
from .likeness import SAME_PICTURE, find_copies, is_same_scene, thumbnail
from .loaders import attempt, prefetched_records

# Positions in the records, in the order of their names.
Group = list[int]

# Roboflow's mark on each augmented copy of a photograph, of which it makes at most 50.
_ROBOFLOW_MARK, _MOST_COPIES = re.compile(r"(_[a-z]{3,4})?\.rf\.\w+$", re.I), 50
# What tools write before the number of a video's frame.
_BEFORE_FRAME_NUMBER = re.compile(r"(frame|frm|[_.](mp4|mov|avi|mkv|webm))[ _#t=-]*$")
# From a fixed camera all pictures look alike, so a group that is too large is tried again with
# the next of these.
_LIKENESSES = (SAME_PICTURE, 0.999, 0.99999)
# A clip that has most of a class is cut up too, if it is long enough to give blocks of several.
_LONG_CLIP = 32


class Grouping:
    """Time is linear in the records, each of whose images is decoded once.

    Attributes:
        whole: the groups, however large.
    """

    def __init__(self, records: Sequence[dict]) -> None:
        self.records = records
        self.thumbnails = np.stack(list(prefetched_records(_thumbnail, records)))
        self.names = [_name(Path(record["file_name"])) for record in records]
        everything = sorted(range(len(records)), key=self.names.__getitem__)
        links = chain(self._copies(everything, SAME_PICTURE), self._neighbours(everything))
        self.whole = _connected(everything, links)

    def groups(self, share: float, cut_all: bool = False) -> list[Group]:
        """Fit for holding out that `share` of the images. A long clip is cut into blocks."""
        totals = self.class_counts(range(len(self.records)))
        groups = []
        for group in self.whole:
            is_large = len(group) > 2 * share * len(self.records) or len(self.whole) == 1
            counts = self.class_counts(group)
            owns_a_class = any(2 * count > totals[label] for label, count in counts.items())
            if cut_all or is_large or (owns_a_class and len(group) >= _LONG_CLIP):
                groups += self._blocks(group, share)
            else:
                groups.append(group)
        return groups

    def class_counts(self, positions: Iterable[int]) -> Counter[int]:
        return Counter(
            item["category_id"] for at in positions for item in self.records[at]["annotations"]
        )

    def _blocks(self, group: Group, share: float) -> list[Group]:
        # A power of two, so that the blocks stay as they are while a series grows.
        size = 2 ** int(np.log2(max(share * len(group), 1)))
        blocks: list[Group] = [[]]
        for copies in self._copy_groups(group, max(len(group) // 2, 8), _LIKENESSES):
            if len(blocks[-1]) >= size:
                blocks.append([])
            blocks[-1] += copies
        return blocks

    def _copy_groups(self, group: Group, limit: int, likenesses: Sequence[float]) -> list[Group]:
        if not likenesses:
            return [[position] for position in group]
        found = []
        for part in _connected(group, self._copies(group, likenesses[0])):
            is_small = len(part) <= min(limit, _MOST_COPIES)
            found += [part] if is_small else self._copy_groups(part, limit, likenesses[1:])
        return sorted(found, key=lambda part: self.names[part[0]])

    def _copies(self, positions: Group, likeness: float) -> Iterator[Sequence[int]]:
        by_name = defaultdict(list)
        for position in positions:
            path = Path(self.records[position]["file_name"])
            by_name[path.parent, _ROBOFLOW_MARK.sub("", path.stem)].append(position)
        yield from (same for same in by_name.values() if 1 < len(same) <= _MOST_COPIES)
        array = np.array(positions)
        yield from (array[found] for found in find_copies(self.thumbnails[array], likeness))

    def _neighbours(self, in_order: Group) -> Iterator[Sequence[int]]:
        """Images that follow one another by name, if they are named as frames or look like it."""
        series: dict[tuple, Group] = defaultdict(list)
        for position in in_order:
            folder, *pieces = self.names[position]
            series[folder, False].append(position)
            # Two cameras may share a folder, as in 0001_left and 0001_right.
            for index in range(1, len(pieces), 2):
                is_frame = bool(_BEFORE_FRAME_NUMBER.search("".join(map(str, pieces[:index]))))
                series[folder, *pieces[:index], None, *pieces[index + 1 :], is_frame].append(
                    position
                )
        pairs: dict[tuple[int, int], bool] = defaultdict(bool)
        for (*_, is_frame), positions in series.items():
            for pair in pairwise(positions):
                pairs[pair] |= is_frame
        for (first, second), is_frame in pairs.items():
            if is_frame or is_same_scene(self.thumbnails[first], self.thumbnails[second]):
                yield first, second


def _name(path: Path) -> tuple[Any, ...]:
    """The folder, and then text and numbers in turn, so that frame 9 sorts before frame 10."""
    stem = UPLOAD_PREFIX.sub("", _ROBOFLOW_MARK.sub("", path.stem)).lower()
    pieces = re.split("([0-9]+)", stem)
    return str(path.parent), *(
        int(piece) if index % 2 else piece for index, piece in enumerate(pieces)
    )


def _thumbnail(record: dict) -> np.ndarray:
    """A damaged image is named when it is loaded. Here it is like no other."""
    image = attempt(read_image, record["file_name"])
    return thumbnail(image if isinstance(image, np.ndarray) else np.zeros((1, 1, 3), np.uint8))


def _connected(positions: Group, links: Iterable[Sequence[int]]) -> list[Group]:
    """The parts of `positions` that `links` join, each in that order."""
    parents = np.arange(max(positions) + 1)

    def roots_of(members: np.ndarray) -> np.ndarray:
        roots = parents[members]
        while (parents[roots] != roots).any():
            parents[roots] = parents[parents[roots]]
            roots = parents[roots]
        return roots

    for link in links:
        members = np.asarray(link)
        roots = roots_of(members)
        parents[roots] = parents[members] = roots.min()
    groups = defaultdict(list)
    for position, root in zip(positions, roots_of(np.array(positions)).tolist(), strict=True):
        groups[root].append(position)
    return list(groups.values())
