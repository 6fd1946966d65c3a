"""The caps on proposals and detections, for images denser than any that a run was trained on."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from detectron2.structures import Instances
from torch import nn

_DETECTIONS = ("test_topk_per_image", "max_detections_per_image")
_CANDIDATES = ("pre_nms_topk", "post_nms_topk", "test_topk_candidates")
# A model that keeps fewer than COCO's number was set up to find only the best few.
_USUAL = 100
_CONFIDENT = 0.3


def _limits(model: nn.Module, names: tuple[str, ...]) -> list[tuple[nn.Module, str, Any]]:
    return [(x, name, vars(x)[name]) for x in model.modules() for name in names if name in vars(x)]


def detection_limit(model: nn.Module) -> int:
    return min((value for *_, value in _limits(model, _DETECTIONS) if value > 0), default=2**31)


def is_full(model: nn.Module, found: Instances, factor: int) -> bool:
    """Whether confident detections take nearly all the room, after duplicates have gone."""
    if len(found) < 0.9 * _USUAL:
        return False
    limit = detection_limit(model)
    return limit >= _USUAL and int((found.scores > _CONFIDENT).sum()) >= 0.9 * limit * factor


@contextmanager
def more_room(model: nn.Module, factor: int) -> Iterator[None]:
    limits = _limits(model, _DETECTIONS + _CANDIDATES)
    for module, name, value in limits:
        by_mode = isinstance(value, dict)  # the RPN has one for training and one for testing
        setattr(
            module, name, {k: x * factor for k, x in value.items()} if by_mode else value * factor
        )
    try:
        yield
    finally:
        for module, name, value in limits:
            setattr(module, name, value)
