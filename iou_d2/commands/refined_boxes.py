"""Runs a refiner over the boxes of a file, image by image."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from detectron2.structures import Instances
from tqdm import tqdm

from ..data.box_files import BoxFile, Entry
from ..data.images import WhiteLevels, read_image
from ..data.loaders import attempt, prefetched
from ..drawing import close_up
from ..errors import UserError


class Move(NamedTuple):
    """Boxes are x1, y1, x2, y2."""

    image: Path
    entry: Entry
    before: list[float]
    after: list[float]
    given_iou: float
    pred_iou: float


def corners(entries: list[Entry]) -> np.ndarray:
    boxes = np.array([x.box for x in entries])
    return np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])


def moves_of(path: Path, entries: list[Entry], refined: Instances) -> dict[int, Move]:
    """By their row in `refined`, the boxes that the refiner looked at."""
    rows = refined.given_rows.tolist() if refined.has("given_rows") else range(len(entries))
    given, columns = (
        corners(entries),
        (refined.pred_boxes.tensor, refined.given_ious, refined.pred_ious),
    )
    results = zip(rows, refined.moved.tolist(), *(x.tolist() for x in columns), strict=True)
    return {
        k: Move(path, entries[row], given[row].tolist(), *values)
        for k, (row, moved, *values) in enumerate(results)
        if moved
    }


def sized(box: list[float]) -> list[float]:
    """x1, y1, x2, y2 -> x, y, width, height, to a thousandth of a pixel."""
    return [round(x, 3) for x in (box[0], box[1], box[2] - box[0], box[3] - box[1])]


def images_with_boxes(
    boxes: BoxFile, paths: Iterable[Path], levels: WhiteLevels | None, failures: list[UserError]
) -> Iterator[tuple[Path, np.ndarray, list[Entry]]]:
    """Each image with its movable entries. One that cannot be read goes to `failures`."""
    work = {x: movable for x in paths if (movable := [y for y in boxes.by_image[x] if y.movable])}
    read: Callable = partial(attempt, partial(read_image, white_levels=levels))
    images = prefetched(read, work, lambda x: 3 * boxes.sizes[x][0] * boxes.sizes[x][1])
    for path, entries in tqdm(work.items(), "Refining", leave=False, mininterval=1):
        if isinstance(image := next(images), UserError):
            failures.append(image)
        else:
            yield path, image, entries
        del image  # before the next is read


def close_ups(
    moves: list[Move], levels: WhiteLevels | None, captions: list[str] | None = None
) -> list[np.ndarray]:
    """One for each move. Each image is read once, and only one is held at a time."""
    tiles = {}
    for path in dict.fromkeys(x.image for x in moves):
        image = read_image(path, levels)
        for k, move in enumerate(moves):
            if move.image == path:
                caption = captions[k] if captions else ""
                tiles[k] = close_up(image, move.before, move.after, caption=caption)
        del image
    return [tiles[k] for k in range(len(moves))]
