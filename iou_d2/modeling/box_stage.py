"""One stage of a box head: its predictions, losses and output boxes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from detectron2.modeling.matcher import Matcher
from detectron2.modeling.roi_heads import FastRCNNOutputLayers
from detectron2.structures import Boxes, Instances
from torch import Tensor, nn

from .losses import BoxLoss
from .samples import Matches, Samples


class IntegralOutputLayers(FastRCNNOutputLayers):
    """The Cascade R-CNN paper's Integral Loss baseline: one regressor and several classifiers.

    Each further classifier's IoU threshold is the stage's plus one of `iou_margins`. Their losses
    add up and their probabilities are averaged.
    """

    def __init__(self, *, iou_margins: Sequence[float], **stock: Any) -> None:
        super().__init__(**stock)
        self.iou_margins = list(iou_margins)
        shape = self.cls_score.in_features, self.cls_score.out_features
        self.strict_cls_scores = nn.ModuleList(nn.Linear(*shape) for _ in iou_margins)
        for name, parameter in self.strict_cls_scores.named_parameters():
            nn.init.normal_(parameter, std=0.01 if name.endswith("weight") else 0)


class Predictions(NamedTuple):
    """For R boxes and K classes, in float32."""

    logits: list[Tensor]  # [R, K + 1] from each classifier
    deltas: Tensor  # [R, 4K] or [R, 4]


@dataclass
class BoxStage:
    """Not a module, so that the ROI heads register each parameter once, under its stock name."""

    head: nn.Module
    predictor: FastRCNNOutputLayers
    matcher: Matcher

    def __post_init__(self) -> None:
        if shape := getattr(self.head, "output_shape", None):
            size = shape.channels * (shape.height or 1) * (shape.width or 1)
            if size != self.predictor.cls_score.in_features:
                raise ValueError(f"box_predictor.input_shape.channels must be the head's {size}")

    @property
    def positive_iou(self) -> float:
        return self.matcher.thresholds[1]

    def __call__(self, pooled: Tensor) -> Predictions:
        hidden = self.head(pooled).flatten(1).float()
        # Half-precision scores would tie in NMS.
        with torch.autocast(hidden.device.type, enabled=False):
            logits, deltas = self.predictor(hidden)
            strict = [layer(hidden) for layer in getattr(self.predictor, "strict_cls_scores", [])]
        return Predictions([logits, *strict], deltas)

    def samples(self, matches: Matches, logits: Tensor, deltas: Tensor) -> Samples:
        return Samples(matches, logits, deltas, self.predictor.box2box_transform)

    def losses(
        self,
        matches: Matches,
        predictions: Predictions,
        weights: Tensor | None,
        box_loss: BoxLoss | None,
    ) -> dict[str, Tensor]:
        (logits, *strict_logits), deltas = predictions
        if box_loss is None:
            rows = Instances((0, 0), gt_classes=matches.gt_classes)
            rows.proposal_boxes, rows.gt_boxes = Boxes(matches.boxes), Boxes(matches.gt_boxes)
            return self.predictor.losses((logits, deltas), [rows])

        samples = self.samples(matches, logits, deltas)
        losses = {"loss_cls": box_loss.classification(samples, weights)}
        for k, strict in enumerate(strict_logits):
            loose = matches.gt_ious < self.positive_iou + self.predictor.iou_margins[k]
            classes = matches.gt_classes.masked_fill(loose, samples.num_classes)
            relabelled = self.samples(replace(matches, gt_classes=classes), strict, deltas)
            losses["loss_cls"] = losses["loss_cls"] + box_loss.classification(relabelled, weights)
        losses |= box_loss.regression(samples, self.predictor.smooth_l1_beta)
        scales = dict(self.predictor.loss_weight)
        scales.setdefault("loss_carl", scales.get("loss_box_reg", 1.0))
        return {k: v * scales.get(k, 1.0) / max(len(matches), 1) for k, v in losses.items()}

    def probs(self, predictions: Predictions) -> Tensor:
        """[R, K + 1], averaged over the classifiers."""
        sigmoid = getattr(self.predictor, "use_sigmoid_ce", False)
        probs = [x.sigmoid() if sigmoid else x.softmax(1) for x in predictions.logits]
        return probs[0] if len(probs) == 1 else torch.stack(probs).mean(0)

    def regress(self, boxes: Tensor, deltas: Tensor, classes: Tensor) -> Tensor:
        """[R, 4]: each box moved by its class's deltas."""
        if deltas.shape[1] > 4:
            deltas = deltas.unflatten(1, (-1, 4)).take_along_dim(classes[:, None, None], 1)[:, 0]
        return self.predictor.box2box_transform.apply_deltas(deltas.detach(), boxes)

    def next_boxes(self, boxes: Tensor, predictions: Predictions) -> Tensor:
        """The input of the next stage or iteration: each box regressed for its best class."""
        return self.regress(boxes, predictions.deltas, predictions.logits[0][:, :-1].argmax(1))
