"""Precise RoI Pooling (Jiang et al. 2018, section 3.2), and RoIAlign on the same kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .library import EXACT, has_kernels, kernels
from .plain_pooling import check_indices, plain_pool_pyramid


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
        input: [N, C, H, W] in any layout; float32, float64, bfloat16 or float16.
        rois: [R, 5] rows of (batch index, x1, y1, x2, y2), or one [Ri, 4] tensor for each image.
        output_size: the number of bins, as one number or (height, width).
        spatial_scale: multiplies the coordinates to bring them onto the map.
        aligned: puts cell i at i + 0.5, as Detectron2's ROIAlignV2 does. False puts it at i,
            which is the authors' convention.

    Returns:
        [R, C, height, width], contiguous, with the dtype of `input`.
    """
    if not isinstance(rois, Tensor):
        rois = boxes_to_rois(rois)
    levels = rois.new_zeros(rois.shape[:1], dtype=torch.int64)
    output = pool_pyramid([input], rois, levels, output_size, [spatial_scale], aligned)
    if rois.is_cuda and not torch.compiler.is_compiling():
        check_indices(rois, levels, len(input), 1)  # a CUDA kernel cannot raise, and gives zeros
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
        if level.dim() != 4 or not level.is_floating_point():
            raise ValueError(
                f"features must be float [N, C, H, W], not {level.dtype} {level.shape}"
            )
        if level.device != rois.device:
            raise ValueError(f"features are on {level.device} but rois on {rois.device}")
    # Half precision cannot hold coordinates: bfloat16 rounds 1204 to 1200.
    rois = rois.to(torch.promote_types(features[0].dtype, torch.float32))
    if sampling_ratio != EXACT:
        rois = rois.detach()
    pool = kernels.pool if has_kernels(rois) else plain_pool_pyramid
    return pool(list(features), rois, levels, list(scales), height, width, sampling_ratio, aligned)


def boxes_to_rois(boxes: Sequence[Tensor]) -> Tensor:
    """One [Ri, 4] tensor for each image -> [R, 5], with the image's index in front."""
    if not boxes or any(x.dim() != 2 or x.shape[1] != 4 for x in boxes):
        raise ValueError("a list of boxes must hold one [Ri, 4] tensor for each image")
    dtype = torch.promote_types(boxes[0].dtype, torch.float32)
    return torch.cat([nn.functional.pad(x.to(dtype), (1, 0), value=i) for i, x in enumerate(boxes)])
