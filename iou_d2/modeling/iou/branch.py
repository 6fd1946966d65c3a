"""IoU-Net's branch (Jiang et al. 2018, section 3.1). It needs only features and ground truth."""

from collections.abc import Sequence

import torch
from detectron2.layers import ShapeSpec
from detectron2.modeling.roi_heads import FastRCNNConvFCHead
from detectron2.structures import Instances
from torch import Tensor, nn
from torch.nn import functional as F

from ...ops.pooling import EXACT, boxes_to_rois, movable_pooling
from ..boxes import class_iou, iou, sides, widened
from ..poolers import PyramidPooler
from .ascent import Objective
from .jitter import BoxJitter

# Brings edge offsets, in box sides, to about unit size.
_OFFSET_SCALE = 10.0
# Just under half a side, so that two opposite edges cannot cross.
_LARGEST_OFFSET = 0.45


class IoUHead(nn.Module):
    """Hidden layers, then for each class an IoU and, with `offsets`, where the edges belong."""

    def __init__(
        self,
        *,
        input_shape: ShapeSpec,
        num_classes: int,
        fc_dims: Sequence[int],
        conv_dims: Sequence[int] = (),
        offsets: bool = False,
    ) -> None:
        super().__init__()
        if not fc_dims:
            raise ValueError("the IoU head needs at least one layer in fc_dims")
        self.num_classes = num_classes
        self.hidden = FastRCNNConvFCHead(input_shape, conv_dims=conv_dims, fc_dims=fc_dims)
        self.iou_pred = nn.Linear(fc_dims[-1], num_classes)
        self.offset_pred = nn.Linear(fc_dims[-1], 4 * (num_classes + 1)) if offsets else None
        for layer in filter(None, [self.iou_pred, self.offset_pred]):
            nn.init.normal_(layer.weight, std=0.001)
            nn.init.zeros_(layer.bias)

    def forward(self, pooled: Tensor, classes: Tensor) -> tuple[Tensor, Tensor | None]:
        """[R, C, h, w] and [R] -> [R] encoded IoUs and [R, 4] encoded offsets, in float32."""
        hidden = self.hidden(pooled).to(self.iou_pred.weight.dtype)
        # bfloat16 outputs would be coarser than the gain at which refinement stops.
        with torch.autocast(hidden.device.type, enabled=False):
            ious = self.iou_pred(hidden).gather(1, classes[:, None])[:, 0]
            if self.offset_pred is None:
                return ious, None
            offsets = self.offset_pred(hidden).view(-1, self.num_classes + 1, 4)
        # The last four are common to all classes, so that rare ones learn from the others.
        own = offsets.gather(1, classes[:, None, None].expand(-1, 1, 4))[:, 0]
        return ious, offsets[:, self.num_classes] + own

    def with_gradient(self, pooled: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
        """The encoded IoUs, and their gradient by `pooled`. Autograd could not be exported."""
        values = [pooled]
        for layer in self.hidden:
            values.append(layer(values[-1]))
        weight = self.iou_pred.weight[classes]
        ious = (values[-1] * weight).sum(1) + self.iou_pred.bias[classes]
        grad = weight.to(values[-1].dtype)
        steps = list(zip(self.hidden, values[:-1], values[1:], strict=True))
        for layer, taken, given in reversed(steps):
            if isinstance(layer, nn.Linear):
                grad = grad @ layer.weight
            elif isinstance(layer, nn.Flatten):
                grad = grad.view(-1, *taken.shape[1:])
            else:
                grad = grad * (given > 0)
                if isinstance(layer, nn.Conv2d):  # 3x3, with its ReLU inside
                    grad = F.conv_transpose2d(grad, layer.weight, padding=1)
        return ious, grad


class IoUBranch(nn.Module):
    """Predicts each box's IoU with the object of its class.

    It trains on `jitter`'s boxes, with a smooth L1 loss on the IoU mapped onto [-1, 1].

    Args:
        context: pools the box widened on each side by this fraction. The paper has none.
    """

    def __init__(
        self,
        *,
        in_features: Sequence[str],
        pooler: PyramidPooler,
        head: IoUHead,
        jitter: BoxJitter,
        context: float = 0.0,
        loss_weight: float = 1.0,
        smooth_l1_beta: float = 0.1,
    ) -> None:
        super().__init__()
        if context < 0:
            raise ValueError(f"context must be at least 0, not {context}")
        self.in_features = list(in_features)
        self.pooler = pooler
        self.head = head
        self.jitter = jitter
        self.context = context
        self.loss_weight = loss_weight
        self.smooth_l1_beta = smooth_l1_beta

    def losses(self, features: dict[str, Tensor], targets: list[Instances]) -> dict[str, Tensor]:
        boxes, *columns = zip(*map(self._training_boxes, targets), strict=True)
        classes, gt_boxes = map(torch.cat, columns)
        rois = boxes_to_rois(boxes)
        jittered = rois[:, 1:]
        maps = [features[name] for name in self.in_features]
        ious, offsets = self._run(maps, rois, self.pooler.assign_levels(jittered), classes)

        # Sums, so that a batch without objects gives a zero that still reaches every parameter.
        weight = self.loss_weight / max(len(rois), 1)
        wanted = 1 - 2 * (1 - iou(jittered, gt_boxes)) / (1 - self.jitter.min_iou)
        error = F.smooth_l1_loss(ious, wanted, reduction="sum", beta=self.smooth_l1_beta)
        losses = {"loss_iou": weight * error}
        if offsets is not None:
            wanted = _OFFSET_SCALE * (gt_boxes - jittered) / sides(jittered)
            losses["loss_edges"] = weight * (offsets - wanted).abs().sum() / 4
        return losses

    def _training_boxes(self, target: Instances) -> tuple[Tensor, Tensor, Tensor]:
        """Jittered boxes, their classes, and the object of that class which each fits best."""
        objects = target.gt_boxes.tensor
        boxes, owners = self.jitter(objects, target.gt_classes, target.image_size)
        classes = target.gt_classes[owners]
        if len(objects):
            owners = class_iou(boxes, classes, objects, target.gt_classes).argmax(1)
        return boxes, classes, objects[owners]

    def forward(
        self, features: list[Tensor], rois: Tensor, levels: Tensor, classes: Tensor
    ) -> tuple[Tensor, Tensor]:
        """[R] predicted IoUs, not clamped, and the [R, 4] boxes as moved by any offsets.

        Differentiable by `rois`. The caller gives the `levels`, so that they can stay fixed while
        boxes move.
        """
        encoded, offsets = self._run(features, rois, levels, classes)
        boxes = rois[:, 1:]
        if offsets is not None:
            offsets = (offsets / _OFFSET_SCALE).clamp(-_LARGEST_OFFSET, _LARGEST_OFFSET)
            boxes = boxes + offsets * sides(boxes)
        return self._decoded(encoded), boxes

    def objective(
        self, features: list[Tensor], rois: Tensor, levels: Tensor, classes: Tensor
    ) -> Objective:
        """What gradient ascent climbs, for boxes that start as `rois` and keep their `levels`."""
        pooler, slope = self.pooler, (1 - self.jitter.min_iou) / 2
        if pooler.sampling_ratio != EXACT or not hasattr(self.head, "with_gradient"):
            raise ValueError("gradient ascent needs an iou_branch with PrRoIPool and an IoUHead")
        pool = movable_pooling(features, *pooler.output_size, pooler.scales)

        def climb(
            boxes: Tensor, rows: Tensor | slice, wants_gradient: bool
        ) -> tuple[Tensor, Tensor]:
            pooled, box_gradient = pool(self._seen(rois[rows], boxes), levels[rows])
            if not wants_gradient:
                return self._decoded(self.head(pooled, classes[rows])[0]), boxes
            encoded, grad = self.head.with_gradient(pooled, classes[rows])
            gradient = slope * box_gradient(grad)
            if self.context:  # widening is a symmetric linear map, so it is its own transpose
                gradient = widened(gradient, self.context)
            return self._decoded(encoded), gradient

        return climb

    def _decoded(self, encoded: Tensor) -> Tensor:
        return 1 - (1 - encoded) * ((1 - self.jitter.min_iou) / 2)

    def _seen(self, rois: Tensor, boxes: Tensor) -> Tensor:
        """The regions to pool for `boxes`, on the images of `rois`."""
        return torch.cat([rois[:, :1], widened(boxes, self.context) if self.context else boxes], 1)

    def _run(
        self, features: list[Tensor], rois: Tensor, levels: Tensor, classes: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        return self.head(self.pooler.pool(features, self._seen(rois, rois[:, 1:]), levels), classes)
