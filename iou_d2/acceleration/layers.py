"""Faster equivalents of stock layers. Each keeps its parameters, their names and its results."""

import torch
from detectron2.layers import Conv2d, FrozenBatchNorm2d
from detectron2.modeling.backbone import BasicStem
from torch import Tensor, nn
from torch.nn import functional as F

from ..ops.convolution import DepthwiseConvolution, winograd_conv2d, winograd_weights
from ..ops.dense_layers import BiasGelu, RowNorm, linear


def _is_plain(x: Tensor) -> bool:
    """Whether our kernels may take it: a trace or a compiler needs the standard operators."""
    return x.is_cpu and not (torch.jit.is_tracing() or torch.compiler.is_compiling())


def is_float32_test(x: Tensor) -> bool:
    """Whether our kernels without a gradient may take it."""
    needs_more = torch.is_grad_enabled() or torch.is_autocast_enabled("cpu")
    return x.dtype == torch.float32 and _is_plain(x) and not needs_more


class FastConv2d(Conv2d):
    """Folds a frozen norm into the weights, and tests large 3x3 maps by Winograd's algorithm."""

    _packed: tuple[tuple, Tensor, Tensor] | None = None

    def train(self, mode: bool = True) -> "FastConv2d":
        self._packed = None if mode else self._packed
        return super().train(mode)

    def forward(self, x: Tensor) -> Tensor:
        folds = isinstance(self.norm, FrozenBatchNorm2d)
        outputs_per_channel = x.numel() // (self.in_channels * self.stride[0] * self.stride[1])
        if self._suits_winograd(x) and (folds or self.norm is None):
            is_relu = type(self.activation) is nn.ReLU
            x = winograd_conv2d(x, *self._winograd_weights(), relu=is_relu)
            return x if is_relu or self.activation is None else self.activation(x)
        # Folding pays where the weights are fewer than the outputs.
        if not folds or outputs_per_channel < self.weight[0].numel():
            return super().forward(x)
        x = self._conv_forward(x, *self._folded())
        return x if self.activation is None else self.activation(x)

    def _folded(self) -> tuple[Tensor, Tensor]:
        bias = self.weight.new_zeros(self.out_channels) if self.bias is None else self.bias
        if self.norm is None:
            return self.weight, bias
        scale = self.norm.weight * (self.norm.running_var + self.norm.eps).rsqrt()
        return self.weight * scale[:, None, None, None], self.norm.bias + (
            bias - self.norm.running_mean
        ) * scale

    def _suits_winograd(self, x: Tensor) -> bool:
        shape = (
            self.kernel_size,
            self.stride,
            self.padding,
            self.dilation,
            self.groups,
            self.padding_mode,
        )
        return (
            shape == ((3, 3), (1, 1), (1, 1), (1, 1), 1, "zeros")
            and self.in_channels % 16 == self.out_channels % 64 == 0
            and not self.training
            and is_float32_test(x)
            # Small maps waste much of their tiles, and do not repay reading four times the weights.
            and min(x.shape[2:]) >= 12
            and x.numel() >= self.in_channels * max(self.in_channels, self.out_channels)
        )

    def _winograd_weights(self) -> tuple[Tensor, Tensor]:
        """Kept until a tensor that they come from is written to or replaced."""
        sources = [*self.parameters(), *self.buffers()]
        state = tuple((x.data_ptr(), x.is_inference() or x._version) for x in sources)
        if self._packed is None or self._packed[0] != state:
            weight, bias = self._folded()
            self._packed = state, winograd_weights(weight), bias
        return self._packed[1:]


class DepthwiseConv2d(nn.Conv2d):
    @staticmethod
    def suits(conv: nn.Conv2d) -> bool:
        size = conv.kernel_size[0]
        shape = conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.padding_mode
        return (
            16 <= conv.groups == conv.in_channels == conv.out_channels
            and size in (5, 7)  # oneDNN is fast at 3
            and shape == ((size, size), (1, 1), (size // 2, size // 2), (1, 1), "zeros")
        )

    def forward(self, x: Tensor) -> Tensor:
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype
        trains = self.weight.requires_grad and torch.is_grad_enabled()
        if trains and _is_plain(x) and dtype in (torch.float32, torch.bfloat16):
            return DepthwiseConvolution.apply(x, self.weight, self.bias)
        return super().forward(x)


class SlicingStem(BasicStem):
    """When frozen, pools by strided maxima: `max_pool2d` also works out indices for a gradient."""

    def forward(self, x: Tensor) -> Tensor:
        needs_grad = torch.is_grad_enabled() and (
            x.requires_grad or self.conv1.weight.requires_grad
        )
        if needs_grad or not _is_plain(x) or x.shape[2] % 4 or x.shape[3] % 4:
            return super().forward(x)
        x = self.conv1(x)
        for _ in range(2):  # rows, then columns
            pooled = torch.maximum(x[:, :, 0::2], x[:, :, 1::2])
            pooled[:, :, 1:].clamp_(min=x[:, :, 1:-1:2])
            x = pooled.transpose(2, 3)
        return x.relu_()


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not _is_plain(x):
        return F.linear(x, weight, bias)
    return linear(x.reshape(-1, x.shape[-1]), weight, bias).view(*x.shape[:-1], len(weight))


class OneDnnLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return product(x, self.weight, self.bias)


def _suits_row_kernels(x: Tensor, parameter: Tensor) -> bool:
    is_known = x.dtype in (torch.float32, torch.bfloat16) and parameter.dtype == torch.float32
    return is_known and _is_plain(x)


def normalised(x: Tensor, norm: nn.LayerNorm) -> Tensor:
    """Over the last axis."""
    if not _suits_row_kernels(x, norm.weight):
        return F.layer_norm(x, norm.normalized_shape, norm.weight, norm.bias, norm.eps)
    rows = x.contiguous().view(-1, x.shape[-1])
    return RowNorm.apply(rows, norm.weight, norm.bias, norm.eps).view(x.shape)


def gelu_with_bias(x: Tensor, bias: Tensor) -> Tensor:
    if not _suits_row_kernels(x, bias):
        return F.gelu(x + bias.to(x.dtype))
    return BiasGelu.apply(x.view(-1, x.shape[-1]), bias).view(x.shape)


class FastLayerNorm(nn.LayerNorm):
    @staticmethod
    def suits(norm: nn.LayerNorm) -> bool:
        shape = norm.normalized_shape
        return len(shape) == 1 and shape[0] % 8 == 0 and norm.bias is not None

    def forward(self, x: Tensor) -> Tensor:
        return normalised(x, self)


class NarrowSafeConv2d(nn.Conv2d):
    """In bfloat16, oneDNN returns garbage as the weight gradient at stride 2 on a single column."""

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[3] > 1:
            return super().forward(x)
        with torch.autocast(x.device.type, enabled=False):
            return super().forward(x.to(self.weight.dtype)).to(x.dtype)
