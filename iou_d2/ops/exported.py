"""What a graph captured by `torch.export` needs in place of Python's control flow."""

from collections.abc import Callable

import torch
import torchvision
from torch import Tensor


@torch.library.custom_op("iou_d2::greedy_nms", mutates_args=())
def greedy_nms(boxes: Tensor, scores: Tensor, threshold: float, limit: int) -> Tensor:
    """torchvision's NMS and its limit as one operator, so that a runtime can stop at the limit."""
    return torchvision.ops.nms(boxes, scores, threshold)[:limit]


@greedy_nms.register_fake
def _kept_shape(boxes: Tensor, scores: Tensor, threshold: float, limit: int) -> Tensor:
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


def repeat_while(
    condition: Callable[..., Tensor],
    step: Callable[..., tuple[Tensor, ...]],
    state: tuple[Tensor, ...],
) -> tuple[Tensor, ...]:
    """`torch.while_loop`, which outside an export would compile the step."""
    if torch.compiler.is_exporting():
        return torch.while_loop(condition, step, state)
    while condition(*state):
        state = step(*state)
    return state
