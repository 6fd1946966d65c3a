"""Tightens a data set in which every box may be loose, with no clean labels to learn from.

A network cannot predict a label's chance error from the pixels, so it learns the mean of such
labels, which is the true edge. That holds while it trains too briefly to memorise them, and on
boxes that are loosened too far to give the label away. Each later round learns from the boxes of
the round before, and so trusts the pixels more.
"""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import page
from ..data.box_files import BoxFile
from ..data.dataset import Dataset
from ..data.formats.labels import Labels
from ..data.sources import white_levels
from ..errors import UserError
from ..inference.refiner import ArrayInterface
from ..modeling.boxes import clip, iou, sides
from ..outputs import Outputs
from .own_models import OwnModels, as_one_set
from .refined_boxes import Move, cards_of, corners, movable_in, moves_of, place_of, read_all, sized

logger = logging.getLogger(__name__)

_ROUNDS = 3
# How often a round shows each object, within these bounds on its steps.
_SHOWINGS, _CROPS_A_STEP, _STEPS = 4.5, 32, (150, 600)
_CLEAN_STEPS = (40, 300)
_SETTINGS = (
    "model.zoom.lessons.noise=[0.12,0.2]",
    "model.zoom.lessons.negative_fraction=0",
    "lr_multiplier.warmup_iters=25",
)
_NOISY = "model.zoom.lessons.label_noise=0.2"
# Each estimate is the mean over starts that lie about this far from the label, in box sides.
_START_SPREAD = 0.08
# The model is less sure of an object's extent than of its place, so a label keeps some of its size.
_SIZE_KEPT = 0.25
# So many boxes tell the labels' mean error about as well as the model's own drift is known.
_DRIFT_BOXES = 100
# Tight labels of hard objects differ from the model by less than this in the median, in box sides.
_LOOSE = 0.055


class _Look(NamedTuple):
    """How a round's boxes are found: from so many pairs of opposite starts, moved so often."""

    pairs: int
    passes: int


# The first model has learnt to believe a given box, so one pass would not leave it far enough.
_FIRST_LOOK, _LATER_LOOK, _LAST_LOOK = _Look(1, 2), _Look(1, 1), _Look(2, 1)


def tighten(
    parts: list[Labels],
    output: Path,
    overrides: Sequence[str],
    *,
    clean: Dataset | None,
    anyway: bool,
    shown: int,
) -> list[UserError]:
    """`overrides` are for box_refiner.py. Returns an error for each unreadable image."""
    dataset, boxes = as_one_set(parts), BoxFile(parts)
    clean = clean and clean.with_classes(dataset.categories)
    if not movable_in(boxes.images):
        raise UserError(f"{dataset.source} has no boxes to tighten, crowds and rotated ones aside")
    outputs, copy = Outputs(output, "tighten"), output / "tightened"
    report, listing = output / "tighten.html", output / "tighten.json"
    outputs.claim(report, listing, *(copy / name for name in boxes.files()))
    models = OwnModels("box_refiner.py", overrides, outputs, white_levels(dataset))
    failures: list[UserError] = []

    logger.info(f"\nRound 1 of {_ROUNDS}")
    model = _trained(models, dataset, None, _STEPS, _NOISY)
    moves = _estimates(model, boxes, _FIRST_LOOK, failures)
    distance = float(_shifts(moves)[1].abs().median()) if moves else 0
    summary = (
        f"In {dataset.source}, an edge is typically {distance:.1%} of a side from the model's."
    )
    if not moves or (distance < _LOOSE and not (anyway or clean)):
        moves = []
        summary += (
            " Tight labels can differ as much, so none is changed. `audit` finds single loose "
            "ones, and --anyway moves them all."
        )
    else:
        for number in range(2, _ROUNDS + 1):
            logger.info(f"\nRound {number} of {_ROUNDS}")
            model = _trained(models, _relabelled(dataset, _tempered(moves)), model, _STEPS, _NOISY)
            if number == _ROUNDS and clean:
                logger.info(f"\nLearning from {clean.source}")
                masks = f"model.zoom.network.masks={model.has_masks}"
                model = _trained(models, clean, model, _CLEAN_STEPS, masks)
            moves = _estimates(model, boxes, _LATER_LOOK if number < _ROUNDS else _LAST_LOOK, [])
        moves = _tempered(moves, trusts_mean=bool(clean))
        summary += f" {len(moves)} of its {len(boxes.entries())} boxes have moved."

    moves.sort(key=lambda move: move.overlap)
    for move in moves:
        move.apply()
    for name, content in boxes.files().items():
        outputs.write(copy / name, content, keep_earlier=False)
    outputs.write_json(listing, list(map(_row, moves)))
    outputs.write(report, _page(summary, moves, shown, models), keep_earlier=False)
    logger.info(f"\n{summary}\nThe labels are in {copy}, and {report} shows old beside new")
    return failures


