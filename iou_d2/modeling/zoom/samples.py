"""What zoom trains on."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...data.symmetries import Turn


class Samples(NamedTuple):
    """R crops. A mask is learnt at a grid of G x G pixels of the image; without masks, G is 0."""

    crops: Tensor  # [R, 3, side, side]
    edges: Tensor  # [R, 4]: the object's, in units of the given box
    classes: Tensor  # [R]
    places: Tensor  # [R, G, 2]: x of the grid's columns and y of its rows, as fractions of the crop
    pixels: Tensor  # [R, 3, G, G]
    masks: Tensor  # [R, 1, G, G] bool, and empty for an object that has none

    def turn(self, row: int, turn: Turn) -> None:
        """In place, and all but the class."""
        for planes in (self.crops, self.pixels, self.masks):
            turned = turn.image(planes[row].permute(1, 2, 0).numpy()).transpose(2, 0, 1)
            planes[row] = torch.from_numpy(turned.copy())
        # Both rise along each axis, before the turn and after it.
        for points in (self.edges[row].view(2, 2), self.places[row]):
            points.copy_(torch.from_numpy(np.sort(turn.points(points.numpy(), 1, 1), 0)))
