"""Holds images out, and keeps copies of one photograph on the same side."""

import re
from collections import defaultdict
from pathlib import Path

import cv2
import numpy as np

from .dataset import Dataset
from .images import read_image
from .loaders import prefetched_records

# Roboflow's augmented copies, Label Studio's prefix for an upload, and a file manager's copies.
_COPY_MARKS = re.compile(
    r"(_[a-z]{3,4})?\.rf\.\w+$|^[0-9a-f]{8}-|[ _-]*(copy|\(\d+\))( ?\d+)?$", re.I
)
_SIDE = 16
_SAME_PICTURE = 0.98  # correlation of thumbnails


def hold_out(dataset: Dataset, count: int, seed: int) -> set[int]:
    """About `count` positions in the records. Time is linear in the images for a given count."""
    by_name = defaultdict(set)
    for k, record in enumerate(dataset.records):
        by_name[_original_name(record)].add(k)
    thumbnails = np.stack(list(prefetched_records(_thumbnail, dataset.records)))
    mirrored = thumbnails.reshape(-1, _SIDE, _SIDE)[:, :, ::-1].reshape(len(thumbnails), -1)

    def copies_of(index: int, by_pixels: bool) -> set[int]:
        mates = list(by_name[_original_name(dataset.records[index])])
        likeness = (thumbnails @ np.vstack([thumbnails[mates], mirrored[mates]]).T).max(1)
        alike = np.flatnonzero(likeness > _SAME_PICTURE).tolist() if by_pixels else []
        names = {_original_name(dataset.records[k]) for k in [index, *alike]}
        return {k for name in names for k in by_name[name]}

    held: set[int] = set()
    order = np.random.default_rng(seed).permutation(len(dataset)).tolist()
    # From a fixed camera all pictures look alike, and only names can tell copies.
    for by_pixels in (True, False):
        for index in order[: 4 * count]:
            if len(held) < count and index not in held:
                group = copies_of(index, by_pixels) - held
                if len(held) + len(group) <= min(1.5 * count + 2, len(dataset) - 1):
                    held |= group
        if held:
            break
    return held


def _original_name(record: dict) -> tuple[Path, str]:
    path = Path(record["file_name"])
    return path.parent, _COPY_MARKS.sub("", path.stem)


def _thumbnail(record: dict) -> np.ndarray:
    """Of unit length and zero mean."""
    grey = cv2.cvtColor(read_image(record["file_name"]), cv2.COLOR_BGR2GRAY)
    small = cv2.resize(grey, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA).astype(np.float32)
    centred = (small - small.mean()).flatten()
    return centred / max(float(np.linalg.norm(centred)), 1e-6)
