"""Tightens the boxes in a file, and shows which were most likely loose."""

import logging
from pathlib import Path

from ..data.box_files import BoxFile, Entry
from ..data.dataset import Dataset, positions_among
from ..data.formats.coco import CocoLabels
from ..data.images import encode_image
from ..drawing import gallery
from ..errors import UserError
from ..evaluation.evaluator import HEADLINE
from ..evaluation.scoring import score
from ..inference.predictor import Predictor
from ..inference.refiner import Refiner
from ..outputs import Outputs
from .refined_boxes import Move, close_ups, corners, images_with_boxes, moves_of, sized

logger = logging.getLogger(__name__)

# Results that score less are mostly no object at all, rather than a loose box around one.
_LISTED_SCORE = 0.5


class Refinement:
    """`output` is a file for COCO boxes from one file, and otherwise a folder."""

    def __init__(self, boxes: BoxFile, output: Path, inputs: list[Path]) -> None:
        self.boxes, self.output = boxes, output
        self.is_file = len(boxes.parts) == 1 and isinstance(boxes.parts[0], CocoLabels)
        self.outputs = Outputs(output.parent if self.is_file else output, "refine", inputs)
        stem = output.with_name(f"{output.stem}.loose") if self.is_file else output / "loose"
        self.listing, self.picture = (stem.with_name(stem.name + x) for x in (".json", ".jpg"))
        self.outputs.claim(self.listing, self.picture, *self._files())

    def _files(self) -> dict[Path, bytes]:
        return {
            self.output if self.is_file else self.output / k: x
            for k, x in self.boxes.files().items()
        }

    def run(
        self, refiner: Predictor | Refiner, truth: Dataset | None, rescore: bool, listed: int
    ) -> list[UserError]:
        """Returns an error for each image that could not be read, whose boxes stay as they are."""
        entries = self.boxes.entries()
        if entries and not {x.name for x in entries} & set(refiner.class_names):
            raise UserError(f"no box is of the model's classes: {', '.join(refiner.class_names)}")
        if rescore and not all(x.score is not None and 0 <= x.score <= 1 for x in entries):
            raise UserError("--rescore needs a `score` from 0 to 1 on every box")
        before = truth and self._score(truth, [])
        moves: list[Move] = []
        dropped: list[Entry] = []
        failures: list[UserError] = []
        for path, image, movable in images_with_boxes(
            self.boxes, self.boxes.by_image, refiner.white_levels, failures
        ):
            given, scores = corners(movable), [x.score for x in movable] if rescore else None
            result = refiner.refine(image, given, [x.name for x in movable], scores)
            del image  # before the next is read
            rows = result.given_rows.tolist() if rescore else range(len(movable))
            dropped += [movable[k] for k in set(range(len(movable))) - set(rows)]
            for k, move in moves_of(path, movable, result).items():
                move.entry.fields.update(bbox=sized(move.after), pred_iou=round(move.pred_iou, 4))
                move.entry.fields.update({"score": result.scores[k].item()} if rescore else {})
                moves.append(move)
        self.boxes.remove(dropped)
        for path, content in self._files().items():
            self.outputs.write(path, content)
        removed = f" and removed {len(dropped)} duplicates" * rescore
        logger.info(f"Refined {len(moves)} boxes{removed}: {self.output}")
        if left := len(entries) - len(moves) - len(dropped):
            logger.warning(
                f"Left {left} as they were: crowds, polygons, rotated, thin or empty boxes, and "
                "classes that the model lacks"
            )
        confident = [x for x in moves if x.entry.score is None or x.entry.score >= _LISTED_SCORE]
        if loosest := sorted(confident or moves, key=lambda x: x.given_iou)[:listed]:
            self._list_loosest(loosest, refiner)
        if truth and before:
            _compare(before, self._score(truth, dropped), truth.source)
        return failures

    def _score(self, truth: Dataset, dropped: list[Entry]) -> dict[str, float]:
        """Of the boxes as they now stand in the file."""
        gone = {id(x.fields) for x in dropped}
        names = sorted({x.name for x in self.boxes.entries()})
        labels = dict(
            zip(
                names,
                positions_among(truth.categories, [{"id": None, "name": x} for x in names]),
                strict=True,
            )
        )
        by_image = {path.resolve(): entries for path, entries in self.boxes.by_image.items()}
        results = [
            [
                {
                    "bbox": [float(v) for v in x.fields["bbox"]] if x.movable else x.box,
                    "score": 1.0 if x.score is None else float(x.fields["score"]),
                    "category_id": labels[x.name],
                }
                for x in by_image.pop(Path(record["file_name"]).resolve(), [])
                if id(x.fields) not in gone and labels[x.name] is not None
            ]
            for record in truth.records
        ]
        if by_image:
            raise UserError(f"{next(iter(by_image))} has boxes, but is not in {truth.source}")
        return score(truth, results).summary()

    def _list_loosest(self, moves: list[Move], refiner: Predictor | Refiner) -> None:
        rows, captions = [], []
        logger.info(
            f"Most likely loose, by the IoU predicted for the box as given ({self.picture}):"
        )
        for rank, move in enumerate(moves, 1):
            fields = move.entry.fields
            ids = {key: fields[key] for key in ("id", "image_id", "category_id") if key in fields}
            given = {"given_bbox": move.entry.box, "given_iou": round(move.given_iou, 4)}
            refined = {"bbox": fields["bbox"], "pred_iou": fields["pred_iou"]}
            rows.append({"rank": rank, "file_name": str(move.image), **ids, **given, **refined})
            caption = f"{rank}: IoU {move.given_iou:.2f} to {move.pred_iou:.2f}"
            captions.append(caption)
            logger.info(f"  {caption}  {move.image.name} {[round(x) for x in move.entry.box]}")
        self.outputs.write_json(self.listing, rows)
        tiles = close_ups(moves, refiner.white_levels, captions)
        self.outputs.write(
            self.picture, encode_image(gallery(tiles, with_truth=False)), keep_earlier=False
        )


def _compare(before: dict[str, float], after: dict[str, float], source: str) -> None:
    logger.info(f"Against {source}:")
    for name, metrics in (("before", before), ("after", after)):
        logger.info(f"  {name:<7}" + "  ".join(f"{x} {metrics[x]:.2f}" for x in HEADLINE))
    if after["AP"] < before["AP"]:
        logger.warning(
            f"Refining made these boxes worse, by {before['AP'] - after['AP']:.2f} AP. "
            "Keep the originals."
        )
