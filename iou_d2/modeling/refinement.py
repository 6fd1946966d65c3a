"""Box refinement by gradient ascent on the predicted IoU."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from .boxes import is_valid, sides

# ([R, 4] boxes, [R] their row numbers among all the boxes) -> [R] predicted IoUs.
Objective = Callable[[Tensor, Tensor], Tensor]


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

    @torch.inference_mode(False)
    @torch.no_grad()
    def __call__(self, objective: Objective, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """[R, 4] -> the refined boxes and their [R] predicted IoUs."""
        boxes = boxes.clone()
        ious = boxes.new_zeros(len(boxes))
        rows = torch.arange(len(boxes), device=boxes.device)
        moving = torch.ones_like(rows, dtype=torch.bool)
        for step in range(self.steps + 1):
            current = boxes[rows].requires_grad_(step < self.steps)
            with torch.enable_grad():
                predicted = objective(current, rows)
            if step:
                gain = predicted - ious[rows]
                moving &= (gain.abs() >= self.min_gain) & (gain >= -self.max_drop)
            ious[rows] = predicted
            if step == self.steps:
                break
            (gradient,) = torch.autograd.grad(predicted, current, torch.ones_like(predicted))
            moved = current + self.step_size * sides(current) * gradient
            moving &= is_valid(moved)
            boxes[rows] = moved.where(moving[:, None], current)
            # Dropping finished boxes saves work on a CPU, but would make a GPU wait.
            if boxes.device.type == "cpu":
                rows, moving = rows[moving], moving[moving]
                if not len(rows):
                    break
        return boxes, ious
