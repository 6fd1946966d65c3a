"""Tightens the boxes in a file, and shows which were most likely loose."""

import logging
from collections import defaultdict
from pathlib import Path

from ..data.box_files import BoxFile, Entry
from ..data.dataset import Dataset, positions_among
from ..data.formats.coco import CocoLabels
from ..data.images import encode_image
from ..data.sources import labelled
from ..drawing import gallery
from ..errors import UserError
from ..evaluation.evaluator import HEADLINE
from ..evaluation.scoring import score
from ..inference.refiner import Refiner
from ..outputs import Outputs
from .refined_boxes import (
    Move,
    by_image,
    close_ups,
    corners,
    judged,
    loosest_first,
    movable_in,
    moves_of,
    read_all,
    sized,
)

logger = logging.getLogger(__name__)

# Results that score less are mostly no object at all, rather than a loose box around one.
_LISTED_SCORE = 0.5
# Support takes longer than refining, so it is measured for only this many times the listed boxes.
_SHORTLIST_FACTOR = 4


class Refinement:
    """`output` is a file for COCO boxes from one file, and otherwise a folder."""

    def __init__(self, boxes: BoxFile, output: Path, inputs: list[Path]) -> None:
        self.boxes, self.output = boxes, output
        self.is_file = len(boxes.parts) == 1 and isinstance(boxes.parts[0], CocoLabels)
        self.outputs = Outputs(output.parent if self.is_file else output, "refine", inputs)
        stem = output.with_name(f"{output.stem}.loose") if self.is_file else output / "loose"
        self.listing, self.picture = Path(f"{stem}.json"), Path(f"{stem}.jpg")
        files = self._files()
        if self.listing in files:  # the labels of an image that is called so
            self.listing = Path(f"{stem}.list.json")
        self.outputs.claim(self.listing, self.picture, *files)

    def _files(self) -> dict[Path, bytes]:
        return {
            self.output if self.is_file else self.output / name: content
            for name, content in self.boxes.files().items()
        }

    def run(
        self, refiner: Refiner, truth: Dataset | None, rescore: bool, listed: int
    ) -> list[UserError]:
        """Returns an error for each image that could not be read, whose boxes stay as they are."""
        entries = self.boxes.entries()
        names = [{"id": None, "name": name} for name in {entry.name for entry in entries}]
        if entries and set(positions_among(refiner.categories, names)) == {None}:
            raise UserError(f"no box is of the model's classes: {', '.join(refiner.class_names)}")
        if rescore and not all(
            entry.score is not None and 0 <= entry.score <= 1 for entry in entries
        ):
            raise UserError("--rescore needs a `score` from 0 to 1 on every box")
        before = truth and self._score(truth)
        failures: list[UserError] = []
        moves, duplicates = self._move(refiner, rescore, failures)
        self.boxes.remove(duplicates)
        for path, content in self._files().items():
            self.outputs.write(path, content)
        removed = f" and removed {len(duplicates)} duplicates" if rescore else ""
        logger.info(f"Refined {len(moves)} boxes{removed}: {self.output}")
        if left := len(entries) - len(moves) - len(duplicates):
            logger.warning(
                f"Left {left} as they were: crowds, rotated, thin or empty boxes, classes that "
                "the model lacks, and masks for which it gives no new one"
            )
        if not refiner.has_masks and any(entry.mask for entry in entries):
            logger.warning("To tighten masks, train the refiner on labels that have some")
        elif refiner.has_masks and not all(move.entry.mask_form for move in moves):
            logger.warning(
                "Some of the labels are in a form that cannot hold masks, and stay boxes"
            )
        if moves and listed:
            self._list_loosest(moves, refiner, listed)
        if truth and before:
            _compare(before, self._score(truth), truth.source)
        return failures

    def _move(
        self, refiner: Refiner, rescore: bool, failures: list[UserError]
    ) -> tuple[list[Move], list[Entry]]:
        """Edits the entries. Returns the moves, and the entries that proved to be duplicates."""
        moves: list[Move] = []
        duplicates: list[Entry] = []
        images = read_all(movable_in(self.boxes.images), refiner.white_levels, failures)
        for (path, _, entries), image in images:
            scores = [entry.score for entry in entries] if rescore else None
            result = refiner(image, corners(entries), [entry.name for entry in entries], scores)
            del image  # before the next is read
            if rescore:
                kept = set(result.given_rows.tolist())
                duplicates += [entry for row, entry in enumerate(entries) if row not in kept]
            for row, move in moves_of(path, entries, result).items():
                move.apply(adds_mask=True)
                move.entry.fields["pred_iou"] = round(move.pred_iou, 4)
                if rescore:
                    move.entry.fields["score"] = result.scores[row].item()
                moves.append(move)
        return moves, duplicates

    def _score(self, truth: Dataset) -> dict[str, float]:
        """Of the boxes as they now stand in the file."""
        names = sorted({entry.name for entry in self.boxes.entries()})
        positions = positions_among(
            truth.categories, [{"id": None, "name": name} for name in names]
        )
        labels = dict(zip(names, positions, strict=True))

        def as_result(entry: Entry) -> dict:
            return {
                "bbox": list(map(float, entry.fields["bbox"])) if entry.movable else entry.box,
                "score": 1.0 if entry.score is None else float(entry.fields["score"]),
                "category_id": labels[entry.name],
            }

        found: dict[Path, list[dict]] = defaultdict(list)
        for path, _, entries in self.boxes.images:
            found[path.resolve()] += [
                as_result(entry) for entry in entries if labels[entry.name] is not None
            ]
        paths = {
            record["file_name"]: Path(record["file_name"]).resolve() for record in truth.records
        }
        if strays := found.keys() - set(paths.values()):
            raise UserError(f"{min(strays)} has boxes, but is not in {truth.source}")
        truth = labelled(truth)
        return score(truth, [found[paths[item["file_name"]]] for item in truth.records]).summary()

    def _list_loosest(self, moves: list[Move], refiner: Refiner, count: int) -> None:
        confident = [
            move for move in moves if move.entry.score is None or move.entry.score >= _LISTED_SCORE
        ]
        shortlist = loosest_first(confident or moves)[: _SHORTLIST_FACTOR * count]
        supported = []
        for image, own in by_image(shortlist, refiner.white_levels):
            supported += judged(refiner, image, own)
            del image  # before the next is read
        loosest, rows, captions = loosest_first(supported)[:count], [], []
        logger.info(f"Most likely loose ({self.picture}):")
        for rank, move in enumerate(loosest, 1):
            rows.append(move.row(rank) | {"given_bbox": move.entry.box, "bbox": sized(move.after)})
            captions.append(f"{rank}: IoU {move.given_iou:.2f} to {move.pred_iou:.2f}")
            logger.info(f"  {captions[-1]}  {move.image.name} {list(map(round, move.entry.box))}")
        self.outputs.write_json(self.listing, rows)
        picture = gallery(close_ups(loosest, refiner.white_levels, captions), with_truth=False)
        self.outputs.write(self.picture, encode_image(picture), keep_earlier=False)


def _compare(before: dict[str, float], after: dict[str, float], source: str) -> None:
    logger.info(f"Against {source}:")
    for when, metrics in (("before", before), ("after", after)):
        logger.info(f"  {when:<7}" + "  ".join(f"{name} {metrics[name]:.2f}" for name in HEADLINE))
    if after["AP"] < before["AP"]:
        logger.warning(
            f"Refining made these boxes worse, by {before['AP'] - after['AP']:.2f} AP. "
            "Keep the originals."
        )
