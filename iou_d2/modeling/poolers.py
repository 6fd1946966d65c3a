"""Pooling from a feature pyramid."""

import math
from collections.abc import Sequence

from detectron2.structures import Boxes
from torch import Tensor, nn

from ..ops.pooling import EXACT, boxes_to_rois, pool_pyramid

POOLER_TYPES = ("PrRoIPool", "ROIAlignV2", "ROIAlign")
_LOG_GUARD = 1e-8  # Detectron2's, so that a box on the border of two levels gets the same one


class PyramidPooler(nn.Module):
    """Detectron2's `ROIPooler` in one kernel call, with "PrRoIPool" as a further `pooler_type`.

    PrRoIPool has ROIAlignV2's half-cell shift, and no use for `sampling_ratio`.
    """

    def __init__(
        self,
        output_size: int | Sequence[int],
        scales: Sequence[float],
        sampling_ratio: int = 0,
        pooler_type: str = "PrRoIPool",
        canonical_box_size: int = 224,
        canonical_level: int = 4,
    ) -> None:
        super().__init__()
        if pooler_type not in POOLER_TYPES:
            raise ValueError(f"pooler_type must be one of {POOLER_TYPES}, not {pooler_type!r}")
        self.min_level = round(-math.log2(scales[0]))
        self.scales = [2.0 ** -(self.min_level + k) for k in range(len(scales))]
        if not all(map(math.isclose, scales, self.scales)):
            raise ValueError(f"scales must be consecutive powers of 1/2, not {scales}")
        height, width = (output_size,) * 2 if isinstance(output_size, int) else output_size
        self.output_size = height, width
        self.sampling_ratio = EXACT if pooler_type == "PrRoIPool" else max(sampling_ratio, 0)
        self.aligned = pooler_type != "ROIAlign"
        self.canonical_box_size = canonical_box_size
        self.canonical_level = canonical_level

    def forward(self, x: list[Tensor], box_lists: list[Boxes]) -> Tensor:
        """The levels, finest first, and each image's boxes -> [R, C, height, width]."""
        rois = boxes_to_rois([boxes.tensor for boxes in box_lists])
        return self.pool(x, rois, self.assign_levels(rois[:, 1:]))

    def assign_levels(self, boxes: Tensor) -> Tensor:
        """[R, 4] -> [R] positions in the pyramid, by equation 1 of the FPN paper."""
        side = (boxes[:, 2:] - boxes[:, :2]).detach().prod(1).sqrt()
        octaves = (side / self.canonical_box_size + _LOG_GUARD).log2()
        level = (self.canonical_level + octaves).floor()
        level = level.where(level > self.min_level, self.min_level) - self.min_level  # NaN too
        return level.clamp(max=len(self.scales) - 1).long()

    def pool(self, features: list[Tensor], rois: Tensor, levels: Tensor) -> Tensor:
        return pool_pyramid(
            features, rois, levels, self.output_size, self.scales, self.aligned, self.sampling_ratio
        )
