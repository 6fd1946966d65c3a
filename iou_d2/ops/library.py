"""Loads the extension, and gives its operators their shape and autograd rules."""

import logging
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

# Without the extension, each operator runs its reference in plain PyTorch.
HAS_EXTENSION = find_spec("iou_d2._C") is not None
kernels = torch.ops.iou_d2


@cache
def warn_if_not_built() -> None:
    """pip hides what a build prints, so this is said when a model first runs."""
    if not HAS_EXTENSION:
        logging.getLogger(__name__).warning(
            "iou_d2 was installed without its compiled kernels, so it runs more slowly, with the "
            "same results. To build them, install GCC or Clang and then install iou_d2 again."
        )


def _pool_shape(
    features: list[Tensor], rois: Tensor, levels: Tensor, scales: list[float], *settings: Any
) -> Tensor:
    return features[0].new_empty((rois.shape[0], features[0].shape[1], *settings[:2]))


def _pool_bytes_shape(image: Tensor, rois: Tensor, scale: float, *settings: Any) -> Tensor:
    return rois.new_empty((rois.shape[0], image.shape[1], *settings[:2]))


def _feature_grad_shapes(grad: Tensor, features: list[Tensor], *_: Any) -> list[Tensor]:
    grads = []
    for level in features:
        layout = torch.channels_last if level.stride(1) == 1 else torch.contiguous_format
        grads.append(torch.empty_like(level, memory_format=layout))
    return grads


def _box_grad_shape(grad: Tensor, features: list[Tensor], rois: Tensor, *_: Any) -> Tensor:
    return rois.new_empty(rois.shape)


def _leaders_shape(boxes: Tensor, *_: Any) -> Tensor:
    return boxes.new_empty(boxes.shape[0], dtype=torch.int64)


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


if HAS_EXTENSION:
    import_module("iou_d2._C")
    torch.library.register_fake("iou_d2::pool", _pool_shape)
    torch.library.register_fake("iou_d2::pool_bytes", _pool_bytes_shape)
    torch.library.register_fake("iou_d2::_pool_feature_grad", _feature_grad_shapes)
    torch.library.register_fake("iou_d2::_pool_box_grad", _box_grad_shape)
    torch.library.register_fake("iou_d2::nms_leaders", _leaders_shape)
    torch.library.register_fake("iou_d2::soft_nms", _decayed_scores_shape)
    torch.library.register_autograd("iou_d2::pool", _pool_backward, setup_context=_save_pool_inputs)
