"""Faster equivalents of stock layers. Each keeps its parameters, their names and its results."""

from typing import Any

import torch
from detectron2.layers import Conv2d, FrozenBatchNorm2d
from detectron2.modeling.backbone import BasicStem
from detectron2.modeling.roi_heads import BaseKeypointRCNNHead
from torch import Tensor, nn

_HAS_ONEDNN = torch.backends.mkl.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


class FoldedConv2d(Conv2d):
    """Applies a frozen norm to the weights, where they are fewer than the outputs."""

    def forward(self, x: Tensor) -> Tensor:
        outputs_per_channel = x.numel() // (self.in_channels * self.stride[0] * self.stride[1])
        if outputs_per_channel < self.weight[0].numel():
            return super().forward(x)
        scale = self.norm.weight * (self.norm.running_var + self.norm.eps).rsqrt()
        bias = self.norm.bias - self.norm.running_mean * scale
        x = self._conv_forward(x, self.weight * scale[:, None, None, None], bias)
        return x if self.activation is None else self.activation(x)


class SlicingStem(BasicStem):
    """When frozen, pools by strided maxima: `max_pool2d` also works out indices for a gradient."""

    def forward(self, x: Tensor) -> Tensor:
        needs_grad = torch.is_grad_enabled() and (
            x.requires_grad or self.conv1.weight.requires_grad
        )
        if needs_grad or not x.is_cpu or x.shape[2] % 4 or x.shape[3] % 4:
            return super().forward(x)
        x = self.conv1(x)
        for _ in range(2):  # rows, then columns
            pooled = torch.maximum(x[:, :, 0::2], x[:, :, 1::2])
            pooled[:, :, 1:].clamp_(min=x[:, :, 1:-1:2])
            x = pooled.transpose(2, 3)
        return x.relu_()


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


class OneDnnLinear(nn.Linear):
    """Multiplies float32 through oneDNN: on AMD processors MKL is half as fast."""

    def forward(self, x: Tensor) -> Tensor:
        plain = x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        if plain and x.dim() == 2 and len(x) >= 8 and not torch.compiler.is_compiling():
            return _OneDnnProduct.apply(x, self.weight, self.bias)
        return super().forward(x)


def speed_up(model: nn.Module) -> None:
    """Swaps the fast layers in and makes the weights channels-last, which activations follow."""
    for module in model.modules():
        if type(module) is Conv2d:
            if isinstance(module.norm, FrozenBatchNorm2d) and module.bias is None:
                module.__class__ = FoldedConv2d
            if type(module.activation) is nn.ReLU:
                module.activation.inplace = True
        elif type(module) is BasicStem:
            module.__class__ = SlicingStem
        elif type(module) is nn.Linear and module.weight.numel() >= 2**18 and _HAS_ONEDNN:
            module.__class__ = OneDnnLinear
    model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    for module in model.modules():
        if isinstance(module, BaseKeypointRCNNHead):  # its loss takes a view that needs NCHW
            module.to(memory_format=torch.contiguous_format)
