"""How well the pixels bear out a box as it is given."""

import torch
from torch import Tensor

from .zoom import Zoom, chunks

# A vote counts for an edge if it lies about this near to it, in box sides.
_TOLERANCE = 0.04
# However little an edge has, it cannot outweigh the other three.
_LEAST = 0.005


def edge_support(zoom: Zoom, image: Tensor, boxes: Tensor, classes: Tensor) -> Tensor:
    """[R] from 0 to 1: the geometric mean over the edges of the share of votes near each.

    Unlike the distance to zoom's own box, it accepts either of two plausible edges. `boxes` are
    on the CPU and inside the image, and there is at least one.
    """
    network, parts = zoom.network, []
    for given, labels in chunks(boxes, classes.to(zoom.seen.device)):
        crops, shares = zoom.crops(image, given).to(labels.device), []
        for view in (crops, crops.flip(3)):
            reading = network(view, labels)
            distances = (reading.votes - network.given[:, None]) / _TOLERANCE
            shares.append((reading.heat * (-0.5 * distances**2).exp()).sum(2))
        both = (shares[0] + shares[1][:, [2, 1, 0, 3]]) / 2  # a mirror swaps left and right
        parts.append(both.clamp(min=_LEAST).log().mean(1).exp())
    return torch.cat(parts).cpu()
