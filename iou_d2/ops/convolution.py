"""Convolutions that our CPU kernels do faster than oneDNN."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .library import kernels

# Winograd's G for F(4x4, 3x3), at the points 0, 1, -1, 2, -2 and infinity.
_G = [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]


def winograd_weights(weight: Tensor) -> Tensor:
    """[K, C, 3, 3] -> four times as many numbers, for K a multiple of 64 and C one of 16."""
    g = weight.new_tensor(_G) / 24
    transformed = torch.kron(g, g) @ weight.detach().flatten(2).flatten(0, 1).T
    return transformed.view(36, -1, 4, 16, weight.shape[1]).permute(1, 0, 2, 4, 3).contiguous()


def winograd_conv2d(x: Tensor, packed: Tensor, bias: Tensor, relu: bool = False) -> Tensor:
    """A float32 3x3 convolution with stride 1 and padding 1, without gradient. Channels-last."""
    cells = x.detach().permute(0, 2, 3, 1).contiguous()
    return kernels.winograd_conv(cells, packed, bias.detach(), relu).permute(0, 3, 1, 2)


class DepthwiseConvolution(torch.autograd.Function):
    """With stride 1, a kernel of 3, 5 or 7, and the padding that keeps the size."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        output = F.conv2d(x, weight, bias, padding=weight.shape[2] // 2, groups=len(weight))
        ctx.save_for_backward(x.to(output.dtype), weight)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        size, (wants_x, _, wants_bias) = weight.shape[2], ctx.needs_input_grad
        cells = [y.permute(0, 2, 3, 1) for y in (grad, x)]
        turned = weight.flip(2, 3).to(grad.dtype)
        return (
            F.conv2d(grad, turned, padding=size // 2, groups=len(weight)) if wants_x else None,
            kernels.depthwise_weight_grad(*cells, size).permute(2, 0, 1)[:, None],
            cells[0].sum((0, 1, 2), dtype=torch.float32) if wants_bias else None,
        )
