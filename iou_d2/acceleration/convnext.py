"""A faster equivalent of timm's ConvNeXt block. Importing this takes timm's second."""

from typing import Any

from timm.layers import GELU, LayerNorm2d, Mlp
from timm.models.convnext import ConvNeXtBlock
from torch import Tensor, nn

from ..ops.convnext import convnext_mlp
from .layers import suits_forward_kernels

# Beyond this many channels, the kernel's tiles outgrow the cache.
_MAX_CHANNELS = 384


class FastBlock(ConvNeXtBlock):
    """Runs as one kernel after its convolution, at test and in a frozen stage."""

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
            and channels <= _MAX_CHANNELS
        )

    def forward(self, x: Tensor) -> Tensor:
        if not suits_forward_kernels(x, self):
            return super().forward(x)
        block: Any = self
        norm, first, second = block.norm, block.mlp.fc1, block.mlp.fc2
        parameters = [norm.weight, norm.bias]
        parameters += [first.weight.flatten(1), first.bias, second.weight.flatten(1), second.bias]
        mixed, residual = self.conv_dw(x).permute(0, 2, 3, 1), x.permute(0, 2, 3, 1)
        rows = convnext_mlp(
            mixed.flatten(0, 2), residual.flatten(0, 2), [*parameters, block.gamma], norm.eps
        )
        return rows.view(mixed.shape).permute(0, 3, 1, 2)
