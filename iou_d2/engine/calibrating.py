"""Fits and saves a checkpoint's calibration, at the end of a training or on request."""

import logging
from collections.abc import Collection
from pathlib import Path

import numpy as np
import torch

from ..calibration import Calibration, HeldOut, logistic
from ..calibration.calibration import LEAST_BOXES, file_of
from ..data.dataset import Dataset
from ..data.sides import Sides, image_key
from ..files import write_json
from .run_folder import RunFolder
from .validation import Validation

logger = logging.getLogger(__name__)

_GOOD_ENOUGH = 0.03  # in IoU
_FEWEST_TO_TELL = 8
_MORE_DATA = "Give more with `iou-d2 calibrate RUN --set data.val_json=FILE`."


def calibrate_final(folder: RunFolder, validation: Validation) -> None:
    """After the final evaluation. Its saved results then get the IoUs that `predict` would give."""
    scorer = validation.evaluator
    if not (validation.dataset and hasattr(scorer, "by_record")):
        return
    trained_on = Sides.load(folder.sides).train
    calibration = calibrate(folder.final, validation.dataset, scorer.by_record, trained_on, [])
    if calibration and calibration.with_score and (results := getattr(scorer, "results", None)):
        scores, raw = torch.tensor([(row["score"], row["pred_iou"]) for row in results]).T
        ious = logistic.predict(calibration.with_score, scores, raw).tolist()
        pairs = zip(results, ious, strict=True)
        write_json(folder.results, [row | {"pred_iou": value} for row, value in pairs])


def calibrate(
    weights: Path,
    dataset: Dataset,
    results: list[list[dict]],
    trained_on: Collection[str],
    options: list[str],
) -> Calibration | None:
    """From each record's results. `trained_on` has the keys of the images that must not count."""
    unseen = [k for k, record in enumerate(dataset.records) if image_key(record) not in trained_on]
    dataset = dataset.with_records([dataset[k] for k in unseen])
    if not dataset.objects():
        logger.warning(
            f"Nothing is calibrated, as no images with objects are held out. {_MORE_DATA}"
        )
        return None
    held_out = HeldOut.of_results(dataset, [results[k] for k in unseen])
    calibration, images = Calibration.fit(held_out, options), f"{len(dataset)} held-out images"
    calibration.save(weights)
    if calibration.with_score:
        message = f"`pred_iou` is calibrated on {images}, in {file_of(weights).name}."
        # A few images cannot show how much images differ.
        error = calibration.uncertainty() if len(dataset) > _FEWEST_TO_TELL else np.inf
        if error <= _GOOD_ENOUGH:
            logger.info(message)
        else:
            amount = f"by {error:.2f}" if error < np.inf else "by an unknown amount"
            logger.warning(f"{message} They are few, so it may be off {amount}. {_MORE_DATA}")
    elif held_out.boxes["pred_iou"].any():
        logger.warning(
            f"`pred_iou` is not calibrated, and likely too high: fewer than {LEAST_BOXES} boxes "
            f"found an object in the {images}. {_MORE_DATA}"
        )
    return calibration
