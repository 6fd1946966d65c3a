"""Finds the loose boxes of a data set. No box is judged by a model that trained on it."""

import hashlib
import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from .. import page
from ..config import load_config
from ..config.saving import config_text
from ..data.box_files import BoxFile
from ..data.dataset import Dataset
from ..data.formats.labels import Labels
from ..data.images import WhiteLevels, encode_image
from ..data.mapper import as_planes
from ..data.sources import merged, white_levels
from ..data.splitting import hold_out
from ..engine.run_folder import RunFolder
from ..engine.training import run_training
from ..errors import UserError
from ..inference.refiner import Refiner
from ..modeling.boxes import clip, iou
from ..modeling.zoom.edge_agreement import edge_agreement
from ..outputs import Outputs
from .refined_boxes import Move, close_ups, corners, images_with_boxes, moves_of, sized

logger = logging.getLogger(__name__)

# A label with more support than this may well be right, so it is never replaced.
_MOST_SUPPORT = 0.1
_FOLDS = 3


@dataclass
class Finding:
    move: Move
    overlap: float  # of the old box with the proposed one
    looseness: float  # what the proposal should gain
    support: float  # that the pixels give to the old box's edges


def audit(
    parts: list[Labels], output: Path, overrides: Sequence[str], *, flag_above: float, shown: int
) -> list[UserError]:
    """Writes audit.html, audit.json and corrected/. Returns an error for each unreadable image."""
    dataset, boxes = merged([x.checked() for x in parts]), BoxFile(parts)
    dataset = dataset.with_records(
        list({x["file_name"]: x for x in dataset.records if x["annotations"]}.values())
    )
    outputs = Outputs(output, "audit")
    report, listing = output / "audit.html", output / "audit.json"
    outputs.claim(report, listing, *(output / "corrected" / x for x in boxes.files()))
    folds = _folds(dataset)
    levels = white_levels(dataset)

    findings: list[Finding] = []
    failures: list[UserError] = []
    for k, judged in enumerate(folds, 1):
        taught = [x for fold in folds if fold is not judged for x in fold]
        logger.info(
            f"\nModel {k} of {len(folds)} learns from {len(taught)} images "
            f"and judges the other {len(judged)}"
        )
        refiner = _trained(dataset.with_records(taught), outputs, overrides, levels)
        paths = [Path(x["file_name"]) for x in judged]
        for path, image, entries in images_with_boxes(boxes, paths, levels, failures):
            findings += _judge(refiner, path, image, entries)
            del image  # before the next is read

    def is_flagged(finding: Finding) -> bool:
        return finding.looseness > flag_above and finding.support < _MOST_SUPPORT

    findings.sort(key=lambda x: (not is_flagged(x), x.support))
    flagged = list(filter(is_flagged, findings))
    for finding in flagged:
        fields, box = finding.move.entry.fields, sized(finding.move.after)
        if fields.get("area") and not fields.get("segmentation"):  # it was the box's own
            fields["area"] = round(box[2] * box[3], 3)
        fields["bbox"] = box
    for name, content in boxes.files().items():
        outputs.write(output / "corrected" / name, content)
    outputs.write_json(listing, [_row(x, k, k <= len(flagged)) for k, x in enumerate(findings, 1)])
    total = len(boxes.entries())
    summary = f"{len(flagged)} of {total} boxes in {dataset.source} look loose."
    if total > len(findings):
        summary += (
            f" {total - len(findings)} could not be judged: crowds, polygons, rotated or thin "
            "boxes, and classes that too few of the images have."
        )
    outputs.write(
        report, _page(summary, findings[:shown], len(flagged), levels), keep_earlier=False
    )
    logger.info(
        f"\n{summary}\nThe worst are in {report}, and a corrected copy in {output / 'corrected'}"
    )
    return failures


