"""Finds the part of a backbone that ImageNet weights are for."""

from detectron2.modeling import Backbone
from torch import nn


def trunks(model: nn.Module) -> dict[str, nn.Module]:
    """By name, the backbones that hold no other: a ResNet, but not the FPN around it."""
    found = {name: x for name, x in model.named_modules() if isinstance(x, Backbone)}
    return {
        name: x for name, x in found.items() if not any(y.startswith(f"{name}.") for y in found)
    }
