"""Loads the extension, and gives its operators their shape and autograd rules."""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor

try:
    import_module("iou_d2._C")
except ModuleNotFoundError as error:
    raise ImportError(
        "iou_d2's extension is not built. In the checkout, run `make env` or "
        "`pip install --no-build-isolation --editable .`"
    ) from error

kernels = torch.ops.iou_d2


@torch.library.register_fake("iou_d2::pool")
def _pool_shape(
    features: list[Tensor], rois: Tensor, levels: Tensor, scales: list[float], *settings: Any
) -> Tensor:
    return features[0].new_empty((rois.shape[0], features[0].shape[1], *settings[:2]))


@torch.library.register_fake("iou_d2::pool_bytes")
def _pool_bytes_shape(image: Tensor, rois: Tensor, scale: float, *settings: Any) -> Tensor:
    return rois.new_empty((rois.shape[0], image.shape[1], *settings[:2]))


@torch.library.register_fake("iou_d2::_pool_feature_grad")
def _feature_grad_shapes(grad: Tensor, features: list[Tensor], *_: Any) -> list[Tensor]:
    formats = {True: torch.channels_last, False: torch.contiguous_format}
    return [torch.empty_like(x, memory_format=formats[bool(x.stride(1) == 1)]) for x in features]


@torch.library.register_fake("iou_d2::_pool_box_grad")
def _box_grad_shape(grad: Tensor, features: list[Tensor], rois: Tensor, *_: Any) -> Tensor:
    return rois.new_empty(rois.shape)


@torch.library.register_fake("iou_d2::nms_leaders")
def _leaders_shape(boxes: Tensor, *_: Any) -> Tensor:
    return boxes.new_empty(boxes.shape[0], dtype=torch.int64)


@torch.library.register_fake("iou_d2::soft_nms")
def _decayed_scores_shape(boxes: Tensor, *_: Any) -> Tensor:
    return boxes.new_empty(boxes.shape[0])


def _save_pool_inputs(ctx: Any, inputs: tuple, output: Tensor) -> None:
    features, rois, levels, *ctx.settings = inputs
    ctx.save_for_backward(*features, rois, levels)


def _pool_backward(ctx: Any, grad: Tensor) -> tuple:
    *features, rois, levels = ctx.saved_tensors
    arguments = (grad, features, rois, levels, *ctx.settings)
    wants_features, wants_rois = ctx.needs_input_grad[:2]
    return (
        kernels._pool_feature_grad(*arguments) if any(wants_features) else [None] * len(features),
        kernels._pool_box_grad(*arguments) if wants_rois else None,
        *[None] * (1 + len(ctx.settings)),
    )


torch.library.register_autograd("iou_d2::pool", _pool_backward, setup_context=_save_pool_inputs)