def _trained(
    models: OwnModels,
    dataset: Dataset,
    start: ArrayInterface | None,
    bounds: tuple[int, int],
    *settings: str,
) -> ArrayInterface:
    steps = int(np.clip(_SHOWINGS * len(dataset.objects()) / _CROPS_A_STEP, *bounds))
    return models.trained_on(dataset, *_SETTINGS, f"train.max_iter={steps}", *settings, start=start)


def _estimates(
    model: ArrayInterface, boxes: BoxFile, look: _Look, failures: list[UserError]
) -> list[Move]:
    """Always from the given labels, so that their evidence is never lost."""
    moves, generator = list[Move](), torch.Generator().manual_seed(0)
    for (path, _, entries), image in read_all(
        movable_in(boxes.images), model.white_levels, failures
    ):
        given, names = torch.from_numpy(corners(entries)).float(), [x.name for x in entries]
        shifts = torch.randn(look.pairs, *given.shape, generator=generator).clamp(-2, 2)
        starts = given + _START_SPREAD * torch.cat([shifts, -shifts]) * sides(given)
        ends = starts.flatten(0, 1)
        for _ in range(look.passes):
            refined = model.refine(image, ends, names * len(starts))
            ends = refined.pred_boxes.tensor
        first = refined[: len(entries)]
        first.moved = refined.moved.view(len(starts), -1).all(0)
        first.pred_boxes.tensor = ends.view_as(starts).mean(0)
        moves += moves_of(path, entries, first).values()
        del image  # before the next is read
    return moves


def _shifts(moves: list[Move]) -> tuple[Tensor, Tensor]:
    """The new boxes, and how far each old edge is from them, in their sides."""
    before, after = (
        torch.tensor([(move.before, move.after) for move in moves]).view(-1, 2, 4).unbind(1)
    )
    return after, (before - after) / sides(after)


def _tempered(moves: list[Move], trusts_mean: bool = False) -> list[Move]:
    """Labels are right on average, so any shift that all boxes share is the model's own drift."""
    after, shifts = _shifts(moves)
    shared = shifts.sum(0) / (len(moves) + _DRIFT_BOXES)
    growth = (shifts - shared)[:, 2:] - (shifts - shared)[:, :2]
    kept = _SIZE_KEPT * torch.cat([-growth, growth], 1) / 2
    after = after + (kept if trusts_mean else kept + shared) * sides(after)
    tempered = []
    for move, box in zip(moves, after, strict=True):
        box = clip(box, move.image_size)
        overlap = float(iou(box, torch.tensor(move.before)))
        tempered.append(replace(move, after=box.tolist(), overlap=overlap))
    return tempered


def _relabelled(dataset: Dataset, moves: list[Move]) -> Dataset:
    """With the moved boxes alone, and the masks that they were given with."""
    annotations = defaultdict(list)
    for move in moves:
        mask = {"segmentation": move.entry.mask} if move.entry.mask else {}
        fields = {"bbox": sized(move.after), "category_id": move.label, "iscrowd": 0}
        annotations[move.image].append(fields | mask)
    return dataset.with_records(
        [{"file_name": str(path), "annotations": own} for path, own in annotations.items()]
    )


def _row(move: Move) -> dict:
    boxes = {"given_bbox": move.entry.box, "bbox": move.entry.fields["bbox"]}
    return place_of(move.image, move.entry) | boxes | {"overlap": round(move.overlap, 4)}


def _page(summary: str, moves: list[Move], shown: int, models: OwnModels) -> bytes:
    """`moves` have the furthest first."""
    parts = [page.group("verdict", [page.text("p", summary)])]
    if chosen := moves[:: max(1, len(moves) // shown)][:shown]:
        remarks = [f"old and new have an IoU of {move.overlap:.2f}" for move in chosen]
        advice = (
            "Orange is the old box and blue the new one. These are evenly spread from the box that "
            "moved furthest to the one that moved least."
        )
        parts.append(
            page.section("Old beside new", advice, cards_of(chosen, remarks, models.levels))
        )
    return page.document("Tightened labels", parts)
