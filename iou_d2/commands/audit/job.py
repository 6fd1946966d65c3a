"""Trains a model for each fold, has it judge that fold, and writes what they found."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from ...data.box_files import BoxFile, Entry, ImageBoxes
from ...data.dataset import Dataset
from ...data.formats.labels import Labels
from ...data.sources import white_levels
from ...data.splitting import folds
from ...errors import UserError
from ...inference.predictor import Predictor
from ...inference.refiner import ArrayInterface
from ...outputs import Outputs
from ..own_models import OwnModels, as_one_set
from ..refined_boxes import corners, judged, loosest_first, moves_of, read_all, sized
from .findings import Findings
from .suspects import missing_objects, wrong_classes

logger = logging.getLogger(__name__)

_FOLDS = 3
_FILES = ("audit.html", "audit.json", "wrong_classes.json", "missing.json")


def audit(
    parts: list[Labels],
    output: Path,
    config: str,
    overrides: Sequence[str],
    *,
    flag_above: float,
    shown: int,
) -> list[UserError]:
    """`config` and `overrides` are for training. Returns an error for each unreadable image."""
    dataset, boxes = as_one_set(parts), BoxFile(parts)
    outputs, corrected = Outputs(output, "audit"), output / "corrected"
    report, loose_file, classes_file, missing_file = own = [output / name for name in _FILES]
    outputs.claim(*own, *(corrected / name for name in boxes.files()))
    models = OwnModels(config, overrides, outputs, white_levels(dataset))
    failures: list[UserError] = []
    findings = _out_of_fold(dataset, boxes, models, failures)

    findings.moves = moves = loosest_first(findings.moves, flag_above)
    flagged = [move for move in moves if move.is_flagged(flag_above)]
    for move in flagged:
        move.apply()
    for name, content in boxes.files().items():
        # It follows from audit.json. Earlier copies among the labels would be taken for labels.
        outputs.write(corrected / name, content, keep_earlier=False)
    rows = [
        move.row(rank)
        | {
            "flagged": rank <= len(flagged),
            "bbox": move.entry.box,
            "proposed_bbox": sized(move.after),
        }
        for rank, move in enumerate(moves, 1)
    ]
    outputs.write_json(loose_file, rows)
    for path, suspects in (
        (classes_file, findings.wrong_classes),
        (missing_file, findings.missing),
    ):
        if suspects is not None:
            suspects.sort(key=lambda suspect: -suspect.belief)
            outputs.write_json(path, [one.row(rank) for rank, one in enumerate(suspects, 1)])
    summary = findings.summary(dataset.source, len(boxes.entries()), len(flagged))
    content = findings.page(summary, shown, len(flagged), models.levels)
    outputs.write(report, content, keep_earlier=False)
    places = f"The worst are in {report}, and a copy with tighter boxes in {corrected}"
    logger.info("\n".join(["", *summary, places]))
    return failures


def _out_of_fold(
    dataset: Dataset, boxes: BoxFile, models: OwnModels, failures: list[UserError]
) -> Findings:
    if not any(entry.movable for entry in boxes.entries()):
        raise UserError(
            f"{dataset.source} has only crowds and rotated boxes, which are not audited"
        )
    parts = folds(dataset, _FOLDS)
    if sum(any(record["annotations"] for record in part) for part in parts) < 2:
        raise UserError(
            f"an audit needs at least two different images with boxes in {dataset.source}"
        )
    findings, entries = Findings(), defaultdict[Path, list[Entry]](list)
    for image in boxes.images:
        entries[image.path] += image.entries
    for number, part in enumerate(parts, 1):
        taught = [record for other in parts if other is not part for record in other]
        logger.info(
            f"\nModel {number} of {len(parts)} learns from {len(taught)} images "
            f"and judges the other {len(part)}"
        )
        model = models.trained_on(dataset.with_records(taught))
        sizes = {Path(item["file_name"]): (item["height"], item["width"]) for item in part}
        images = [ImageBoxes(path, size, entries[path]) for path, size in sizes.items()]
        _judge(model, images, findings, failures)
    return findings


def _judge(
    model: ArrayInterface, images: list[ImageBoxes], findings: Findings, failures: list[UserError]
) -> None:
    for (path, _, entries), image in read_all(images, model.white_levels, failures):
        found = None
        if isinstance(model, Predictor):
            found = model(image)["instances"].to("cpu")
            findings.missing = findings.missing or []
            findings.missing += missing_objects(path, found, entries, model.class_names)
        if movable := [entry for entry in entries if entry.movable]:
            refined = model.refine(image, corners(movable), [entry.name for entry in movable])
            moves = judged(model, image, list(moves_of(path, movable, refined).values()))
            findings.moves += moves
            findings.wrong_classes += wrong_classes(moves, found, model.class_names)
        del image  # before the next is read
