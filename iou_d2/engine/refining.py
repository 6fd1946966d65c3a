"""Tightens the boxes in a file, and shows which were most likely loose."""

import logging
from pathlib import Path
from typing import NamedTuple

import numpy as np
from detectron2.structures import BoxMode
from tqdm import tqdm

from ..data.box_files import BoxFile, Entry
from ..data.images import read_image, write_image
from ..data.loaders import prefetched
from ..drawing import close_up, gallery
from ..errors import UserError
from ..files import write_json
from .predictor import Predictor

logger = logging.getLogger(__name__)

# Results that score less are mostly no object at all, rather than a loose box around one.
_LISTED_SCORE = 0.5


class _Change(NamedTuple):
    given_iou: float
    image: Path
    entry: Entry
    before: list[float]
    after: list[float]


def companions(output: Path) -> tuple[Path, Path]:
    """Where the list of loose boxes and its picture go."""
    stem = f"{output.stem}.loose"
    return output.with_name(f"{stem}.json"), output.with_name(f"{stem}.jpg")


def refine_file(predictor: Predictor, boxes: BoxFile, output: Path, listed: int) -> None:
    """Writes `boxes` with a new `bbox` and `pred_iou`, and the `listed` loosest beside it."""
    changes, total = [], sum(map(len, boxes.by_image.values()))
    work = {
        path: known
        for path, entries in boxes.by_image.items()
        if (known := [x for x in entries if x.label is not None])
    }
    if total and not work:
        raise UserError(f"no box is of the model's classes: {', '.join(predictor.class_names)}")
    images = tqdm(prefetched(read_image, work), "Refining", len(work), leave=False, mininterval=1)
    for (path, entries), image in zip(work.items(), images, strict=True):
        given = BoxMode.convert(
            np.array([x.box for x in entries]), BoxMode.XYWH_ABS, BoxMode.XYXY_ABS
        )
        refined = predictor.refine(image, given, [x.label for x in entries])
        columns = (refined.pred_boxes.tensor, refined.pred_ious, refined.given_ious, given)
        for entry, after, iou, given_iou, before in zip(
            entries, *(x.tolist() for x in columns), strict=True
        ):
            if iou or given_iou:
                box = BoxMode.convert(after, BoxMode.XYXY_ABS, BoxMode.XYWH_ABS)
                entry.fields.update(bbox=[round(x, 3) for x in box], pred_iou=round(iou, 4))
                changes.append(_Change(given_iou, path, entry, before, after))
    write_json(output, boxes.content)
    logger.info(f"Refined {len(changes)} boxes: {output}")
    if len(changes) < total:
        logger.warning(
            f"Left {total - len(changes)} as they were: crowds, empty boxes, and classes that the "
            "model lacks"
        )
    confident = [x for x in changes if float(x.entry.fields.get("score", 1)) >= _LISTED_SCORE]
    if loosest := sorted(confident or changes, key=lambda x: x.given_iou)[:listed]:
        _list_loosest(loosest, *companions(output))


def _list_loosest(changes: list[_Change], listing: Path, picture: Path) -> None:
    rows, tiles = [], []
    logger.info(f"Most likely loose, by the IoU predicted for the box as given ({picture}):")
    for rank, change in enumerate(changes, 1):
        fields = change.entry.fields
        ids = {key: fields[key] for key in ("id", "image_id", "category_id") if key in fields}
        given = {"given_bbox": change.entry.box, "given_iou": round(change.given_iou, 4)}
        refined = {"bbox": fields["bbox"], "pred_iou": fields["pred_iou"]}
        rows.append({"rank": rank, "file_name": str(change.image), **ids, **given, **refined})
        caption = f"{rank}: IoU {change.given_iou:.2f} to {fields['pred_iou']:.2f}"
        tiles.append(
            close_up(read_image(change.image), change.before, change.after, caption=caption)
        )
        logger.info(f"  {caption}  {change.image.name} {[round(x) for x in change.entry.box]}")
    write_json(listing, rows)
    write_image(picture, gallery(tiles, with_truth=False))
