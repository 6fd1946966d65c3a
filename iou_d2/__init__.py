"""Tight boxes for Detectron2."""

from typing import Any

__all__ = ["Predictor"]


def __getattr__(name: str) -> Any:
    # Imported on use, so that `iou_d2.ops` needs no Detectron2 and `--help` no PyTorch.
    if name == "Predictor":
        from .engine.predictor import Predictor

        return Predictor
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
