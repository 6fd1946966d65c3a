"""Tells from thumbnails which pictures are copies of one another, or frames of one scene."""

from collections.abc import Iterator

import cv2
import numpy as np

_SIDE = 32
# The correlation of two thumbnails from which they show the same picture.
SAME_PICTURE = 0.98
# Each picture is compared with at least half this many, so the time stays linear. Smaller sets
# are compared in full.
_WINDOW = 1024
_ORDERS = 3
# Between two frames, the view may move by this many pixels of a thumbnail.
_MARGIN = 6
# The correlation of their detail from which neighbours show one scene. Unrelated ones reach 0.3.
_SAME_SCENE = 0.6


def thumbnail(bgr: np.ndarray) -> np.ndarray:
    """[32, 32] grey bytes."""
    grey = cv2.cvtColor(bgr, cv2.COLOR_BGR2GRAY)
    return cv2.resize(grey, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA)


def is_same_picture(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two BGR images differ by no more than compression makes them."""
    noise = 4  # grey levels
    return (
        first.shape == second.shape
        and int(cv2.absdiff(thumbnail(first), thumbnail(second)).max()) <= noise
    )


def _normalised(thumbnails: np.ndarray) -> np.ndarray:
    """[N, 16, 16], of zero mean and unit length. The coarser grid forgives resizing."""
    half = _SIDE // 2
    coarse = thumbnails.reshape(-1, half, 2, half, 2).mean((2, 4), dtype=np.float32)
    centred = coarse - coarse.mean((1, 2), keepdims=True)
    return centred / np.maximum(np.linalg.norm(centred, axis=(1, 2), keepdims=True), 1e-6)


def _turned_and_mirrored(pictures: np.ndarray) -> Iterator[np.ndarray]:
    """All eight ways, each as [N, pixels]."""
    for turns in range(4):
        turned = np.rot90(pictures, turns, (1, 2))
        yield turned.reshape(len(pictures), -1)
        yield turned[:, :, ::-1].reshape(len(pictures), -1)


def find_copies(thumbnails: np.ndarray, least: float) -> Iterator[np.ndarray]:
    """Sets of positions whose pictures correlate by `least`, even if turned or mirrored."""
    pictures = _normalised(thumbnails)
    count = len(pictures)
    # Copies come close together in an order that turning and mirroring do not change.
    blocks = np.random.default_rng(0).normal(size=(_ORDERS, 4, 4))
    patterns = blocks.repeat(4, 1).repeat(4, 2).reshape(_ORDERS, -1).astype(np.float32)
    keys = sum((way @ patterns.T) ** 2 for way in _turned_and_mirrored(pictures))
    orders = np.argsort(keys, 0).T if count > _WINDOW else [np.arange(count)]
    for order in orders:
        for start in range(0, max(count - _WINDOW // 2, 1), _WINDOW // 2):
            window = order[start : start + _WINDOW]
            upright = pictures[window].reshape(len(window), -1)
            alike = np.eye(len(window), dtype=bool)
            for way in _turned_and_mirrored(pictures[window]):
                alike |= upright @ way.T > least
            for row in alike[alike.sum(1) > 1]:
                yield window[row]


def is_same_scene(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether the middle of one thumbnail is found in the other."""
    middle = _detail(second)[_MARGIN:-_MARGIN, _MARGIN:-_MARGIN]
    if middle.std() < 0.5:  # under a grey level: nothing to recognise
        return False
    matches = cv2.matchTemplate(_detail(first), middle, cv2.TM_CCOEFF_NORMED)
    return float(matches.max()) > _SAME_SCENE


def _detail(small: np.ndarray) -> np.ndarray:
    """Without the slow changes of brightness, which unrelated pictures have in common."""
    grey = small.astype(np.float32)
    return grey - cv2.GaussianBlur(grey, (0, 0), 2)
