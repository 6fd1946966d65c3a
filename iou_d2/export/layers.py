"""Equivalent layers that runtimes are faster at."""

from typing import Any

import torch
from timm.layers import LayerNorm2d, Mlp
from timm.models.convnext import ConvNeXtBlock
from torch import nn


@torch.no_grad()
def use_matrix_products(model: nn.Module) -> None:
    """In place, puts ConvNeXt's blocks into timm's other form, which has linear layers.

    Unlike a convolution, a matrix product can take int8 and give float32.
    """
    for block in model.modules():
        if type(block) is not ConvNeXtBlock or type(block.mlp) is not Mlp:
            continue
        mlp = block.mlp
        if type(block.norm) is LayerNorm2d and type(mlp.norm) is nn.Identity:
            norm = nn.LayerNorm(list(block.norm.normalized_shape), block.norm.eps)
            norm.load_state_dict(block.norm.state_dict())
            block.norm, block.use_conv_mlp = norm, False
            mlp.fc1, mlp.fc2 = _linear(mlp.fc1), _linear(mlp.fc2)
        if block.gamma is not None and not block.use_conv_mlp and mlp.fc2.bias is not None:
            mlp.fc2.weight *= block.gamma[:, None]
            mlp.fc2.bias *= block.gamma
            block.gamma = None


def _linear(conv: Any) -> nn.Linear:
    linear = nn.Linear(conv.in_channels, conv.out_channels, device="meta")
    linear.weight, linear.bias = nn.Parameter(conv.weight.flatten(1)), conv.bias
    return linear
