"""Precise RoI Pooling (Jiang et al. 2018, section 3.2), and RoIAlign on the same kernels."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .backends import has_kernels, has_prroi_kernels
from .library import kernels
from .reference_crops import pool_crops
from .reference_pooling import EXACT, TiledPooling, reference_pool_pyramid

# A map of up to this many channels counts as an image, which has faster ways to be cropped.
_MOST_IMAGE_CHANNELS = 4


def prroi_pool(
    input: Tensor,
    rois: Tensor | Sequence[Tensor],
    output_size: int | Sequence[int],
    spatial_scale: float = 1.0,
    aligned: bool = True,
) -> Tensor:
    """Averages the bilinear interpolant of `input` exactly over each bin of each box.

    Differentiable by the features and by the boxes. The map counts as zero outside its border.
    An empty, inverted or non-finite box gives zeros, and zero gradients.

    Args:
        input: [N, C, H, W] in any layout; float32, float64, bfloat16 or float16. An image may
            also be uint8, and is then read in place.
        rois: [R, 5] rows of (batch index, x1, y1, x2, y2), or one [Ri, 4] tensor for each image.
        output_size: the number of bins, as one number or (height, width).
        spatial_scale: multiplies the coordinates to bring them onto the map.
        aligned: puts cell i at i + 0.5, as Detectron2's ROIAlignV2 does. False puts it at i,
            which is the authors' convention.

    Returns:
        [R, C, height, width], contiguous, with the dtype of `input`, or float32 for uint8.
    """
    if not isinstance(rois, Tensor):
        rois = boxes_to_rois(rois)
    levels = rois.new_zeros(rois.shape[:1], dtype=torch.int64)
    output = pool_pyramid([input], rois, levels, output_size, [spatial_scale], aligned)
    if not torch.compiler.is_compiling():
        index = rois[:, 0]  # only the CPU's kernels can raise; the others give zeros
        if not ((index >= 0) & (index < len(input)) & (index == index.floor())).all():
            raise RuntimeError(f"a box's batch index is not among the {len(input)} images")
    return output


class PrRoIPool(nn.Module):
    """:func:`prroi_pool` as a module."""

    def __init__(
        self, output_size: int | Sequence[int], spatial_scale: float = 1.0, aligned: bool = True
    ) -> None:
        super().__init__()
        self.output_size = output_size
        self.spatial_scale = spatial_scale
        self.aligned = aligned

    def forward(self, input: Tensor, rois: Tensor | Sequence[Tensor]) -> Tensor:
        return prroi_pool(input, rois, self.output_size, self.spatial_scale, self.aligned)

    def extra_repr(self) -> str:
        return f"{self.output_size}, spatial_scale={self.spatial_scale}, aligned={self.aligned}"


def pool_pyramid(
    features: Sequence[Tensor],
    rois: Tensor,
    levels: Tensor,
    output_size: int | Sequence[int],
    scales: Sequence[float],
    aligned: bool = True,
    sampling_ratio: int = EXACT,
) -> Tensor:
    """:func:`prroi_pool` over several maps in one call: box r reads `features[levels[r]]`.

    A `sampling_ratio` of 0 or more gives torchvision's `roi_align` with that ratio instead, which
    has no box gradient.
    """
    height, width = (output_size, output_size) if isinstance(output_size, int) else output_size
    if rois.dim() != 2 or rois.shape[1] != 5:
        raise ValueError(f"rois must be [R, 5], not {list(rois.shape)}")
    if height < 1 or width < 1:
        raise ValueError(f"output_size must be positive, not {output_size}")
    for level in features:
        if level.dim() != 4 or not (level.is_floating_point() or level.dtype == torch.uint8):
            raise ValueError(
                f"features must be float or uint8 [N, C, H, W], not {level.dtype} {level.shape}"
            )
        if level.device != rois.device:
            raise ValueError(f"features are on {level.device} but rois on {rois.device}")
    # Half precision cannot hold coordinates: bfloat16 rounds 1204 to 1200.
    rois = rois.to(torch.promote_types(features[0].dtype, torch.float32))
    if sampling_ratio != EXACT:
        rois = rois.detach()
    first, exact = features[0], sampling_ratio == EXACT
    is_image = exact and len(features) == 1 and first.shape[1] <= _MOST_IMAGE_CHANNELS
    if is_image and torch.compiler.is_exporting() and first.shape[0] == 1:
        return pool_crops(first, rois, scales[0], height, width, aligned)
    if first.dtype == torch.uint8:
        if not exact or len(features) > 1:
            raise ValueError("uint8 can only be pooled by PrRoIPool, from one map")
        if is_image and rois.is_cpu and has_kernels(rois) and not rois.requires_grad:
            return kernels.pool_bytes(first, rois, scales[0], height, width, aligned)
        compiled = False
    else:
        compiled = has_prroi_kernels(rois) if exact else has_kernels(rois)
    pool = kernels.pool if compiled else reference_pool_pyramid
    return pool(list(features), rois, levels, list(scales), height, width, sampling_ratio, aligned)


# The gradient of the pooled values -> [R, 4], that of the boxes.
BoxGradient = Callable[[Tensor], Tensor]


def movable_pooling(
    features: list[Tensor], height: int, width: int, scales: list[float], aligned: bool = True
) -> Callable[[Tensor, Tensor], tuple[Tensor, BoxGradient]]:
    """PrRoIPool for boxes that move over fixed maps: (rois, levels) -> (pooled, its gradient).

    The gradient needs no autograd, so it can be exported and used under inference mode.
    """
    if not has_prroi_kernels(features[0]):
        table = TiledPooling(features, scales, height, width, aligned)

        def by_reference(rois: Tensor, levels: Tensor) -> tuple[Tensor, BoxGradient]:
            tiles = table.cover(rois, levels)
            return tiles.pool(), tiles.box_gradient

        return by_reference

    def by_kernels(rois: Tensor, levels: Tensor) -> tuple[Tensor, BoxGradient]:
        arguments = (features, rois, levels, scales, height, width, EXACT, aligned)
        dtype = features[0].dtype
        pooled = kernels.pool(*arguments)
        return pooled, lambda grad: kernels._pool_box_grad(grad.to(dtype), *arguments)[:, 1:]

    return by_kernels


def boxes_to_rois(boxes: Sequence[Tensor]) -> Tensor:
    """One [Ri, 4] tensor for each image -> [R, 5], with the image's index in front."""
    if not boxes or any(rows.dim() != 2 or rows.shape[1] != 4 for rows in boxes):
        raise ValueError("a list of boxes must hold one [Ri, 4] tensor for each image")
    dtype = torch.promote_types(boxes[0].dtype, torch.float32)
    rois = [F.pad(rows.to(dtype), (1, 0), value=image) for image, rows in enumerate(boxes)]
    return torch.cat(rois)
