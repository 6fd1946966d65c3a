"""Finds the loose boxes of a data set. No box is judged by a model that trained on it."""

import hashlib
import logging
from collections.abc import Sequence
from pathlib import Path

from .. import page
from ..config import load_config
from ..config.saving import config_text
from ..data.box_files import BoxFile
from ..data.dataset import Dataset
from ..data.formats.labels import Labels
from ..data.images import WhiteLevels, encode_image
from ..data.sources import merged, white_levels
from ..data.splitting import folds
from ..engine.training import train_once
from ..errors import UserError
from ..inference.refiner import Refiner
from ..outputs import Outputs
from .refined_boxes import (
    Move,
    close_ups,
    corners,
    images_with_boxes,
    loosest_first,
    moves_of,
    sized,
    with_support,
)

logger = logging.getLogger(__name__)

_FOLDS = 3


def audit(
    parts: list[Labels], output: Path, overrides: Sequence[str], *, flag_above: float, shown: int
) -> list[UserError]:
    """Writes audit.html, audit.json and corrected/. Returns an error for each unreadable image.

    `overrides` are for the trainings of box_refiner.py.
    """
    dataset, boxes = merged([part.checked() for part in parts]), BoxFile(parts)
    with_boxes = {
        record["file_name"]: record for record in dataset.records if record["annotations"]
    }
    dataset = dataset.with_records(list(with_boxes.values()))
    outputs = Outputs(output, "audit")
    report, listing, corrected = output / "audit.html", output / "audit.json", output / "corrected"
    outputs.claim(report, listing, *(corrected / name for name in boxes.files()))
    levels = white_levels(dataset)
    failures: list[UserError] = []
    moves = loosest_first(_judged(dataset, boxes, outputs, overrides, levels, failures), flag_above)

    flagged = [move for move in moves if move.is_flagged(flag_above)]
    for move in flagged:
        move.apply()
        if "pred_iou" in move.entry.fields:  # as `refine` left it, for the old box
            move.entry.fields["pred_iou"] = round(move.pred_iou, 4)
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
    outputs.write_json(listing, rows)
    total = len(boxes.entries())
    summary = f"{len(flagged)} of {total} boxes in {dataset.source} look loose."
    if total > len(moves):
        summary += (
            f" {total - len(moves)} could not be judged: crowds, rotated or thin "
            "boxes, and classes that too few of the images have."
        )
    outputs.write(report, _page(summary, moves[:shown], len(flagged), levels), keep_earlier=False)
    logger.info(f"\n{summary}\nThe worst are in {report}, and a corrected copy in {corrected}")
    return failures


def _judged(
    dataset: Dataset,
    boxes: BoxFile,
    outputs: Outputs,
    overrides: Sequence[str],
    levels: WhiteLevels,
    failures: list[UserError],
) -> list[Move]:
    if not any(entry.movable for entry in boxes.entries()):
        raise UserError(
            f"{dataset.source} has only crowds and rotated boxes, which are not audited"
        )
    parts = folds(dataset, _FOLDS) if dataset.records else []
    if len(parts) < 2:
        raise UserError(
            f"an audit needs at least two different images with boxes in {dataset.source}"
        )
    moves = []
    for number, judged in enumerate(parts, 1):
        taught = [record for part in parts if part is not judged for record in part]
        logger.info(
            f"\nModel {number} of {len(parts)} learns from {len(taught)} images "
            f"and judges the other {len(judged)}"
        )
        refiner = _trained(dataset.with_records(taught), outputs, overrides, levels)
        paths = {Path(record["file_name"]) for record in judged}
        images = [image for image in boxes.images if image.path in paths]
        for path, image, entries in images_with_boxes(images, levels, failures):
            refined = refiner(image, corners(entries), [entry.name for entry in entries])
            moves += with_support(refiner, image, list(moves_of(path, entries, refined).values()))
            del image  # before the next is read
    return moves


def _trained(
    dataset: Dataset, outputs: Outputs, overrides: Sequence[str], levels: WhiteLevels
) -> Refiner:
    """A model is named after its data and settings, so a repeated audit finds it or resumes it."""
    recipe = config_text(load_config("box_refiner.py", "", overrides))
    key = hashlib.sha256(repr((dataset.fingerprint(with_pixels=True), recipe)).encode()).hexdigest()
    folder = outputs.folder / "models" / key[:12]
    outputs.write_json(labels := folder.with_suffix(".json"), _as_coco(dataset))
    settings = ["train.log_period=200", f"data.white_levels={dict(levels) or None}", *overrides]
    settings += [f"data.train_json={labels}", f"train.output_dir={folder}"]
    train_once(load_config("box_refiner.py", "", settings))
    return Refiner(
        folder, overrides=[setting for setting in overrides if setting.startswith("train.device")]
    )


def _as_coco(dataset: Dataset) -> dict:
    images, annotations = [], []
    for number, record in enumerate(dataset.records):
        images.append({"id": number, "file_name": str(Path(record["file_name"]).absolute())})
        for annotation in record["annotations"]:
            names = annotation.keys() & {"bbox", "category_id", "iscrowd", "segmentation"}
            fields = {name: annotation[name] for name in sorted(names)}
            annotations.append({"image_id": number} | fields)
    categories = [category | {"id": number} for number, category in enumerate(dataset.categories)]
    return {"images": images, "annotations": annotations, "categories": categories}


def _page(summary: str, worst: list[Move], flagged: int, levels: WhiteLevels) -> bytes:
    cards = []
    for rank, (move, tile) in enumerate(zip(worst, close_ups(worst, levels), strict=True), 1):
        old, new = (list(map(round, sized(box))) for box in (move.before, move.after))
        state = "corrected" if rank <= flagged else "left as it is"
        caption = (
            f"{rank}. {move.entry.name}, {state}\n{move.image.name}\nold {old}\nproposed {new}"
        )
        cards.append(page.card(encode_image(tile), caption))
    advice = (
        "Orange is the label and blue the proposal. Boxes are x, y, width, height. Where objects "
        "overlap, a proposal can jump to a neighbour, so look before you use the corrected copy."
    )
    worst_first = page.section(f"The {len(worst)} loosest", advice, page.group("cards", cards))
    return page.document(
        "Label audit", [page.group("verdict", [page.text("p", summary)]), worst_first]
    )
