"""The pooling kernels' twin in plain PyTorch, for devices that have no kernel."""

import torch
from torch import Tensor
from torchvision.ops import roi_align

from .library import EXACT

# Boxes are pooled in chunks whose intermediate result has about this many elements.
_CHUNK_ELEMENTS = 2**26


def plain_pool_pyramid(
    features: list[Tensor],
    rois: Tensor,
    levels: Tensor,
    scales: list[float],
    height: int,
    width: int,
    sampling_ratio: int,
    aligned: bool,
) -> Tensor:
    """Takes the arguments of the compiled operator. Autograd supplies both gradients."""
    images, channels = features[0].shape[:2]
    check_indices(rois, levels, images, len(features))
    maps = levels * images + rois[:, 0].long()
    order = maps.argsort(stable=True)
    counts = maps.bincount(minlength=len(features) * images).tolist()
    by_map = rois[order, 1:].split(counts)
    parts = [rois.new_zeros(0, channels, height, width)]
    with torch.autocast(rois.device.type, enabled=False):
        # Maps without boxes are pooled too, so that every level gets a gradient.
        for level, scale in enumerate(scales):
            batch = features[level].to(rois.dtype)
            boxes = list(by_map[level * images : (level + 1) * images])
            if sampling_ratio == EXACT:
                for cells, on_image in zip(batch.unbind(), boxes, strict=True):
                    parts += _integrate(cells, on_image, scale, height, width, aligned)
            else:
                size = (height, width)
                parts.append(roi_align(batch, boxes, size, scale, sampling_ratio, aligned))
    return torch.cat(parts)[order.argsort()].to(features[0].dtype)


def check_indices(rois: Tensor, levels: Tensor, images: int, num_levels: int) -> None:
    index = rois[:, 0]
    known = (index >= 0) & (index < images) & (index == index.floor())
    if not (known & (levels >= 0) & (levels < num_levels)).all():
        raise RuntimeError(f"a box's batch index or level is not among the {images} images' maps")


def _integrate(
    cells: Tensor, boxes: Tensor, scale: float, height: int, width: int, aligned: bool
) -> list[Tensor]:
    """[C, H, W] and [R, 4] -> chunks of [R, C, height, width]."""
    channels, rows, columns = cells.shape
    valid = (boxes.isfinite().all(1) & (boxes[:, 2:] > boxes[:, :2]).all(1))[:, None]
    # Thin bins need float64, which Apple's GPUs lack.
    boxes = boxes if boxes.device.type == "mps" else boxes.double()
    off_the_map = boxes.new_tensor([-4, -4, -2, -2])
    boxes = torch.where(valid, boxes * scale - (0.5 if aligned else 0), off_the_map)
    parts = []
    for chunk in boxes.split(max(1, _CHUNK_ELEMENTS // max(1, channels * height * columns))):
        vertical = _bin_weights(chunk[:, 1], chunk[:, 3], height, rows).to(cells.dtype)
        horizontal = _bin_weights(chunk[:, 0], chunk[:, 2], width, columns).to(cells.dtype)
        strips = torch.einsum("rph,chw->rpcw", vertical, cells)
        parts.append(torch.einsum("rpcw,rqw->rcpq", strips, horizontal))
    return parts


def _bin_weights(low: Tensor, high: Tensor, bins: int, cells: int) -> Tensor:
    """[R, bins, cells]: the mean of each cell's tent function over each bin."""
    size = ((high - low) / bins)[:, None, None]
    edges = low[:, None, None] + size * torch.arange(bins + 1, device=low.device)[:, None]
    offset = (edges - torch.arange(cells, device=low.device)).clamp(-1, 1)
    antiderivative = offset - offset * offset.abs() / 2
    return antiderivative.diff(dim=1) / size.clamp(min=1e-18)
