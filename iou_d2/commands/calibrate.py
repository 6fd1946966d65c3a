"""Calibrates a run that is already trained."""

import logging
from dataclasses import replace
from pathlib import Path

from ..calibration import Promise, choose_rule
from ..data.sides import Sides, image_key
from ..engine import builders
from ..engine.calibrating import calibrate
from ..engine.validation import Validation, raise_for_skipped
from ..errors import UserError
from ..inference import TrainedModel
from ..inference.opening import Run
from ..outputs import owning

logger = logging.getLogger(__name__)


def calibrate_run(trained: TrainedModel, promise: Promise) -> None:
    """On its validation data. It also says what the `promise` would accept."""
    run = trained.run
    if (val := builders.read_data(run.cfg, "val").val) is None:
        raise UserError("calibration needs held-out images: add --set data.val_json=FILE")
    val = builders.as_configured(run.cfg, "val", val, run.categories)
    validation = Validation(run.cfg, val, trained.model)
    if not hasattr(validation.evaluator, "by_record"):
        raise UserError("calibration needs our own evaluator in dataloader.evaluator")
    with owning(run.folder.path):
        raw = TrainedModel(trained.model, replace(trained.settings, calibration=None))
        validation.metrics(raw, run.weights_file)
        results, weights = validation.evaluator.by_record, Path(run.weights_file)
        calibration = calibrate(weights, val, results, _trained_on(run), run.options)
    if calibration is None:
        raise UserError(f"the run has trained on the images of {val.source}")
    if "backbone" in run.cfg.model:
        logger.info(choose_rule(calibration.held_out, promise).summary)
    raise_for_skipped(validation.loader)


def _trained_on(run: Run) -> frozenset[str]:
    if keys := Sides.load(run.folder.sides).train:
        return keys
    try:
        train = builders.read_data(run.cfg, "train", "val").train
    except UserError:
        logger.warning("The training images have gone, so none can be told among the held-out ones")
        return frozenset()
    return frozenset(map(image_key, train.records if train else []))
