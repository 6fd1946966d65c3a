"""What `refine` and `audit` share: a refiner's moves of a file's boxes, and how they are ranked."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from detectron2.structures import Instances
from tqdm import tqdm

from ..data.box_files import Entry, ImageBoxes
from ..data.images import WhiteLevels, read_image
from ..data.loaders import attempt, prefetched
from ..data.mapper import as_planes
from ..drawing import close_up
from ..errors import UserError
from ..inference.refiner import Refiner
from ..masks import Patch
from ..modeling.boxes import clip, iou
from ..modeling.zoom.edge_agreement import edge_agreement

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
    support: float | None = None  # that the pixels give to the old box's edges; only zoom tells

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

    def row(self, rank: int) -> dict:
        """What both commands' lists say of it."""
        fields = self.entry.fields
        ids = {key: fields[key] for key in ("id", "image_id", "category_id") if key in fields}
        names = ("looseness", "support", "overlap", "given_iou", "pred_iou")
        figures = {name: getattr(self, name) for name in names}
        rounded = {name: round(value, 4) for name, value in figures.items() if value is not None}
        return (
            {"rank": rank, "file_name": str(self.image), "class": self.entry.name} | ids | rounded
        )


def loosest_first(moves: Sequence[Move], flag_above: float = FLAG_ABOVE) -> list[Move]:
    """The flagged ones first, and otherwise by rising support, and then by falling looseness."""
    return sorted(
        moves,
        key=lambda move: (not move.is_flagged(flag_above), move.support or 0, -move.looseness),
    )


def corners(entries: list[Entry]) -> np.ndarray:
    boxes = np.array([entry.box for entry in entries])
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


def with_support(refiner: Refiner, image: np.ndarray, moves: list[Move]) -> list[Move]:
    """For the moves of one image."""
    zoom = getattr(refiner.model, "zoom", None)
    if zoom is None or not moves:
        return moves
    boxes = clip(torch.tensor([move.before for move in moves]), image.shape[:2])
    labels = torch.tensor([move.label for move in moves])
    supports = edge_agreement(zoom, as_planes(image, refiner.input_format), boxes, labels).tolist()
    return [replace(move, support=value) for move, value in zip(moves, supports, strict=True)]


def images_with_boxes(
    images: Sequence[ImageBoxes], levels: WhiteLevels | None, failures: list[UserError]
) -> Iterator[tuple[Path, np.ndarray, list[Entry]]]:
    """Each image with its movable entries. One that cannot be read goes to `failures`."""
    work = [image for image in images if any(entry.movable for entry in image.entries)]

    def read(image: ImageBoxes) -> np.ndarray | UserError:
        return attempt(partial(read_image, white_levels=levels), image.path)

    decoded = prefetched(read, work, lambda image: 3 * image.size[0] * image.size[1])
    for path, _, entries in tqdm(work, "Refining", leave=False, mininterval=1):
        if isinstance(pixels := next(decoded), UserError):
            failures.append(pixels)
        else:
            yield path, pixels, [entry for entry in entries if entry.movable]
        del pixels  # before the next is read


def by_image(
    moves: Sequence[Move], levels: WhiteLevels | None
) -> Iterator[tuple[np.ndarray, list[Move]]]:
    """Each image is read once."""
    grouped = defaultdict(list)
    for move in moves:
        grouped[move.image].append(move)
    for path, own in grouped.items():
        yield read_image(path, levels), own


def close_ups(
    moves: list[Move], levels: WhiteLevels | None, captions: list[str] | None = None
) -> list[np.ndarray]:
    """One for each move. Only one image is held at a time."""
    texts, tiles = dict(zip(map(id, moves), captions or [], strict=False)), {}
    for image, own in by_image(moves, levels):
        for move in own:
            caption = texts.get(id(move), "")
            tiles[id(move)] = close_up(
                image, move.before, move.after, caption=caption, masks=move.masks
            )
        del image
    return [tiles[id(move)] for move in moves]
