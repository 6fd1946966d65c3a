"""Compiled operators. This package needs PyTorch and torchvision, but not Detectron2."""

from .nms import guided_nms, nms, nms_leaders, soft_nms
from .pooling import PrRoIPool, pool_pyramid, prroi_pool

__all__ = [
    "PrRoIPool",
    "guided_nms",
    "nms",
    "nms_leaders",
    "pool_pyramid",
    "prroi_pool",
    "soft_nms",
]
