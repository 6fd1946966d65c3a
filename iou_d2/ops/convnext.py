"""What follows the convolution in a ConvNeXt block, as one CPU kernel."""

from collections.abc import Sequence

from torch import Tensor

from .library import kernels


def convnext_mlp(x: Tensor, residual: Tensor, parameters: Sequence[Tensor], eps: float) -> Tensor:
    """residual + scale * second(GELU(first(norm(x)))), in float32 and without gradient.

    `x` and `residual` are [rows, channels], for a multiple of 8 channels. `parameters` are the
    weight and bias of the layer norm and of each linear layer, and then the scale.
    """
    return kernels.convnext_mlp(*(part.contiguous() for part in (x, residual, *parameters)), eps)
