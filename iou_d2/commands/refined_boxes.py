"""A refiner's moves of a file's boxes: how they are made, ranked and shown."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from detectron2.structures import Instances
from tqdm import tqdm

from .. import page
from ..data.box_files import Entry, ImageBoxes
from ..data.images import WhiteLevels, encode_image, read_image
from ..data.loaders import attempt, prefetched
from ..data.mapper import as_planes
from ..drawing import close_up
from ..errors import UserError
from ..inference.refiner import ArrayInterface
from ..masks import Patch
from ..modeling.boxes import clip, iou
from ..modeling.zoom.judging import judge

# A box with more support than this may well be right, so it is never flagged.
_MOST_SUPPORT = 0.1
FLAG_ABOVE = 0.2
# A new mask that overlaps the given one less than this is of another object in the same box.
_SAME_OBJECT = 0.4


@dataclass
class Move:
    """Boxes are x1, y1, x2, y2."""

    image: Path
    entry: Entry
    image_size: tuple[int, int]
    masks: tuple[Patch | None, Patch | None]  # before and after
    label: int  # the model's class
    before: list[float]
    after: list[float]
    given_iou: float
    pred_iou: float
    overlap: float  # of the two boxes
    # Zoom's `Judgement` of the old box.
    support: float | None = None
    class_probs: torch.Tensor | None = None

    @property
    def looseness(self) -> float:
        """How far a sure proposal is from the box, and how much better it is judged to be.

        Distance alone would flag good labels of objects that the model finds hard.
        """
        return (self.pred_iou * (1 - self.overlap) + self.pred_iou - self.given_iou) / 2

    def is_flagged(self, above: float) -> bool:
        return self.looseness > above and (self.support or 0) < _MOST_SUPPORT

    def apply(self, adds_mask: bool = False) -> None:
        """Edits the entry. A mask that it has is always replaced.

        A label's box is that of its mask. A detection gets the box that `Predictor` would give.
        """
        mask, box = self.masks[1], sized(self.after)
        if mask is not None and self.entry.mask_form and (adds_mask or self.entry.mask):
            self.entry.reshape_to(mask, self.image_size, None if self.entry.score is None else box)
        else:
            self.entry.move_to(box)
        if "pred_iou" in self.entry.fields:  # it was of the old box
            self.entry.fields["pred_iou"] = round(self.pred_iou, 4)

    def row(self, rank: int) -> dict:
        names = ("looseness", "support", "overlap", "given_iou", "pred_iou")
        figures = {name: getattr(self, name) for name in names}
        rounded = {name: round(value, 4) for name, value in figures.items() if value is not None}
        return {"rank": rank} | place_of(self.image, self.entry) | rounded


def place_of(image: Path, entry: Entry | None) -> dict:
    """The fields by which a row of a list names its box."""
    if entry is None:
        return {"file_name": str(image)}
    keys = ("id", "image_id", "category_id")
    ids = {key: entry.fields[key] for key in keys if key in entry.fields}
    return {"file_name": str(image), "class": entry.name} | ids


def loosest_first(moves: Sequence[Move], flag_above: float = FLAG_ABOVE) -> list[Move]:
    """The flagged ones first, and otherwise by rising support, and then by falling looseness."""
    return sorted(
        moves,
        key=lambda move: (not move.is_flagged(flag_above), move.support or 0, -move.looseness),
    )


def corners(entries: list[Entry]) -> np.ndarray:
    boxes = np.reshape([entry.box for entry in entries], (-1, 4))
    return np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])


def sized(box: list[float]) -> list[float]:
    """x1, y1, x2, y2 -> x, y, width, height, to a thousandth of a pixel."""
    return [round(value, 3) for value in (box[0], box[1], box[2] - box[0], box[3] - box[1])]


def moves_of(path: Path, entries: list[Entry], refined: Instances) -> dict[int, Move]:
    """By their row in `refined`, the boxes that the refiner looked at.

    An entry that has a mask gets a move only if there is a new one of the same object.
    """
    rows = refined.given_rows.tolist() if refined.has("given_rows") else list(range(len(entries)))
    before, after = torch.from_numpy(corners(entries)[rows]), refined.pred_boxes.tensor
    overlaps = iou(before.float(), after)
    columns = (refined.pred_classes, before, after, refined.given_ious, refined.pred_ious, overlaps)
    values = list(zip(*(column.tolist() for column in columns), strict=True))
    size, moves = tuple(refined.image_size), {}
    for index in refined.moved.nonzero()[:, 0].tolist():
        entry = entries[rows[index]]
        old = Patch.of(entry.mask, size) if entry.mask else None
        new = refined.pred_masks.patches[index] if refined.has("pred_masks") else None
        new = new if new is not None and new.area else None
        if old is None or (new is not None and new.iou(old) >= _SAME_OBJECT):
            moves[index] = Move(path, entry, size, (old, new), *values[index])
    return moves


def judged(model: ArrayInterface, image: np.ndarray, moves: list[Move]) -> list[Move]:
    """The moves of one image, with zoom's judgement if the model has zoom."""
    zoom = getattr(model.model, "zoom", None)
    if zoom is None or not moves:
        return moves
    boxes = clip(torch.tensor([move.before for move in moves]), image.shape[:2])
    labels = torch.tensor([move.label for move in moves])
    judgement = judge(zoom, as_planes(image, model.input_format), boxes, labels)
    return [
        replace(move, support=float(support), class_probs=probs)
        for move, support, probs in zip(moves, *judgement, strict=True)
    ]


