"""What zoom's network learns from a batch of crops."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ..boxes import iou
from .mask_head import MaskMaps
from .network import ZoomNetwork
from .samples import Samples

# A box trains the edges if it overlaps its object this much. From further off, the object's far
# edge is outside the crop.
_EDGE_IOU = 0.35
# It has the object's class if it reaches COCO's least IoU, before or after moving.
_CLASS_IOU = 0.5
# Edge errors are about a tenth of a side, so their weight brings them to unit size. The spread of
# the votes makes each cell right and not just their mean. Classes only help with rescoring.
_EDGE_WEIGHT, _SPREAD_WEIGHT, _IOU_WEIGHT, _CLASS_WEIGHT = 10, 3, 3, 0.3
_MASK_WEIGHT = 2


def zoom_losses(network: ZoomNetwork, samples: Samples, label_noise: float) -> dict[str, Tensor]:
    """`samples` are on the CPU."""
    weight = 1.0
    if not len(samples.crops):  # a blank crop without weight still reaches every parameter
        samples, weight = Samples(*(part.new_zeros(1, *part.shape[1:]) for part in samples)), 0.0
    samples = Samples(*(part.to(network.given.device, non_blocking=True) for part in samples))
    crops, edges, classes = samples.crops, samples.edges, samples.classes

    outputs = network(crops, classes)
    ious = torch.stack([iou(network.given, edges), iou(outputs.edges, edges)], 1)
    is_near = ious[:, 0] > _EDGE_IOU

    def distance(places: Tensor, wanted: Tensor) -> Tensor:
        return F.smooth_l1_loss(
            places, wanted.expand_as(places), reduction="none", beta=label_noise
        )

    spread = (outputs.heat * distance(outputs.votes, edges[:, :, None])).sum(2)
    errors = (_EDGE_WEIGHT * distance(outputs.edges, edges) + _SPREAD_WEIGHT * spread).mean(1)
    background = len(network.class_embedding)
    labels = classes.where(is_near & (ious.amax(1) > _CLASS_IOU), background)
    iou_loss = F.binary_cross_entropy_with_logits(outputs.iou_logits, ious)
    losses = {
        "loss_zoom_edges": (errors * is_near).sum() / is_near.sum().clamp(min=1),
        "loss_zoom_iou": weight * _IOU_WEIGHT * iou_loss,
        "loss_zoom_cls": weight * _CLASS_WEIGHT * F.cross_entropy(outputs.class_logits, labels),
    }
    if outputs.masks:
        has_mask = is_near & samples.masks.flatten(1).any(1)
        errors = _MASK_WEIGHT * _mask_errors(outputs.masks, samples)
        losses["loss_zoom_mask"] = (errors * has_mask).sum() / has_mask.sum().clamp(min=1)
    return losses


def _mask_errors(maps: MaskMaps, samples: Samples) -> Tensor:
    """[R]. The soft IoU makes a thin object count as much as one that fills its box."""
    xs, ys = samples.places.unbind(2)
    logits = maps.logits(ys, xs, samples.pixels)
    in_crop = (samples.places - 0.5).abs() < 0.5
    seen = in_crop[:, :, None, 1] & in_crop[:, None, :, 0]
    wanted, probs = (samples.masks[:, 0] & seen).float(), logits.sigmoid() * seen
    entropy = F.binary_cross_entropy_with_logits(logits, wanted, seen.float(), reduction="none")
    common = (probs * wanted).sum((1, 2))
    union = (probs + wanted).sum((1, 2)) - common
    return entropy.mean((1, 2)) + 1 - common / (union + 1)
