"""How well the pixels bear out a box as it is given."""

import torch
from torch import Tensor

from ...data.symmetries import Turn
from .zoom import Zoom, chunks

# A vote counts for an edge if it lies about this near to it, in box sides.
_TOLERANCE = 0.04
# However little an edge has, it cannot outweigh the other three.
_LEAST = 0.005
_MIRRORED_EDGES = [2, 1, 0, 3]


@torch.no_grad()
def edge_agreement(zoom: Zoom, image: Tensor, boxes: Tensor, classes: Tensor) -> Tensor:
    """[R] from 0 to 1: the geometric mean over the edges of the share of votes near each.

    Unlike the distance to zoom's own box, it accepts either of two plausible edges. `boxes` are
    on the CPU and inside the image, and there is at least one.
    """
    symmetries, parts = zoom.lessons.symmetries, []
    for given, labels in chunks(boxes, classes.to(zoom.device)):
        crops = zoom.crops(image, given).to(zoom.device)
        shares = _votes_near_edges(zoom, crops, labels)
        if symmetries.mirror is not None:  # a second view, if training knew such crops
            partners = [symmetries.class_after(Turn(mirror=True), k) for k in labels.tolist()]
            mirrored = _votes_near_edges(zoom, crops.flip(3), labels.new_tensor(partners))
            shares = (shares + mirrored[:, _MIRRORED_EDGES]) / 2
        parts.append(shares.clamp(min=_LEAST).log().mean(1).exp())
    return torch.cat(parts).cpu()


def _votes_near_edges(zoom: Zoom, crops: Tensor, classes: Tensor) -> Tensor:
    outputs = zoom.network(crops, classes)
    distances = (outputs.votes - zoom.network.given[:, None]) / _TOLERANCE
    return (outputs.heat * (-0.5 * distances**2).exp()).sum(2)