def movable_in(images: Sequence[ImageBoxes]) -> list[ImageBoxes]:
    """The images that have movable entries, with only those."""
    narrowed = (
        image._replace(entries=[entry for entry in image.entries if entry.movable])
        for image in images
    )
    return [image for image in narrowed if image.entries]


def read_all(
    images: Sequence[ImageBoxes], levels: WhiteLevels | None, failures: list[UserError]
) -> Iterator[tuple[ImageBoxes, np.ndarray]]:
    """An image that cannot be read goes to `failures`."""

    def read(image: ImageBoxes) -> np.ndarray | UserError:
        return attempt(partial(read_image, white_levels=levels), image.path)

    decoded = prefetched(read, images, lambda image: 3 * image.size[0] * image.size[1])
    for image in tqdm(images, "Refining", leave=False, mininterval=1):
        if isinstance(pixels := next(decoded), UserError):
            failures.append(pixels)
        else:
            yield image, pixels
        del pixels  # before the next is read


class _InImage(Protocol):
    @property
    def image(self) -> Path: ...


def by_image[T: _InImage](
    items: Sequence[T], levels: WhiteLevels | None
) -> Iterator[tuple[np.ndarray, list[T]]]:
    """Each image is read once."""
    grouped = defaultdict(list)
    for item in items:
        grouped[item.image].append(item)
    for path, own in grouped.items():
        yield read_image(path, levels), own


def drawn[T: _InImage](
    items: Sequence[T], levels: WhiteLevels | None, draw: Callable[[np.ndarray, T], np.ndarray]
) -> list[np.ndarray]:
    """A picture for each item. Only one image is held at a time."""
    tiles: dict[int, np.ndarray] = {}
    for image, own in by_image(items, levels):
        tiles |= {id(item): draw(image, item) for item in own}
        del image
    return [tiles[id(item)] for item in items]


def close_ups(
    moves: list[Move], levels: WhiteLevels | None, captions: list[str] | None = None
) -> list[np.ndarray]:
    texts = dict(zip(map(id, moves), captions or [], strict=False))

    def draw(image: np.ndarray, move: Move) -> np.ndarray:
        caption = texts.get(id(move), "")
        return close_up(image, move.before, move.after, caption=caption, masks=move.masks)

    return drawn(moves, levels, draw)


def cards_of(moves: list[Move], remarks: list[str], levels: WhiteLevels | None) -> str:
    """For a page: each old box beside the new one."""
    cards = []
    rows = zip(moves, remarks, close_ups(moves, levels), strict=True)
    for rank, (move, remark, tile) in enumerate(rows, 1):
        old, new = (list(map(round, sized(box))) for box in (move.before, move.after))
        caption = f"{rank}. {move.entry.name}, {remark}\n{move.image.name}\nold {old}\nnew {new}"
        cards.append(page.card(encode_image(tile), caption))
    return page.group("cards", cards)
