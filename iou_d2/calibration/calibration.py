"""Makes a predicted IoU the mean true IoU of such boxes, given that they found an object."""

import logging
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from detectron2.structures import Instances

from ..errors import UserError
from ..files import read_json, write_json
from ..outputs import digest
from . import logistic
from .held_out import BOX, FOUND, HeldOut

logger = logging.getLogger(__name__)

LEAST_BOXES = 30  # that found an object. Fewer could make the predictions worse.
_GROUPS, _RESAMPLES = 5, 200
_LEAST_SAVED_SCORE = 0.05  # no rule would accept a box below this
_DECIMALS = 5


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """
    Attributes:
        with_score, without_score: logistic weights for detections, and for boxes from elsewhere.
            They are None if there was too little to fit them to.
        options: the methods and overrides with which the model gave the held-out boxes.
    """

    held_out: HeldOut
    with_score: list[float] | None
    without_score: list[float] | None
    options: list[str] = field(default_factory=list)

    @classmethod
    def fit(cls, held_out: HeldOut, options: list[str]) -> "Calibration":
        found = held_out.boxes[held_out.boxes["iou"] >= FOUND]
        judged = found[found["pred_iou"] > 0]
        judged["score"] = 0  # as for boxes from elsewhere
        with_score = without_score = None
        if len(judged) >= LEAST_BOXES:
            with_score = logistic.fit(found, found["iou"], logistic.THE_IOU)
            without_score = logistic.fit(judged, judged["iou"], logistic.THE_IOU)
        return cls(
            held_out=held_out, with_score=with_score, without_score=without_score, options=options
        )

    def applied(self, found: Instances) -> Instances:
        """In place. Scores stay, and so does the order. `raw_ious` keeps what the model said."""
        if not (self.with_score and self.without_score and found.has("pred_ious")):
            return found
        found.raw_ious = raw = found.pred_ious
        if not found.has("given_ious"):
            found.pred_ious = logistic.predict(self.with_score, found.scores, raw)
            return found
        for name in ("pred_ious", "given_ious"):
            ious = logistic.predict(self.without_score, torch.zeros_like(raw), found.get(name))
            found.set(name, ious.where(found.moved, 0))
        return found

    def uncertainty(self) -> float:
        """How far chance may put the mean of a fifth of the boxes off, nine times in ten."""
        assert self.with_score
        found = self.held_out.boxes[self.held_out.boxes["iou"] >= FOUND]
        predicted = logistic.predict_for(self.with_score, found)
        images = self.held_out.images
        # Boxes of one image err together, so it is images that are drawn.
        draws = np.random.default_rng(0).multinomial(images, [1 / images] * images, _RESAMPLES)
        errors = []
        for rows in np.array_split(predicted.argsort(), _GROUPS):
            weights, residuals = draws[:, found["image"][rows]], (predicted - found["iou"])[rows]
            errors.append(weights @ residuals / weights.sum(1).clip(1))
        return float(np.quantile(np.abs(errors), 0.9, axis=1).max())

    def save(self, weights: Path) -> None:
        boxes, images, objects = self.held_out
        boxes = boxes[boxes["score"] >= _LEAST_SAVED_SCORE]
        columns = {
            name: boxes[name].astype(float).round(_DECIMALS).tolist() for name in BOX.fields or ()
        }
        held_out = {"images": images, "objects": objects, "boxes": columns}
        write_json(file_of(weights), vars(self) | {"held_out": held_out, "sha256": digest(weights)})

    @classmethod
    def load(cls, weights: Path) -> "Calibration | None":
        """That of a checkpoint, if it has one."""
        if not (path := file_of(weights)).is_file():
            return None
        saved = read_json(path)
        try:
            if saved.pop("sha256") != digest(weights):
                logger.warning(f"Not using {path}, which is of other weights than {weights.name}")
                return None
            held_out = saved.pop("held_out")
            columns = held_out.pop("boxes")
            boxes = np.rec.fromarrays([columns[name] for name in BOX.fields or ()], BOX)
            return cls(held_out=HeldOut(np.asarray(boxes), **held_out), **saved)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise UserError(f"{path} is damaged. Run `iou-d2 calibrate` again.") from error


def file_of(weights: Path) -> Path:
    return weights.with_suffix(".calibration.json")
