"""Tight boxes for Detectron2."""

from importlib import import_module
from typing import Any

from . import compat

compat.install()

_HOMES = {
    "Predictor": ".inference.predictor",
    "Promise": ".calibration",
    "Refiner": ".inference.refiner",
    "add_methods": ".config",
    "load_config": ".config",
    "open_run": ".inference",
    "register_method": ".methods",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    # Imported on use, so that `iou_d2.ops` needs no Detectron2 and `--help` no PyTorch.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
