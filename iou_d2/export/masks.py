"""Draws masks without a loop over the objects, which Detectron2 and zoom both have."""

import torch
from torch import Tensor

from ..modeling.zoom.masks import UndrawnMasks
from ..ops.reference_pooling import numbered

# Zoom's windows are cut into squares of this side, which a graph can take as one batch.
_BLOCK = 32


def pasted(masks: Tensor, boxes: Tensor, height: int, width: int) -> Tensor:
    """[R, M, M] probabilities in the boxes -> [R, H, W] bool."""
    side = masks.shape[1]

    def bilinear_weights(low: Tensor, high: Tensor, length: int) -> Tensor:
        """[R, length, M]"""
        places = (torch.arange(length) + 0.5 - low) / (high - low) * side
        return (1 - (places[:, :, None] - (torch.arange(side) + 0.5)).abs()).relu()

    x1, y1, x2, y2 = boxes.split(1, 1)
    return bilinear_weights(y1, y2, height) @ masks @ bilinear_weights(x1, x2, width).mT >= 0.5


def in_windows(masks: UndrawnMasks) -> dict[str, Tensor]:
    """Each mask's window as x1, y1, x2, y2, and the pixels of all windows, row after row."""
    windows = masks.windows()
    corners, sizes = windows[:, :2], (windows[:, 2:] - windows[:, :2]).clamp(min=0)
    areas = sizes[:, 0] * sizes[:, 1]
    blocks = (sizes + _BLOCK - 1).div(_BLOCK, rounding_mode="trunc")
    owner, number = numbered(blocks[:, 0] * blocks[:, 1] * (masks.slots >= 0))
    row = number.div(blocks[owner, 0], rounding_mode="trunc")
    first = _BLOCK * torch.stack([number - row * blocks[owner, 0], row], 1)
    # [blocks, 2, _BLOCK]. Past the window's end, its last line is drawn again.
    within = (first[:, :, None] + torch.arange(_BLOCK)).minimum(sizes[owner, :, None] - 1)
    xs, ys = (corners[owner, :, None] + within).unbind(1)
    cells = ys[:, :, None] * masks.image.shape[2] + xs[:, None]
    pixels = masks.image.permute(1, 2, 0).reshape(-1, 3)[cells].permute(0, 3, 1, 2)
    logits = masks.logits(masks.slots[owner], ys, xs, pixels)

    starts = (areas.cumsum(0) - areas)[owner, None] + within[:, 1] * sizes[owner, :1]
    places = starts[:, :, None] + within[:, None, 0]
    filled = torch.ones(areas.sum().item())  # type: ignore[arg-type]
    inside = filled.scatter(0, places.flatten(), logits.flatten()) > 0
    return {"mask_windows": windows, "mask_pixels": inside}
