"""What zoom's network learns from a batch of crops."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ..boxes import iou
from .network import ZoomNetwork

# A box trains the edges if it overlaps its object this much. From further off, the object's far
# edge is outside the crop.
_EDGE_IOU = 0.35
# It has the object's class if it reaches COCO's least IoU, before or after moving.
_CLASS_IOU = 0.5
# Edge errors are about a tenth of a side, so their weight brings them to unit size. The spread of
# the votes makes each cell right and not just their mean. Classes only help with rescoring.
_EDGE_WEIGHT, _SPREAD_WEIGHT, _IOU_WEIGHT, _CLASS_WEIGHT = 10, 3, 3, 0.3


def zoom_losses(
    network: ZoomNetwork, crops: Tensor, edges: Tensor, classes: Tensor
) -> dict[str, Tensor]:
    """`edges` are the objects' [R, 4], in units of the given boxes. All three are on the CPU."""
    batch, weight = [crops, edges, classes], 1.0
    if not len(crops):  # a blank crop without weight still reaches every parameter
        batch, weight = [part.new_zeros(1, *part.shape[1:]) for part in batch], 0.0
    crops, edges, classes = (part.to(network.given.device, non_blocking=True) for part in batch)

    outputs = network(crops, classes)
    ious = torch.stack([iou(network.given, edges), iou(outputs.edges, edges)], 1)
    is_near = ious[:, 0] > _EDGE_IOU
    spread = (outputs.heat * (outputs.votes - edges[:, :, None]).abs()).sum(2)
    errors = (_EDGE_WEIGHT * (outputs.edges - edges).abs() + _SPREAD_WEIGHT * spread).mean(1)
    background = len(network.class_embedding)
    labels = classes.where(is_near & (ious.amax(1) > _CLASS_IOU), background)
    iou_loss = F.binary_cross_entropy_with_logits(outputs.iou_logits, ious)
    return {
        "loss_zoom_edges": (errors * is_near).sum() / is_near.sum().clamp(min=1),
        "loss_zoom_iou": weight * _IOU_WEIGHT * iou_loss,
        "loss_zoom_cls": weight * _CLASS_WEIGHT * F.cross_entropy(outputs.class_logits, labels),
    }
