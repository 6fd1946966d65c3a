"""What zoom makes of a box as it is given."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...data.symmetries import Turn
from .network import ZoomOutputs
from .zoom import Zoom, chunks

# A vote counts for an edge if it lies about this near to it, in box sides.
_TOLERANCE = 0.04
# However little an edge has, it cannot outweigh the other three.
_LEAST = 0.005
_MIRRORED_EDGES = [2, 1, 0, 3]


class Judgement(NamedTuple):
    """
    Attributes:
        support: [R] from 0 to 1, the geometric mean over the edges of the share of votes near each.
            Unlike the distance to zoom's own box, it accepts either of two plausible edges.
        class_probs: [R, K + 1], the last for no object. The given classes do not affect them.
    """

    support: Tensor
    class_probs: Tensor


@torch.no_grad()
def judge(zoom: Zoom, image: Tensor, boxes: Tensor, classes: Tensor) -> Judgement:
    """`boxes` are on the CPU and inside the image, and there is at least one."""
    symmetries, parts = zoom.lessons.symmetries, []
    for given, labels in chunks(boxes, classes.to(zoom.device)):
        crops = zoom.crops(image, given).to(zoom.device)
        outputs = zoom.network(crops, labels)
        shares = _votes_near_edges(zoom, outputs)
        if symmetries.mirror is not None:  # a second view, if training knew such crops
            partners = [symmetries.class_after(Turn(mirror=True), k) for k in labels.tolist()]
            mirrored = zoom.network(crops.flip(3), labels.new_tensor(partners))
            shares = (shares + _votes_near_edges(zoom, mirrored)[:, _MIRRORED_EDGES]) / 2
        support = shares.clamp(min=_LEAST).log().mean(1).exp()
        parts.append((support.cpu(), outputs.class_logits.softmax(1).cpu()))
    return Judgement(*map(torch.cat, zip(*parts, strict=True)))


def _votes_near_edges(zoom: Zoom, outputs: ZoomOutputs) -> Tensor:
    distances = (outputs.votes - zoom.network.given[:, None]) / _TOLERANCE
    return (outputs.heat * (-0.5 * distances**2).exp()).sum(2)
