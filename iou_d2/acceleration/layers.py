"""Faster equivalents of stock layers. Each keeps its parameters, their names and its results."""

import torch
from detectron2.layers import Conv2d, FrozenBatchNorm2d
from torch import Tensor, nn

from ..ops.convolution import DepthwiseConvolution, winograd_conv2d, winograd_weights
from ..ops.library import HAS_EXTENSION

# Smaller maps waste much of their 4x4 tiles.
_MIN_WINOGRAD_SIDE = 12


def _suits_kernels(x: Tensor) -> bool:
    """An export or a compiler needs the standard operators."""
    return HAS_EXTENSION and x.is_cpu and not torch.compiler.is_compiling()


def suits_forward_kernels(x: Tensor, layer: nn.Module) -> bool:
    """For the kernels that have only float32 and no gradient."""
    if not _suits_kernels(x) or x.dtype != torch.float32 or torch.is_autocast_enabled("cpu"):
        return False
    sources = x, *layer.parameters()
    return not (torch.is_grad_enabled() and any(source.requires_grad for source in sources))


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
        shift = self.norm.bias + (bias - self.norm.running_mean) * scale
        return self.weight * scale[:, None, None, None], shift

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
            and suits_forward_kernels(x, self)
            and min(x.shape[2:]) >= _MIN_WINOGRAD_SIDE
            # Fewer pixels do not repay reading four times the weights.
            and x.numel() >= self.in_channels * max(self.in_channels, self.out_channels)
        )

    def _winograd_weights(self) -> tuple[Tensor, Tensor]:
        """Kept until a tensor that they come from is written to or replaced."""
        sources = [*self.parameters(), *self.buffers()]
        # PyTorch has no public way to read a tensor's count of writes.
        state = tuple((part.data_ptr(), part.is_inference() or part._version) for part in sources)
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
        if trains and _suits_kernels(x) and dtype in (torch.float32, torch.bfloat16):
            return DepthwiseConvolution.apply(x, self.weight, self.bias)
        return super().forward(x)


class NarrowSafeConv2d(nn.Conv2d):
    """In bfloat16, oneDNN returns garbage as the weight gradient at stride 2 on a single column."""

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[3] > 1:
            return super().forward(x)
        with torch.autocast(x.device.type, enabled=False):
            return super().forward(x.to(self.weight.dtype)).to(x.dtype)
