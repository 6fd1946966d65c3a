"""Detectron2's region proposal network, without the work whose result it throws away."""

from typing import Any

import torch
from detectron2.modeling.anchor_generator import DefaultAnchorGenerator
from detectron2.modeling.proposal_generator import RPN, StandardRPNHead
from detectron2.modeling.sampling import subsample_labels
from detectron2.structures import Boxes, ImageList, Instances
from detectron2.utils.memory import retry_if_cuda_oom
from fvcore.nn import smooth_l1_loss
from torch import Tensor, nn
from torch.nn import functional as F

from ...ops import nms, pool_pyramid
from ...ops.tensors import on_device
from ..boxes import clip, iou, is_finite, rows_where


def check_anchor_count(generator: DefaultAnchorGenerator, predicted: int) -> None:
    """Indexing would pair predictions with the wrong anchors, and raise nothing."""
    if {predicted} != (made := set(generator.num_anchors)):
        raise ValueError(
            f"head.num_anchors is {predicted}, but anchor_generator makes {made} a cell"
        )


class SparseRPN(RPN):
    """Gives the proposals, losses and gradients of `RPN`.

    Only the best anchors are decoded. The loss sees a few hundred anchors, so the dense pass
    keeps no graph, and the head runs again with one on just their 3x3 cells. A head or loss of
    another kind runs as it does in `RPN`.

    Args:
        negatives_per_positive: Libra R-CNN's released cap on the negatives drawn from an image,
            as a multiple of max(1, positives). As in the authors' code, the loss is then
            divided by the number of anchors drawn, not by the quota.
    """

    def __init__(self, *, negatives_per_positive: float | None = None, **stock: Any) -> None:
        super().__init__(**stock)
        if self._is_plain():
            check_anchor_count(self.anchor_generator, self.rpn_head.objectness_logits.out_channels)
        if negatives_per_positive is not None and not (
            negatives_per_positive > 0 and self._is_plain()
        ):
            raise ValueError(
                "negatives_per_positive must be positive, and needs a StandardRPNHead with one "
                "hidden convolution and the smooth_l1 loss"
            )
        self.negatives_per_positive = negatives_per_positive

    def _is_plain(self) -> bool:
        head = self.rpn_head
        return (
            self.box_reg_loss_type == "smooth_l1"
            and type(head) is StandardRPNHead
            and isinstance(head.conv, nn.Conv2d)
            and getattr(head.conv, "norm", None) is None
            and head.conv.kernel_size == (3, 3)
        )

    def forward(
        self,
        images: ImageList,
        features: dict[str, Tensor],
        gt_instances: list[Instances] | None = None,
    ) -> tuple[list[Instances], dict[str, Tensor]]:
        if not self._is_plain():
            return super().forward(images, features, gt_instances)
        maps = [features[name] for name in self.in_features]
        anchors = self.anchor_generator(maps)
        losses = {}
        if self.training:
            assert gt_instances is not None
            losses = self._sparse_losses(maps, Boxes.cat(anchors), gt_instances)
        return self._propose(maps, anchors, images.image_sizes), losses

    @torch.no_grad()
    def _propose(
        self, maps: list[Tensor], anchors: list[Boxes], image_sizes: list[tuple[int, int]]
    ) -> list[Instances]:
        best = []
        for level, (logits, deltas) in enumerate(zip(*self.rpn_head(maps), strict=True)):
            logits = logits.permute(0, 2, 3, 1).flatten(1).float()  # [N, HWA]
            scores, rows = logits.topk(min(logits.shape[1], self.pre_nms_topk[self.training]))
            deltas = deltas.permute(0, 2, 3, 1).reshape(len(image_sizes), -1, 4)
            deltas = deltas.gather(1, rows[..., None].expand(-1, -1, 4))
            best.append((scores, deltas, anchors[level].tensor[rows], torch.full_like(rows, level)))
        scores, deltas, origins, levels = (
            torch.cat(column, 1) for column in zip(*best, strict=True)
        )
        boxes = self.box2box_transform.apply_deltas(deltas.flatten(0, 1), origins.flatten(0, 1))
        boxes = boxes.view_as(origins)
        finite = is_finite(boxes) & (scores.abs() < torch.inf)

        proposals, limit = [], self.post_nms_topk[self.training]
        for n, size in enumerate(image_sizes):
            clipped = clip(boxes[n], size)
            rows = rows_where(finite[n] & Boxes(clipped).nonempty(self.min_box_size))
            rows = rows[
                nms(clipped[rows], scores[n][rows], levels[n][rows], self.nms_thresh, limit)
            ]
            proposals.append(
                Instances(
                    size, proposal_boxes=Boxes(clipped[rows]), objectness_logits=scores[n][rows]
                )
            )
        return proposals

    def _sparse_losses(
        self, maps: list[Tensor], anchors: Boxes, targets: list[Instances]
    ) -> dict[str, Tensor]:
        draws = [self.draw(anchors, target) for target in targets]
        positives, negatives, gt_boxes = zip(*draws, strict=True)
        drawn = [*positives, *negatives]
        images = torch.cat(
            [torch.full_like(chosen, k % len(targets)) for k, chosen in enumerate(drawn)]
        )
        rows, count = torch.cat(drawn), sum(map(len, positives))
        logits, deltas = self._predict_at(maps, images, rows)

        is_object = (torch.arange(len(rows), device=rows.device) < count).float()
        wanted = self.box2box_transform.get_deltas(
            anchors.tensor[rows[:count]], torch.cat(gt_boxes)
        )
        losses = {
            "loss_rpn_cls": F.binary_cross_entropy_with_logits(logits, is_object, reduction="sum"),
            "loss_rpn_loc": smooth_l1_loss(deltas[:count], wanted, self.smooth_l1_beta, "sum"),
        }
        capped = self.negatives_per_positive is not None
        normalizer = max(len(rows), 1) if capped else self.batch_size_per_image * len(targets)
        return {k: v / normalizer * self.loss_weight.get(k, 1.0) for k, v in losses.items()}

    def draw(self, anchors: Boxes, target: Instances) -> tuple[Tensor, Tensor, Tensor]:
        """One image's positive and negative anchors, and the positives' objects."""
        objects = target.gt_boxes.tensor
        overlaps = retry_if_cuda_oom(iou)(objects[:, None], anchors.tensor)
        matched = retry_if_cuda_oom(self.anchor_matcher)(overlaps)
        nearest, labels = (column.to(objects.device) for column in matched)
        if self.anchor_boundary_thresh >= 0:
            labels[~anchors.inside_box(target.image_size, self.anchor_boundary_thresh)] = -1
        quotas = (self.batch_size_per_image, self.positive_fraction)
        positives, negatives = subsample_labels(labels, *quotas, 0)
        if self.negatives_per_positive is not None:
            negatives = negatives[: int(self.negatives_per_positive * max(1, len(positives)))]
        return positives, negatives, objects[nearest[positives]]

    def _predict_at(
        self, maps: list[Tensor], images: Tensor, rows: Tensor
    ) -> tuple[Tensor, Tensor]:
        """[S] logits and [S, 4] deltas for the anchors `rows`, counted through all levels."""
        head = self.rpn_head
        per_cell = head.objectness_logits.out_channels
        cells, kinds = rows // per_cell, rows % per_cell
        sides = [side for level in maps for side in level.shape[2:]]
        shapes = on_device(sides, rows, rows.dtype).view(-1, 2)
        starts = shapes.prod(1).cumsum(0) - shapes.prod(1)
        levels = torch.bucketize(cells, starts, right=True) - 1
        cells, (heights, widths) = cells - starts[levels], shapes[levels].unbind(1)
        y, x = cells // widths, cells % widths

        # One RoIAlign sample a bin lands on each cell. Past the border it repeats the edge, where
        # the convolution pads with zeros.
        rois = torch.stack([images, x - 1, y - 1, x + 2, y + 2], 1)
        patches = pool_pyramid(maps, rois, levels, 3, [1.0] * len(maps), sampling_ratio=1)
        near = torch.arange(-1, 2, device=rows.device)
        in_y, in_x = (
            (at[:, None] + near >= 0) & (at[:, None] + near < end[:, None])
            for at, end in ((y, heights), (x, widths))
        )
        patches = patches * (in_y[:, None, :, None] & in_x[:, None, None, :])

        # As matrix products: convolution kernels would be set up anew for each number of rows.
        hidden = F.linear(patches.flatten(1), head.conv.weight.flatten(1), head.conv.bias).relu()
        logits, deltas = (
            F.linear(hidden, layer.weight.flatten(1), layer.bias)
            .float()
            .unflatten(1, (per_cell, -1))
            .take_along_dim(kinds[:, None, None], 1)[:, 0]
            for layer in (head.objectness_logits, head.anchor_deltas)
        )
        return logits[:, 0], deltas
