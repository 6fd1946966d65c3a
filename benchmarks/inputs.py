"""Seeded boxes and feature maps with the sizes that detectors see."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

HEIGHT, WIDTH = 800, 1344


def objects(count: int) -> Tensor:
    """[count, 4]: sides log-uniform from 24 to 600 pixels, aspect ratios from 1:2 to 2:1."""
    side = 24 * 25 ** torch.rand(count, 1)
    aspect = 2 ** (torch.rand(count, 1) - 0.5)
    frame = torch.tensor([WIDTH, HEIGHT])
    size = torch.cat([side * aspect, side / aspect], 1).minimum(frame)
    corner = torch.rand(count, 2) * (frame - size)
    return torch.cat([corner, corner + size], 1)


def around(centres: Tensor, count: int, noise: float) -> tuple[Tensor, Tensor]:
    """Noisy copies of `centres`, as proposals and candidates are, and which each copies."""
    owners = torch.randint(len(centres), (count,))
    boxes = centres[owners]
    size = (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2)
    return boxes + size * (noise * torch.randn(count, 4)).clamp(-0.45, 0.45), owners


def with_backward(
    function: Callable[[list[Tensor]], Sequence[Tensor]], features: list[Tensor], backward: bool
) -> Callable[[], object]:
    """A call of `function`, and with `backward` of its gradient too."""
    features = [x.requires_grad_() for x in features]
    with torch.no_grad():
        grads = [torch.randn_like(x) for x in function(features)]

    def once() -> object:
        with torch.set_grad_enabled(backward):
            outputs = function(features)
        return torch.autograd.grad(outputs, features, grads) if backward else outputs

    return once


def pyramid(images: int, channels: int, levels: int = 4) -> list[Tensor]:
    """P2 and up."""
    strides = [4 * 2**level for level in range(levels)]
    return [torch.randn(images, channels, -(-HEIGHT // s), -(-WIDTH // s)) for s in strides]