def _folds(dataset: Dataset) -> list[list[dict]]:
    """At least two parts, with all copies of a photograph in the same one."""
    folds, rest = [], dataset.records
    for wanted in range(min(_FOLDS, len(rest)), 1, -1):
        held = hold_out(dataset.with_records(rest), max(1, len(rest) // wanted), seed=0)
        if held:
            folds.append([x for k, x in enumerate(rest) if k in held])
            rest = [x for k, x in enumerate(rest) if k not in held]
    if not folds:
        raise UserError(
            f"an audit needs at least two different images with boxes in {dataset.source}"
        )
    return [*folds, rest]


def _trained(
    dataset: Dataset, outputs: Outputs, overrides: Sequence[str], levels: WhiteLevels
) -> Refiner:
    """A model is named after its data and settings, so a repeated audit finds it or resumes it."""
    recipe = config_text(load_config("box_refiner.py", "", overrides))
    key = hashlib.sha256(repr((dataset.fingerprint(with_pixels=True), recipe)).encode()).hexdigest()
    folder = RunFolder(outputs.folder / "models" / key[:12])
    if not folder.final.exists():
        content = {
            "images": [
                {"id": k, "file_name": str(Path(x["file_name"]).absolute())}
                for k, x in enumerate(dataset.records)
            ],
            "annotations": [
                {"image_id": k} | {name: x[name] for name in ("bbox", "category_id", "iscrowd")}
                for k, record in enumerate(dataset.records)
                for x in record["annotations"]
            ],
            "categories": [x | {"id": k} for k, x in enumerate(dataset.categories)],
        }
        outputs.write(labels := folder.path.with_suffix(".json"), json.dumps(content).encode())
        settings = [
            "train.log_period=200",
            *overrides,
            f"data.train_json={labels}",
            f"train.output_dir={folder.path}",
        ]
        cfg = load_config("box_refiner.py", "", settings)
        cfg.data.white_levels = dict(levels) or None
        run_training(cfg, resume=bool(folder.weight_files()))
    return Refiner(folder.path, overrides=[x for x in overrides if x.startswith("train.device")])


def _judge(refiner: Refiner, path: Path, image: np.ndarray, entries: list) -> list[Finding]:
    given = torch.from_numpy(corners(entries)).float()
    seen = refiner(image, given, [x.name for x in entries])
    if not (moves := moves_of(path, entries, seen)):
        return []
    given, seen = given[seen.moved], seen[seen.moved]
    overlaps = iou(given, seen.pred_boxes.tensor)
    # How far a sure proposal is from the label, and how much better it is judged to be. Distance
    # alone would flag good labels of objects that the model finds hard.
    looseness = (seen.pred_ious * (1 - overlaps) + seen.pred_ious - seen.given_ious) / 2
    planes, inside = as_planes(image, refiner.input_format), clip(given, image.shape[:2])
    support = edge_agreement(refiner.model.zoom, planes, inside, seen.pred_classes)
    columns = (x.tolist() for x in (overlaps, looseness, support))
    return [Finding(*x) for x in zip(moves.values(), *columns, strict=True)]


def _row(finding: Finding, rank: int, flagged: bool) -> dict:
    move = finding.move
    ids = {key: move.entry.fields[key] for key in ("id", "image_id") if key in move.entry.fields}
    figures = {
        "looseness": finding.looseness,
        "support": finding.support,
        "overlap": finding.overlap,
        "given_iou": move.given_iou,
        "pred_iou": move.pred_iou,
    }
    return {
        "rank": rank, "flagged": flagged, "file_name": str(move.image), "class": move.entry.name,
        **ids, "bbox": move.entry.box, "proposed_bbox": sized(move.after),
        **{name: round(x, 4) for name, x in figures.items()},
    }  # fmt: skip


def _page(summary: str, worst: list[Finding], flagged: int, levels: WhiteLevels) -> bytes:
    cards, moves = [], [x.move for x in worst]
    for rank, (move, tile) in enumerate(zip(moves, close_ups(moves, levels), strict=True), 1):
        old, new = ([round(v) for v in sized(box)] for box in (move.before, move.after))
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
