"""The figures of the four papers, which look inside a model on whole, resized images."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from detectron2.modeling import detector_postprocess
from detectron2.structures import Boxes, Instances
from torch import Tensor
from torch.nn import functional as F
from tqdm import tqdm

from ..data.dataset import Dataset
from ..data.loaders import TestLoader
from ..data.mapper import boxes_of
from ..errors import UserError
from ..evaluation.evaluator import to_results
from ..evaluation.scoring import score
from ..modeling import GradientAscent, IoURCNN, IoURetinaNet, StagedROIHeads, Suppression
from ..modeling.boxes import class_iou
from .head_probes import HeadProbes
from .localisation import confidence_figure

_THRESHOLDS = np.linspace(0.5, 0.95, 10)
_STEPS = 5  # as in IoU-Net's figure 3


class PaperFigures:
    """Looks at each image once, and keeps only small results."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.heads: Any = getattr(model, "roi_heads", None)
        staged = isinstance(self.heads, StagedROIHeads) and not self.heads.stages[-1].own(
            "inference"
        )
        if not (isinstance(model, IoURetinaNet) or (isinstance(model, IoURCNN) and staged)):
            raise UserError("the papers' figures cannot look inside a model or heads of your own")
        self.probes = self.heads and HeadProbes(self.heads)
        self.best_ious: dict[str, list[Tensor]] = defaultdict(list)  # of each object
        self.by_step: dict[str, list[list[list[dict]]]] = defaultdict(list)  # [image][step]
        self.confidences: list[Tensor] = []

    @torch.no_grad()
    def measure(self, mapper: Callable[[dict], dict], dataset: Dataset) -> dict[str, Any]:
        loader = tqdm(TestLoader(dataset=dataset.records, mapper=mapper), "Probing", leave=False)
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            for record, inputs in zip(dataset.records, loader, strict=True):
                self._look_at(record, inputs)
        summary = self.probes.summary() if self.probes else {}
        recalls = {
            name: (100 * (torch.cat(ious).numpy()[:, None] >= _THRESHOLDS).mean(0)).tolist()
            for name, ious in self.best_ious.items()
        }
        summary["recall_by_threshold"] = {"x": _THRESHOLDS.tolist(), "series": recalls}
        curves = {
            name: [score(dataset, step).summary()["AP"] for step in zip(*images, strict=True)]
            for name, images in self.by_step.items()
        }
        if curves:
            summary["ap_by_step"] = {"x": list(range(_STEPS + 1)), "series": curves}
        if len(rows := torch.cat(self.confidences).numpy()) > 2:
            summary["confidence_before_nms"] = confidence_figure(rows)
        return summary

    def _look_at(self, record: dict, inputs: list[dict]) -> None:
        model, selection = self.model, self.model.selection
        images, features = model.features(inputs)
        target = _resized_objects(record, images.image_sizes[0]).to(model.device)
        (candidates,) = model.candidates(images, features)
        if self.probes:
            self.probes.look_at(features, model.proposal_generator(images, features)[0][0], target)

        limits = selection.nms_thresh, selection.topk
        survivors = {
            "no NMS": candidates,
            "plain NMS": Suppression()(candidates, *limits),
            "Soft-NMS": Suppression(decay="linear")(candidates, *limits),
        }
        columns = [_overlaps(candidates, target)[:-1].amax(1), candidates.scores]
        if selection.iou_branch:
            (candidates,) = selection.assess(features, [candidates])
            survivors["IoU-guided NMS"] = Suppression(guided=True)(candidates, *limits)
            columns.append(candidates.pred_ious)
        self.confidences.append(torch.stack(columns, 1)[columns[0] > _THRESHOLDS[0]].cpu())
        for name, kept in survivors.items():
            self.best_ious[name].append(_overlaps(kept, target)[:, :-1].amax(0).cpu())

        for name, move in self._moves(features).items():
            current = Instances(target.image_size, **survivors["plain NMS"].get_fields())
            steps = [_results(current, record)]
            for _ in range(_STEPS):
                current.pred_boxes = Boxes(move(current))
                steps.append(_results(current, record))
            self.by_step[name].append(steps)

    def _moves(self, features: dict[str, Tensor]) -> dict[str, Callable[[Instances], Tensor]]:
        """Each way in which the model can move detections by a step."""
        selection, heads = self.model.selection, self.heads

        def regress(found: Instances) -> Tensor:
            stage, given = (
                heads.stages[-1],
                [Instances(found.image_size, proposal_boxes=found.pred_boxes)],
            )
            rows = torch.arange(len(found), device=found.pred_classes.device)
            return stage.regress(
                stage(heads.pool(features, given)), given, rows, found.pred_classes
            )

        def assess(found: Instances, **how: Any) -> Tensor:
            return selection.assess(features, [found], **how)[0].pred_boxes.tensor

        moves: dict[str, Any] = {"repeated regression": regress} if heads else {}
        if branch := selection.iou_branch:
            ascent = replace(selection.refiner or GradientAscent(), steps=1)
            moves["gradient ascent"] = partial(assess, refiner=ascent)
            if branch.head.offset_pred:
                moves["edge offsets"] = partial(assess, move_edges=True)
        return moves


def _overlaps(found: Instances, target: Instances) -> Tensor:
    """[boxes + 1, objects + 1] IoUs within each class. The zeros give `amax` something to see."""
    ious = class_iou(
        found.pred_boxes.tensor, found.pred_classes, target.gt_boxes.tensor, target.gt_classes
    )
    return F.pad(ious, (0, 1, 0, 1))


def _results(found: Instances, record: dict) -> list[dict]:
    copy = Instances(
        found.image_size, **found.get_fields() | {"pred_boxes": found.pred_boxes.clone()}
    )
    return to_results(detector_postprocess(copy, record["height"], record["width"]))


def _resized_objects(record: dict, size: tuple[int, int]) -> Instances:
    objects = boxes_of(record["annotations"], (record["height"], record["width"]))
    objects.gt_boxes.scale(size[1] / record["width"], size[0] / record["height"])
    return Instances(size, **objects.get_fields())
