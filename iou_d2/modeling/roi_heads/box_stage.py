"""One stage of a box head: its predictions, losses and output boxes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from detectron2.modeling.matcher import Matcher
from detectron2.modeling.roi_heads import FastRCNNOutputLayers
from detectron2.structures import Boxes, Instances
from torch import Tensor, nn

from ..boxes import clip, split_like
from ..sampling.losses import BoxLoss
from ..sampling.matches import Matches, Samples
from ..subclasses import overridden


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

    outputs: Any  # what the predictor returned, for its own methods
    logits: list[Tensor]  # [R, K + 1] from each classifier
    deltas: Tensor  # [R, 4K] or [R, 4]


@dataclass
class BoxStage:
    """A view of one stage's parts. It calls whatever methods a predictor has of its own."""

    head: nn.Module
    predictor: FastRCNNOutputLayers
    matcher: Matcher

    def check_shapes(self) -> None:
        shape, layer = (
            getattr(self.head, "output_shape", None),
            getattr(self.predictor, "cls_score", None),
        )
        if shape and isinstance(layer, nn.Linear) and not self.own("forward"):
            size = shape.channels * (shape.height or 1) * (shape.width or 1)
            if size != layer.in_features:
                raise ValueError(f"box_predictor.input_shape.channels must be the head's {size}")

    def own(self, *methods: str) -> list[str]:
        """Those of the predictor's `methods` that are not Detectron2's."""
        return overridden(type(self.predictor), FastRCNNOutputLayers, *methods)

    @property
    def positive_iou(self) -> float:
        return self.matcher.thresholds[1]

    def __call__(self, pooled: Tensor) -> Predictions:
        hidden = self.head(pooled).float()
        # Half-precision scores would tie in NMS.
        with torch.autocast(hidden.device.type, enabled=False):
            outputs = self.predictor(hidden)
            strict = [
                classifier(hidden.flatten(1))
                for classifier in getattr(self.predictor, "strict_cls_scores", [])
            ]
        return Predictions(outputs, [outputs[0], *strict], outputs[1])

    def samples(self, matches: Matches, logits: Tensor, deltas: Tensor) -> Samples:
        return Samples(matches, logits, deltas, self.predictor.box2box_transform)

    def losses(
        self, matches: Matches, predictions: Predictions, weights: Tensor | None, box_loss: BoxLoss
    ) -> dict[str, Tensor]:
        """In place of the predictor's own, which know nothing of weights or further classifiers."""
        _, (logits, *strict_logits), deltas = predictions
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

    def probs(self, predictions: Predictions, proposals: list[Instances]) -> Tensor:
        """[R, K + 1], averaged over the classifiers."""
        if self.own("predict_probs"):
            return torch.cat(self.predictor.predict_probs(predictions.outputs, proposals))
        sigmoid = getattr(self.predictor, "use_sigmoid_ce", False)
        probs = [
            logits.sigmoid() if sigmoid else logits.softmax(1) for logits in predictions.logits
        ]
        return probs[0] if len(probs) == 1 else torch.stack(probs).mean(0)

    def regress(
        self, predictions: Predictions, proposals: list[Instances], rows: Tensor, classes: Tensor
    ) -> Tensor:
        """[len(rows), 4]: the boxes in `rows` of the batch, each moved for its class."""
        own = self.own("predict_boxes")
        table = predictions.deltas
        if own:
            table = torch.cat(self.predictor.predict_boxes(predictions.outputs, proposals))
        columns = int(table.shape[1]) // 4
        chosen = table.detach().reshape(-1, 4)[rows if columns == 1 else rows * columns + classes]
        if own:
            return chosen
        boxes = torch.cat([image.proposal_boxes.tensor for image in proposals])
        return self.predictor.box2box_transform.apply_deltas(chosen, boxes[rows])

    def next_proposals(
        self, predictions: Predictions, proposals: list[Instances]
    ) -> list[Instances]:
        """The input of the next stage or iteration: each box regressed for its best class."""
        classes = predictions.logits[0][:, :-1].argmax(1)
        rows = torch.arange(classes.shape[0], device=classes.device)
        moved = self.regress(predictions, proposals, rows, classes)
        moved_by_image = split_like(moved, [image.proposal_boxes.tensor for image in proposals])
        return [
            Instances(image.image_size, proposal_boxes=Boxes(clip(boxes, image.image_size)))
            for image, boxes in zip(proposals, moved_by_image, strict=True)
        ]
