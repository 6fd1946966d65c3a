"""A faster equivalent of timm's ConvNeXt block. Importing this takes timm's second."""

from typing import Any

from timm.layers import GELU, LayerNorm2d, Mlp
from timm.models.convnext import ConvNeXtBlock
from torch import Tensor, nn
from torch.nn import functional as F

from ..ops.convnext import convnext_mlp
from .layers import suits_forward_kernels

# Beyond this many channels, the kernel's tiles outgrow the cache.
_MAX_KERNEL_CHANNELS = 384


class FastBlock(ConvNeXtBlock):
    """Runs as one kernel after its convolution, at test and in a frozen stage.

    Otherwise each 1x1 convolution is one matrix product for the batch, with the scale folded in.
    """

    @staticmethod
    def suits(block: nn.Module) -> bool:
        if type(block) is not ConvNeXtBlock or type(block.mlp) is not Mlp:
            return False
        mlp, norm = block.mlp, block.norm
        hidden_channels, channels = mlp.fc1.weight.shape[:2]
        return (
            type(mlp.act) in (GELU, nn.GELU)
            and getattr(mlp.act, "approximate", "none") == "none"
            and type(mlp.norm) is type(block.shortcut) is type(block.drop_path) is nn.Identity
            and not (mlp.drop1.p or mlp.drop2.p)
            and isinstance(norm, LayerNorm2d if block.use_conv_mlp else nn.LayerNorm)
            and all(part is not None for part in (block.gamma, norm.bias))
            and all(layer.bias is not None for layer in (mlp.fc1, mlp.fc2))
            and channels % 8 == hidden_channels % 8 == 0
        )

    def forward(self, x: Tensor) -> Tensor:
        block: Any = self
        norm, first, second, scale = block.norm, block.mlp.fc1, block.mlp.fc2, block.gamma
        widening, narrowing = first.weight.flatten(1), second.weight.flatten(1)
        cells, residual = self.conv_dw(x).permute(0, 2, 3, 1), x.permute(0, 2, 3, 1)
        if suits_forward_kernels(x, self) and len(scale) <= _MAX_KERNEL_CHANNELS:
            weights = norm.weight, norm.bias, widening, first.bias, narrowing, second.bias, scale
            rows = convnext_mlp(cells.flatten(0, 2), residual.flatten(0, 2), weights, norm.eps)
            return rows.view(cells.shape).permute(0, 3, 1, 2)
        cells = F.layer_norm(cells, norm.normalized_shape, norm.weight, norm.bias, norm.eps)
        cells = F.gelu(F.linear(cells, widening, first.bias))
        cells = F.linear(cells, narrowing * scale[:, None], second.bias * scale)
        return x + cells.permute(0, 3, 1, 2)
