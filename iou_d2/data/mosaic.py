"""Training images that are put together from the surroundings of objects in four others."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
from detectron2.data import transforms as T

from .scales import Scales

# The other images are among those that were read last, which are kept: this many, or these bytes.
WINDOW, WINDOW_BYTES = 128, 2**30
_CACHE_RESERVE = 1.25  # a batch's own images come on top of the window
_GREY = 114  # near ImageNet's mean
# An object that needs more than this share of the square's side gets all of the square.
_WHOLE_SQUARE = 0.75
# Shrinking an object by up to this factor is better than cutting it.
_MAX_SHRINK = 2
# An object above this share of its image's shorter side is shown with all of that image, if the
# image is less than this much larger than the square.
_LARGE_OBJECT, _NEARLY_FITS = 0.5, 1.4
# An object that is too large for a tile's level has no label there, unless this share is visible.
# At test, that level must not take its parts for objects.
_NEARLY_WHOLE = 0.8


class Scene(NamedTuple):
    pixels: np.ndarray  # [H, W, 3] uint8
    boxes: np.ndarray  # [R, 4] as x1, y1, x2, y2
    classes: np.ndarray  # [R]


@dataclass(kw_only=True)
class Mosaic:
    """A square of four tiles, each cut around an object. Rare classes are drawn more often.

    Few pixels then go to empty background, and a step costs the same at any image size.

    Args:
        size: the square's side, in pixels.
        min_visibility: an object that a tile shows less of than this share loses its label.
        random_crop_prob: this share of the tiles is cut anywhere, to show all the background.
        scales: a tile is cut from the level that answers for its object at test.
    """

    size: int = 352
    min_visibility: float = 0.25
    random_crop_prob: float = 0.15
    scales: Scales | None = None

    def __post_init__(self) -> None:
        if self.size < 32 or not (0 <= self.min_visibility < 1 and 0 <= self.random_crop_prob <= 1):
            raise ValueError(f"size must be at least 32, and the shares from 0 to 1: {self}")
        self._class_weights: dict[int, float] = {}
        self._cache: dict[object, Scene] = {}

    def weigh(self, records: Sequence[dict]) -> np.ndarray:
        """Counts the classes, and returns how readily each record should fill a tile."""
        classes = [[item["category_id"] for item in one.get("annotations", ())] for one in records]
        counts = Counter(label for labels in classes for label in labels)
        self._class_weights = {label: count**-0.5 for label, count in counts.items()}
        least = min(self._class_weights.values(), default=1)
        return np.sqrt([sum(map(self._class_weights.get, labels)) or least for labels in classes])  # type: ignore[arg-type]

    def scene(self, record: dict, read: Callable[[dict], Scene], is_new: bool = False) -> Scene:
        """From the cache, if it is there. A record that `is_new` in the window stays longest."""
        key = record["file_name"], record.get("image_id")
        if key in self._cache and is_new:
            self._cache[key] = self._cache.pop(key)
        elif key not in self._cache:
            self._make_room(3 * record.get("height", 0) * record.get("width", 0))
            self._cache[key] = read(record)
        return self._cache[key]

    def _make_room(self, needed: int) -> None:
        held = needed + sum(scene.pixels.nbytes for scene in self._cache.values())
        while self._cache and (
            len(self._cache) > _CACHE_RESERVE * WINDOW or held > _CACHE_RESERVE * WINDOW_BYTES
        ):
            held -= self._cache.pop(next(iter(self._cache))).pixels.nbytes

    def __call__(
        self, records: Sequence[dict], read: Callable[[dict], Scene], resize: T.ResizeShortestEdge
    ) -> Scene:
        """`resize` draws each image's scale. Fewer than four `records` are used repeatedly."""
        canvas, boxes, classes = np.full((self.size, self.size, 3), _GREY, np.uint8), [], []
        layout: list[np.ndarray] = []
        for k in range(4):
            scene = self.scene(records[k % len(records)], read)
            box, side = self._draw_object(scene)
            factor = self._draw_factor(scene, side, resize)
            if k == 0 and self._needs_whole_image(scene, box, factor):
                box = np.array([0, 0, *_size(scene)])
            needed = (box[2:] - box[:2]) * factor
            layout = layout or self._draw_layout(needed)
            corner, room = np.split(layout[k], 2)
            tile = self._cut(scene, box, factor / np.clip(max(needed / room), 1, _MAX_SHRINK), room)
            (x, y), (width, height) = corner, _size(tile)
            canvas[y : y + height, x : x + width] = tile.pixels
            boxes.append(tile.boxes + np.tile(corner, 2))
            classes.append(tile.classes)
            if len(layout) == 1:
                break
        return Scene(canvas, np.concatenate(boxes), np.concatenate(classes))

    def _draw_object(self, scene: Scene) -> tuple[np.ndarray, float]:
        """Its box, or a point for a tile that lies anywhere, and the side that sets the level."""
        anywhere = np.tile(np.random.rand(2) * _size(scene), 2)
        if not len(scene.boxes):
            # Any level may meet this background, and sizes from a pixel up are equally likely.
            return anywhere, float(min(_size(scene)) ** np.random.rand())
        weights = np.array([self._class_weights.get(k, 1.0) for k in scene.classes.tolist()])
        box = scene.boxes[np.random.choice(len(weights), p=weights / weights.sum())]
        side = max(box[2:] - box[:2])
        return (anywhere if np.random.rand() < self.random_crop_prob else box), side

    def _needs_whole_image(self, scene: Scene, box: np.ndarray, factor: float) -> bool:
        """Such an object is often known by its place, as the last paragraph of a page is."""
        is_large = max(box[2:] - box[:2]) > _LARGE_OBJECT * min(_size(scene))
        return is_large and factor * max(_size(scene)) < _NEARLY_FITS * self.size

    def _draw_factor(self, scene: Scene, side: float, resize: T.ResizeShortestEdge) -> float:
        height, width = scene.pixels.shape[:2]
        if self.scales is None:
            return getattr(resize.get_transform(scene.pixels), "new_h", height) / height
        jitter = resize.get_transform(scene.pixels[:1, :1]).new_h / self.scales.size
        return jitter * self.scales.factor_for(side, height, width)

    def _draw_layout(self, needed: np.ndarray) -> list[np.ndarray]:
        """One tile or four, as x, y, width, height. The first has room for `needed`."""
        side = self.size
        if max(needed) > _WHOLE_SQUARE * side:
            return [np.array([0, 0, side, side])]
        first = np.maximum(np.random.randint(side // 3, 2 * side // 3, 2), np.ceil(needed))
        across, down = (np.array([(0, cut), (cut, side - cut)], int) for cut in first)
        tiles = np.array([(x, y, w, h) for y, h in down for x, w in across])
        mirrored = np.random.rand(2) < 0.5
        tiles[:, :2] = np.where(mirrored, side - tiles[:, :2] - tiles[:, 2:], tiles[:, :2])
        return list(tiles)

    def _cut(self, scene: Scene, box: np.ndarray, factor: float, room: np.ndarray) -> Scene:
        """A part that holds `box`, or lies in it, and fits `room` when scaled by `factor`."""
        extent = np.clip(np.round(room / factor), 1, _size(scene)).astype(int)
        share = np.random.rand(2)
        start = share * box[:2] + (1 - share) * (box[2:] - extent)
        x, y = start = np.clip(start, 0, _size(scene) - extent).round().astype(int)
        size = np.clip(np.round(extent * factor), 1, room).astype(int)
        method = cv2.INTER_LINEAR if factor > 0.5 else cv2.INTER_AREA
        part = scene.pixels[y : y + extent[1], x : x + extent[0]]
        boxes = np.clip(scene.boxes - np.tile(start, 2), 0, np.tile(extent, 2))
        least = np.where(self._is_oversize(scene, factor), _NEARLY_WHOLE, self.min_visibility)
        visible = _areas(boxes) > least * _areas(scene.boxes)
        return Scene(
            cv2.resize(part, size.tolist(), interpolation=method),
            boxes[visible] * np.tile(size / extent, 2),
            scene.classes[visible],
        )

    def _is_oversize(self, scene: Scene, factor: float) -> np.ndarray:
        has_levels = self.scales is not None and len(self.scales.levels) > 1
        limit = self.scales.max_object if self.scales and has_levels else np.inf
        return (scene.boxes[:, 2:] - scene.boxes[:, :2]).max(1) * factor > limit


def _size(scene: Scene) -> np.ndarray:
    return np.array(scene.pixels.shape[1::-1])


def _areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2:] - boxes[:, :2]).prod(1)
