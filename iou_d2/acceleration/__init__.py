"""The one explicit step that makes a built model fast on its device."""

import ctypes
import platform
from typing import Any

import torch
from detectron2.layers import Conv2d, DeformConv, ModulatedDeformConv, ROIAlign
from detectron2.modeling.backbone.fpn import LastLevelP6P7
from detectron2.modeling.poolers import ROIPooler
from detectron2.modeling.roi_heads import BaseKeypointRCNNHead
from torch import nn

from ..modeling import PyramidPooler
from ..ops.library import warn_if_not_built
from . import layers


def accelerate(model: nn.Module) -> nn.Module:
    """In place, for the device that the model is on. Parameters and results stay as they are.

    On a CPU it also tells glibc to keep freed memory, for the whole process.
    """
    use_our_poolers(model)
    if next(model.parameters()).is_cpu:
        warn_if_not_built()
        keep_freed_memory()
        _swap_convnext_blocks(model)
        for module in model.modules():
            _swap_for_cpu(module)
    # Activations follow the weights' layout. Deformable kernels refuse any but the stock one.
    if not any(isinstance(module, DeformConv | ModulatedDeformConv) for module in model.modules()):
        model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    for module in model.modules():
        if isinstance(module, BaseKeypointRCNNHead):  # its loss takes a view that needs NCHW
            module.to(memory_format=torch.contiguous_format)
    return model


def use_our_poolers(model: nn.Module) -> None:
    """Ours also keep coordinates exact in mixed precision."""
    for parent in list(model.modules()):
        children: dict[str, Any] = dict(parent.named_children())
        for name, child in children.items():
            if type(child) is ROIPooler and type(first := child.level_poolers[0]) is ROIAlign:
                pooler = PyramidPooler(
                    child.output_size,
                    [level.spatial_scale for level in child.level_poolers],
                    first.sampling_ratio,
                    "ROIAlignV2" if first.aligned else "ROIAlign",
                    child.canonical_box_size,
                    child.canonical_level,
                )
                setattr(parent, name, pooler)


def _swap_convnext_blocks(model: nn.Module) -> None:
    for module in model.modules():
        if type(module).__module__ == "timm.models.convnext":
            from .convnext import FastBlock

            if FastBlock.suits(module):
                module.__class__ = FastBlock


def _swap_for_cpu(module: nn.Module) -> None:
    if type(module) is Conv2d:
        module.__class__ = layers.FastConv2d
        if type(module.activation) is nn.ReLU:
            module.activation.inplace = True
    elif type(module) is nn.Conv2d and layers.DepthwiseConv2d.suits(module):
        module.__class__ = layers.DepthwiseConv2d
    elif type(module) is LastLevelP6P7:
        module.p6.__class__ = module.p7.__class__ = layers.NarrowSafeConv2d


def keep_freed_memory() -> None:
    """Stops glibc from unmapping each large tensor, only to fault it in again at the next layer."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(mmap_max, 0)
        mallopt(trim_threshold, 2**31 - 1)
