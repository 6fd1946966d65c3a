"""Finds the part of a backbone that ImageNet weights are for."""

from detectron2.modeling import Backbone
from torch import nn


def trunks(model: nn.Module) -> dict[str, nn.Module]:
    """By name, the backbones that hold no other: a ResNet, but not the FPN around it."""
    found = {name: module for name, module in model.named_modules() if isinstance(module, Backbone)}
    return {
        name: module
        for name, module in found.items()
        if not any(other.startswith(f"{name}.") for other in found)
    }
