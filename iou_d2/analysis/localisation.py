"""How well a model localises, measured on images with ground truth: the papers' diagnostics."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from detectron2.modeling.postprocessing import detector_postprocess
from detectron2.structures import Boxes, Instances
from torch import Tensor
from tqdm import tqdm

from ..data.dataset import Dataset, class_names
from ..data.loaders import TestLoader
from ..data.mapper import boxes_of
from ..engine.hardware import inferring
from ..evaluation.evaluator import to_results
from ..evaluation.scoring import score
from ..inference.predictor import Predictor
from ..modeling import GradientAscent, IoURCNN, IoURetinaNet, StagedROIHeads, Suppression
from ..modeling.boxes import class_iou
from .head_probes import HeadProbes

THRESHOLDS = np.linspace(0.5, 0.95, 10)
STEPS = 5


class Example(NamedTuple):
    """One object, in the original image's pixels."""

    file_name: str
    before: list[float]
    after: list[float]
    truth: list[float]
    ious: tuple[float, float]


class Scene(NamedTuple):
    """One image as the model sees it, with its objects in the resized image's pixels."""

    record: dict
    inputs: dict
    features: dict[str, Tensor]
    target: Instances


def best_fit(boxes: Tensor, classes: Tensor, target: Instances) -> Tensor:
    """[boxes, objects] IoUs, and 0 between different classes."""
    return class_iou(boxes, classes, target.gt_boxes.tensor, target.gt_classes)


def _highest(overlaps: Tensor, dim: int) -> Tensor:
    """`amax` that gives 0 over nothing."""
    return overlaps.amax(dim) if overlaps.shape[dim] else overlaps.sum(dim)


