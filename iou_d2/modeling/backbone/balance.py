"""Libra R-CNN's Balanced Feature Pyramid (Pang et al. 2019, section 3.2)."""

from collections.abc import Callable
from typing import Any

import torch
from detectron2.modeling import FPN, Backbone
from torch import Tensor, nn
from torch.nn import functional as F


class NonLocal(nn.Module):
    """x + output(softmax(query . key) value) over all positions, without the usual 1 / sqrt(C)."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.query, self.key, self.value, self.output = (
            nn.Conv2d(channels, channels, 1) for _ in range(4)
        )
        for name, parameter in self.named_parameters():
            # With `output` at zero the block starts as the identity.
            starts_at_zero = name.startswith("output") or name.endswith("bias")
            nn.init.normal_(parameter, std=0 if starts_at_zero else 0.01)

    def forward(self, cells: Tensor) -> Tensor:
        # The fused kernel, which never holds the full matrix, wants [N, heads, positions, C].
        query, key, value = (
            layer(cells).permute(0, 2, 3, 1).flatten(1, 2)[:, None].contiguous()
            for layer in (self.query, self.key, self.value)
        )
        mixed = F.scaled_dot_product_attention(query, key, value, scale=1.0)
        return cells + self.output(mixed.reshape_as(cells.permute(0, 2, 3, 1)).permute(0, 3, 1, 2))


class BalancePyramid(nn.Module):
    """Averages the levels at the size of `level`, refines the mean, and adds it to each level.

    Args:
        level: a position in the pyramid, finest first.
        refine: "non_local", "conv" or "none".
    """

    def __init__(self, *, channels: int, level: int, refine: str = "non_local") -> None:
        super().__init__()
        self.level = level
        self.refine: nn.Module
        if refine == "non_local":
            self.refine = NonLocal(channels)
        elif refine == "conv":
            conv = nn.Conv2d(channels, channels, 3, padding=1)
            nn.init.xavier_uniform_(conv.weight)
            self.refine = nn.Sequential(conv, nn.ReLU())
        elif refine in ("none", None):
            self.refine = nn.Identity()
        else:
            raise ValueError(f"refine must be 'non_local', 'conv' or 'none', not {refine!r}")

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        total = features[self.level].clone()
        for level, feature in enumerate(features):
            if level != self.level:
                total += _resized(feature, total, shrink=level < self.level)
        refined = self.refine(total.div_(len(features)))
        return [
            # Adding into the resized copy saves a buffer of the level's size.
            _resized(refined, feature, shrink=level > self.level).add_(feature)
            for level, feature in enumerate(features)
        ]


def _resized(cells: Tensor, like: Tensor, *, shrink: bool) -> Tensor:
    if not torch.compiler.is_exporting():
        resize = F.adaptive_max_pool2d if shrink else F.interpolate
        return resize(cells, like.shape[2:]).to(like.dtype)
    # ONNX has no adaptive pooling, and rounds its own way when it enlarges.
    for axis in (2, 3):
        given, size = cells.shape[axis], like.shape[axis]
        made = torch.arange(size, device=cells.device)
        first, end = made * given // size, ((made + 1) * given + size - 1) // size
        if shrink:
            reach = torch.arange((given + size - 1) // size + 1, device=cells.device)
            window = (first[:, None] + reach).minimum(end[:, None] - 1)
            windows = cells[:, :, window] if axis == 2 else cells[:, :, :, window]
            cells = windows.amax(axis + 1)
        else:
            cells = cells.index_select(axis, first)
    return cells


def with_balance(
    *, build: Callable[..., Backbone], balance: BalancePyramid, **own: Any
) -> Backbone:
    """The backbone `build(**own)`, followed by `balance`. A wrapper would rename its parameters."""
    backbone = build(**own)
    _add_balance(backbone, balance)
    return backbone


class BalancedFPN(FPN):
    """An FPN followed by `balance`."""

    def __init__(self, *, balance: BalancePyramid, **fpn: Any) -> None:
        super().__init__(**fpn)
        _add_balance(self, balance)


def _add_balance(backbone: Backbone, balance: BalancePyramid) -> None:
    shapes = backbone.output_shape().values()
    if len(channels := {shape.channels for shape in shapes}) > 1:
        raise ValueError(f"bfp needs levels of one width, not of {sorted(channels)} channels")
    if not 0 <= balance.level < len(shapes):
        raise ValueError(f"balance.level must be from 0 to {len(shapes) - 1}")
    backbone.balance = balance
    backbone.register_forward_hook(_balanced)


def _balanced(backbone: Backbone, _: object, features: dict[str, Tensor]) -> dict[str, Tensor]:
    shapes = backbone.output_shape()
    names = sorted(shapes, key=lambda name: shapes[name].stride)
    balanced = backbone.balance([features[name] for name in names])
    return features | dict(zip(names, balanced, strict=True))
