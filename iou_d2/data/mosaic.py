"""Training images that are put together from the surroundings of objects in four others."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
from detectron2.data import transforms as T

# The other images are among this many that were read last, which are kept at the training size.
WINDOW = 128
_GREY = 114


class Scene(NamedTuple):
    pixels: np.ndarray  # [H, W, 3] uint8
    boxes: np.ndarray  # [R, 4] as x1, y1, x2, y2
    classes: np.ndarray  # [R]


@dataclass(kw_only=True)
class Mosaic:
    """A square of four tiles, each cut around an object. Rare classes are drawn more often.

    Few pixels then go to empty background, and a step costs the same at any image size. An object
    that needs most of the square gets all of it.

    Args:
        size: the square's side, in pixels.
        least_visible: an object that a tile shows less of than this share loses its label.
        anywhere: this share of the tiles is cut at random, so that all the background is seen.
    """

    size: int = 352
    least_visible: float = 0.25
    anywhere: float = 0.15

    def __post_init__(self) -> None:
        if self.size < 32 or not (0 <= self.least_visible < 1 and 0 <= self.anywhere <= 1):
            raise ValueError(f"size must be at least 32, and the shares from 0 to 1: {self}")
        self._class_weights: dict[int, float] = {}
        self._kept: dict[object, Scene] = {}

    def weigh(self, records: Sequence[dict]) -> np.ndarray:
        """Counts the classes, and returns how readily each record should fill a tile."""
        classes = [[y["category_id"] for y in x.get("annotations", ())] for x in records]
        counts = Counter(k for x in classes for k in x)
        self._class_weights = {k: count**-0.5 for k, count in counts.items()}
        least = min(self._class_weights.values(), default=1)
        return np.sqrt([sum(self._class_weights[k] for k in x) or least for x in classes])

    def __call__(
        self, records: Sequence[dict], read: Callable[[dict], Scene], resize: T.ResizeShortestEdge
    ) -> Scene:
        """`resize` draws each image's scale. Fewer than four `records` are used repeatedly."""
        canvas, found = np.full((self.size, self.size, 3), _GREY, np.uint8), []
        tiles = np.empty((0, 4), int)
        for k in range(4):
            if k and k == len(tiles):
                break
            scene = self._reduced(records[k % len(records)], read, resize)
            drawn = resize.get_transform(scene.pixels)
            size = drawn.apply_coords(_size(scene)[None].astype(float))[0]
            box = self._draw_object(scene) / np.tile(_size(scene), 2)  # in image sides
            needed = (box[2:] - box[:2]) * size
            tiles = tiles if k else self._layout(needed)
            corner, room = tiles[k, :2], tiles[k, 2:]
            # Shrinking an object by up to half is better than cutting it.
            size = np.maximum(1, size / np.clip(max(needed / room), 1, 2)).round().astype(int)
            tile = self._cut(scene, size, box * np.tile(size, 2), room)
            (x, y), (width, height) = corner, _size(tile)
            canvas[y : y + height, x : x + width] = tile.pixels
            found.append((tile.boxes + np.tile(corner, 2), tile.classes))
        return Scene(canvas, *map(np.concatenate, zip(*found, strict=True)))

    def _reduced(
        self, record: dict, read: Callable[[dict], Scene], resize: T.ResizeShortestEdge
    ) -> Scene:
        key = record["file_name"], record.get("image_id")
        if key not in self._kept:
            scene = read(record)
            scale = min([max(resize.short_edge_length), resize.max_size] / np.sort(_size(scene)))
            if 0 < scale < 1:
                scene = _resized(scene, np.ceil(scale * _size(scene)).astype(int))
            if len(self._kept) > 1.25 * WINDOW:
                del self._kept[next(iter(self._kept))]
            self._kept[key] = scene
        return self._kept[key]

    def _draw_object(self, scene: Scene) -> np.ndarray:
        """Its box or, for a tile that lies anywhere, a point."""
        if not len(scene.boxes) or np.random.rand() < self.anywhere:
            return np.tile(np.random.rand(2) * _size(scene), 2)
        weights = np.array([self._class_weights.get(k, 1.0) for k in scene.classes.tolist()])
        return scene.boxes[np.random.choice(len(weights), p=weights / weights.sum())]

    def _layout(self, needed: np.ndarray) -> np.ndarray:
        """[1 or 4, 4] tiles as x, y, width, height. The first has room for `needed`."""
        side = self.size
        if max(needed) > 0.75 * side:
            return np.array([[0, 0, side, side]])
        first = np.maximum(np.random.randint(side // 3, 2 * side // 3, 2), np.ceil(needed))
        across, down = (np.array([(0, x), (x, side - x)], int) for x in first)
        tiles = np.array([(x, y, w, h) for y, h in down for x, w in across])
        mirrored = np.random.rand(2) < 0.5
        tiles[:, :2] = np.where(mirrored, side - tiles[:, :2] - tiles[:, 2:], tiles[:, :2])
        return tiles

    def _cut(self, scene: Scene, size: np.ndarray, box: np.ndarray, room: np.ndarray) -> Scene:
        """From the scene at `size`, a part of at most `room` that holds `box`, or lies in it."""
        scene = _resized(scene, size)
        share = np.random.rand(2)
        start = share * box[:2] + (1 - share) * (box[2:] - room)
        x, y = start = np.clip(start, 0, np.maximum(size - room, 0)).round().astype(int)
        pixels = scene.pixels[y : y + room[1], x : x + room[0]]
        boxes = np.clip(scene.boxes - np.tile(start, 2), 0, np.tile(pixels.shape[1::-1], 2))
        visible = _areas(boxes) > self.least_visible * _areas(scene.boxes)
        return Scene(pixels, boxes[visible], scene.classes[visible])


def _size(scene: Scene) -> np.ndarray:
    return np.array(scene.pixels.shape[1::-1])


def _areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2:] - boxes[:, :2]).prod(1)


def _resized(scene: Scene, size: np.ndarray) -> Scene:
    scale = size / _size(scene)
    method = cv2.INTER_LINEAR if min(scale) > 0.5 else cv2.INTER_AREA
    pixels = cv2.resize(scene.pixels, size.tolist(), interpolation=method)
    return Scene(pixels, scene.boxes * np.tile(scale, 2), scene.classes)