@dataclass
class Localisation:
    """Looks at each image once, and keeps only small results."""

    predictor: Predictor
    dataset: Dataset
    results: dict[tuple, list[list[dict]]] = field(default_factory=lambda: defaultdict(list))
    found_at: dict[str, list[Tensor]] = field(default_factory=lambda: defaultdict(list))
    confidences: list[Tensor] = field(default_factory=list)
    examples: list[Example] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.model = self.predictor.model
        self.loader = TestLoader(dataset=self.dataset.records, mapper=self.predictor.mapper)

    def measure(self) -> dict[str, Any]:
        """The numbers behind each figure that applies to the model."""
        model, heads = self.model, getattr(self.model, "roi_heads", None)
        staged = isinstance(heads, StagedROIHeads) and not heads.stages[-1].own("inference")
        # Of a user's own model or heads, only the detections can be seen.
        is_open = isinstance(model, IoURetinaNet) or (isinstance(model, IoURCNN) and staged)
        probes = HeadProbes(heads) if heads and is_open else None
        records, seen = {x["file_name"]: x for x in self.dataset.records}, []
        with torch.random.fork_rng([]), inferring(model, self.predictor.dtype):
            torch.manual_seed(0)
            for (x,) in tqdm(self.loader, "Measuring", leave=False, mininterval=1):
                seen.append(record := records[x["file_name"]])
                if not is_open:
                    self.results["model",].append(to_results(model([x])[0]["instances"]))
                    continue
                images, features = model.features([x])
                scene = Scene(
                    record, x, features, _target(record, images.image_sizes[0]).to(model.device)
                )
                if probes:
                    proposals, _ = model.proposal_generator(images, features)
                    probes.look_at(features, proposals[0], scene.target)
                    candidates = model.roi_heads.candidates(features, proposals)[0]
                else:
                    candidates = model.candidates(images, features)[0]
                self._look_at(scene, candidates)
            self.dataset = self.dataset.with_records(seen)
            return self._summary() | (probes.summary() if probes else {})

    def _keep(self, key: tuple, scene: Scene, detections: Instances) -> None:
        size = scene.record["height"], scene.record["width"]
        copy = Instances(detections.image_size, **detections.get_fields())
        copy.pred_boxes = detections.pred_boxes.clone()
        self.results[key].append(to_results(detector_postprocess(copy, *size)))

    def _look_at(self, scene: Scene, candidates: Instances) -> None:
        selection = self.model.selection
        limits = selection.nms_thresh, selection.topk
        plain = Suppression()(candidates, *limits)
        final = selection(scene.features, [candidates])[0]
        if self.model.zoom is not None:
            self._keep(("unzoomed",), scene, final)
            final = self.model.zoomed([scene.inputs], [final])[0]
        self._keep(("model",), scene, final)
        self._keep(("plain",), scene, plain)
        survivors = {
            "no NMS": candidates,
            "plain NMS": plain,
            "Soft-NMS": Suppression(decay="linear")(candidates, *limits),
        }
        if selection.iou_branch:
            candidates = selection.assess(scene.features, [candidates])[0]
            survivors["IoU-guided NMS"] = Suppression(guided=True)(candidates, *limits)
        if selection.iou_branch or self.model.zoom is not None:
            self._add_example(scene, plain, final)
        for name, x in survivors.items():
            overlaps = best_fit(x.pred_boxes.tensor, x.pred_classes, scene.target)
            self.found_at[name].append(_highest(overlaps, 0).cpu())

        true = _highest(
            best_fit(candidates.pred_boxes.tensor, candidates.pred_classes, scene.target), 1
        )
        columns = [
            true,
            candidates.scores,
            *([candidates.pred_ious] if selection.iou_branch else []),
        ]
        self.confidences.append(torch.stack(columns, 1)[true > 0.5].cpu())
        self._step(scene, plain)

    def _step(self, scene: Scene, start: Instances) -> None:
        """Moves the plain detections step by step, in each way that the model has."""
        selection, heads = self.model.selection, getattr(self.model, "roi_heads", None)
        ascent = replace(selection.refiner or GradientAscent(), steps=1)

        def regress(x: Instances) -> Tensor:
            assert heads is not None
            stage, given = heads.stages[-1], [Instances(x.image_size, proposal_boxes=x.pred_boxes)]
            rows = torch.arange(len(x), device=x.pred_classes.device)
            return stage.regress(
                stage(heads.pool(scene.features, given)), given, rows, x.pred_classes
            )

        def assess(x: Instances, **how: Any) -> Tensor:
            return selection.assess(scene.features, [x], **how)[0].pred_boxes.tensor

        branch = selection.iou_branch
        moves: dict[str, Any] = {
            "gradient ascent": branch and partial(assess, refiner=ascent),
            "repeated regression": heads and regress,
            "edge offsets": branch and branch.head.offset_pred and partial(assess, move_edges=True),
        }
        for name in filter(moves.get, moves):
            current = Instances(start.image_size, **start.get_fields())
            for step in range(1, STEPS + 1):
                current.pred_boxes = Boxes(moves[name](current))
                self._keep(("steps", name, step), scene, current)

    def _add_example(self, scene: Scene, before: Instances, after: Instances) -> None:
        """One object drawn at random, with the best-scoring detection of it on each side."""
        if not len(scene.target):
            return
        target = scene.target[int(torch.randint(len(scene.target), ()))]
        boxes, ious = [], []
        for x in (before, after):
            overlaps = best_fit(x.pred_boxes.tensor, x.pred_classes, target)[:, 0]
            hits = (overlaps > 0.5).nonzero()[:, 0]
            if not len(hits):
                return
            boxes.append(x.pred_boxes.tensor[hits[0]].cpu())
            ious.append(overlaps[hits[0]].item())
        scale = _scale(scene.record, target.image_size)
        first, second, truth = (
            (box / scale).tolist() for box in [*boxes, target.gt_boxes.tensor[0].cpu()]
        )
        self.examples.append(
            Example(scene.record["file_name"], first, second, truth, (ious[0], ious[1]))
        )

    def _summary(self) -> dict[str, Any]:
        scores = {key: score(self.dataset, results) for key, results in self.results.items()}
        shown = {"this model": scores["model",]}
        compared = self.results["model",]
        for key, name in [(("unzoomed",), "without zoom"), (("plain",), "with plain NMS only")]:
            if key in scores and self.results[key] != compared:
                shown[name], compared = scores[key], self.results[key]
        present = ~np.isnan(scores["model",].by_class[0])
        names = np.array(class_names(self.dataset.categories), object)[present].tolist()
        summary: dict[str, Any] = {
            "metrics": {name: x.summary() for name, x in shown.items()},
            "ap_by_threshold": {
                "x": THRESHOLDS.tolist(),
                "series": {k: x.at_thresholds().tolist() for k, x in shown.items()},
            },
            "ap_by_class": {
                "x": names,
                "series": {k: x.by_class.mean(0)[present].tolist() for k, x in shown.items()},
            },
        }
        if not self.found_at:
            return summary
        summary["recall_by_threshold"] = {
            "x": THRESHOLDS.tolist(),
            "series": {
                name: (100 * (torch.cat(x).numpy()[:, None] >= THRESHOLDS).mean(0)).tolist()
                for name, x in self.found_at.items()
            },
        }
        by_step: dict[str, list[float]] = defaultdict(lambda: [scores["plain",].summary()["AP"]])
        for key, x in scores.items():
            if key[0] == "steps" and len(key) > 1:
                by_step[key[1]].append(x.summary()["AP"])
        if by_step:
            summary["ap_by_step"] = {"x": list(range(STEPS + 1)), "series": dict(by_step)}

        table = torch.cat(self.confidences)
        if len(table) > 2:
            labels = ["class score", "predicted IoU"][: table.shape[1] - 1]
            sample = table[torch.randperm(len(table))[:2000]].T.tolist()
            summary["confidence"] = {
                "boxes": len(table),
                "pearson": dict(
                    zip(labels, table.T.corrcoef()[0, 1:].nan_to_num().tolist(), strict=True)
                ),
                "x": sample[0],
                "series": dict(zip(labels, sample[1:], strict=True)),
            }
        return summary


def _scale(record: dict, size: tuple[int, int]) -> Tensor:
    return torch.tensor([size[1] / record["width"], size[0] / record["height"]] * 2)


def _target(record: dict, size: tuple[int, int]) -> Instances:
    given = boxes_of(record["annotations"], (record["height"], record["width"]))
    boxes = Boxes(given.gt_boxes.tensor * _scale(record, size))
    return Instances(size, gt_boxes=boxes, gt_classes=given.gt_classes)
