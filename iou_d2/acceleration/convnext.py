"""Faster equivalents of timm's ConvNeXt layers. Importing this takes timm's second."""

from typing import Any

from timm.layers import GELU, LayerNorm2d, Mlp
from timm.models.convnext import ConvNeXtBlock
from torch import Tensor, nn

from ..ops.dense_layers import residual_mlp
from .layers import FastLayerNorm, gelu_with_bias, is_float32_test, normalised, product

# Beyond this many channels, the fused kernel's tiles outgrow the cache.
_WIDEST_FUSED = 384


def swap(module: nn.Module) -> None:
    if type(module) is LayerNorm2d and FastLayerNorm.suits(module):
        module.__class__ = FastLayerNorm2d
    elif type(module) is ConvNeXtBlock and FastBlock.suits(module):
        module.__class__ = FastBlock


class FastLayerNorm2d(LayerNorm2d):
    def forward(self, x: Tensor) -> Tensor:
        return normalised(x.permute(0, 2, 3, 1), self).permute(0, 3, 1, 2)


class FastBlock(ConvNeXtBlock):
    """Tests with one kernel for the MLP. Otherwise it folds in the layer scale and first bias."""

    @staticmethod
    def suits(block: ConvNeXtBlock) -> bool:
        mlp = block.mlp
        return (
            type(mlp) is Mlp
            and type(mlp.act) in (GELU, nn.GELU)
            and getattr(mlp.act, "approximate", "none") == "none"
            and type(mlp.norm) is type(block.shortcut) is type(block.drop_path) is nn.Identity
            and not (mlp.drop1.p or mlp.drop2.p)
            and isinstance(block.norm, nn.LayerNorm)
            and FastLayerNorm.suits(block.norm)
            and all(x is not None for x in (block.gamma, mlp.fc1.bias, mlp.fc2.bias))
            and len(mlp.fc1.weight) % 16 == 0
        )

    def forward(self, x: Tensor) -> Tensor:
        mlp: Any = self.mlp
        scale: Any = self.gamma
        first, second = mlp.fc1, mlp.fc2
        cells = normalised(self.conv_dw(x).permute(0, 2, 3, 1), self.norm)
        if is_float32_test(cells) and len(scale) <= _WIDEST_FUSED:
            weights = first.weight.flatten(1), first.bias, second.weight.flatten(1), second.bias
            rows = (y.reshape(-1, len(scale)) for y in (cells, x.permute(0, 2, 3, 1)))
            cells = residual_mlp(*rows, *weights, scale).view(cells.shape)
            return cells.permute(0, 3, 1, 2)
        cells = gelu_with_bias(product(cells, first.weight.flatten(1)), first.bias)
        cells = product(cells, second.weight.flatten(1) * scale[:, None], second.bias * scale)
        return x + cells.permute(0, 3, 1, 2)
