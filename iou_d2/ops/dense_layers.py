"""Layers on [rows, channels] matrices on a CPU, in float32 or bfloat16 with float32 parameters."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from .library import kernels

HAS_ONEDNN = torch.backends.mkl.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, with float32 through oneDNN: on AMD processors MKL is half as fast."""
    plain = HAS_ONEDNN and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if plain and len(x) >= 8:
        return _OneDnnProduct.apply(x, weight, bias)
    return F.linear(x, weight, bias)


def _onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class _OneDnnProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _onednn_linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad
        return (
            _onednn_linear(grad, weight.T) if wants_x else None,
            _onednn_linear(grad.T, x.contiguous().T) if wants_weight else None,
            grad.sum(0) if wants_bias else None,
        )


class BiasGelu(torch.autograd.Function):
    """GELU(x + bias), for a multiple of 16 channels."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, bias)
        return kernels.bias_gelu(x, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        by_x, by_bias = kernels.bias_gelu_grad(grad.contiguous(), *ctx.saved_tensors)
        return by_x, by_bias.sum(0)


class RowNorm(torch.autograd.Function):
    """Layer norm, for a multiple of 8 channels."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        return kernels.layer_norm(x, weight, bias, eps)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        by_x, sums = kernels.layer_norm_grad(grad.contiguous(), *ctx.saved_tensors, ctx.eps)
        return by_x, *sums.sum(0), None


def residual_mlp(x: Tensor, residual: Tensor, *parameters: Tensor) -> Tensor:
    """residual + scale * second(GELU(first(x))), in float32 and without gradient.

    The parameters are each layer's weight and bias, and then the scale.
    """
    return kernels.residual_mlp(*(y.contiguous() for y in (x, residual, *parameters)))
