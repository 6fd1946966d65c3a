"""Box refinement by gradient ascent on the predicted IoU."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..boxes import is_valid, rows_where, sides

# ([R, 4] boxes, their rows among all the boxes, whether the gradient is wanted)
# -> their [R] predicted IoUs, and its [R, 4] gradient.
Objective = Callable[[Tensor, Tensor | slice, bool], tuple[Tensor, Tensor]]


@dataclass(kw_only=True)
class GradientAscent:
    """Algorithm 2 of IoU-Net, on all boxes at once.

    A box stops after a step that changes its predicted IoU by less than `min_gain` or lowers it by
    more than `max_drop`. That last step is kept, as in the paper. Unlike there, a step that would
    turn the box inside out is not taken.
    """

    steps: int = 5
    step_size: float = 0.5
    min_gain: float = 0.001
    max_drop: float = 0.01

    def __post_init__(self) -> None:
        if min(self.steps, self.step_size, self.min_gain, self.max_drop) < 0:
            raise ValueError(f"no setting may be negative: {self}")

    @torch.no_grad()
    def __call__(self, objective: Objective, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """[R, 4] -> the refined boxes and their [R] predicted IoUs."""
        # Dropping finished boxes saves work on a CPU. A GPU would wait, and a graph cannot branch.
        drops = boxes.is_cpu and not torch.compiler.is_exporting()
        ious, gradient = objective(boxes, slice(None), self.steps > 0)
        moving = torch.ones_like(ious, dtype=torch.bool)
        for left in reversed(range(self.steps)):
            moved = boxes + self.step_size * sides(boxes) * gradient
            moving = moving & is_valid(moved)
            boxes, before = moved.where(moving[:, None], boxes), ious
            if not drops:
                ious, gradient = objective(boxes, slice(None), left > 0)
            elif len(rows := rows_where(moving)):
                ious, gradient = ious.clone(), gradient.clone()
                ious[rows], gradient[rows] = objective(boxes[rows], rows, left > 0)
            gain = ious - before
            moving = moving & (gain.abs() >= self.min_gain) & (gain >= -self.max_drop)
        return boxes, ious
