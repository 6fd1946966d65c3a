"""Copies of a model that share its weights and differ in a few settings.

Changing a setting on the model itself would change it for every thread that uses it.
"""

from collections.abc import Callable, Collection, Mapping
from copy import copy
from typing import Any

from torch import nn

USUAL_LIMIT = 100  # COCO's, on the detections in an image

# For each of Detectron2's limits, what one detection needs of it, as in its COCO configs.
_DETECTIONS = {"test_topk_per_image": 1, "max_detections_per_image": 1}
_CANDIDATES = {"post_nms_topk": 3, "pre_nms_topk": 6, "test_topk_candidates": 10}


def edited[M: nn.Module](module: M, edits: Mapping[str, Callable[[Any], Any]]) -> M:
    """In every submodule, an attribute or child of a name in `edits` is put through that edit."""
    settings = {
        name: edit(vars(module)[name]) for name, edit in edits.items() if name in vars(module)
    }
    children = vars(module)["_modules"]
    new_children = {
        name: edits[name](child) if name in edits else edited(child, edits)
        for name, child in children.items()
        if child is not None
    }
    settings = {name: value for name, value in settings.items() if value is not vars(module)[name]}
    if not settings and all(children[name] is child for name, child in new_children.items()):
        return module
    view = copy(module)
    vars(view).update(settings, _modules=children | new_children)
    return view


def without[M: nn.Module](model: M, *slots: str) -> M:
    return edited(model, dict.fromkeys(slots, lambda _: None))


def with_threshold[M: nn.Module](model: M, score_thresh: float) -> M:
    """Only ever lowers the model's own, since raising it would also change which boxes vote."""

    def lowered(own: float) -> float:
        return min(own, score_thresh)

    def with_every_mask(zoom: Any) -> Any:
        return edited(zoom, {"min_score": lowered}) if zoom and zoom.has_masks else zoom

    return edited(model, {"test_score_thresh": lowered, "zoom": with_every_mask})


def with_room[M: nn.Module](model: M, detections: int, kept: Collection[str] = ()) -> M:
    """Its limits allow so many detections an image, except for those that are named in `kept`."""
    if detections <= USUAL_LIMIT:
        return model

    def at_least(need: int) -> Callable[[Any], Any]:
        def raised(limit: Any) -> Any:
            if isinstance(limit, dict):  # the RPN has one for training and one for testing
                return {mode: raised(value) for mode, value in limit.items()}
            return limit if limit < 0 else max(limit, need)

        return raised

    needs = (_DETECTIONS | _CANDIDATES).items()
    return edited(model, {name: at_least(n * detections) for name, n in needs if name not in kept})


def detection_limit(model: nn.Module) -> int | None:
    limits = [vars(module).get(name, -1) for module in model.modules() for name in _DETECTIONS]
    return min((limit for limit in limits if limit > 0), default=None)


def limits_among(keys: Collection[str]) -> set[str]:
    """The limits that these dotted config keys set."""
    return {name for key in keys for name in key.split(".") if name in _DETECTIONS | _CANDIDATES}


def is_fixed(kept: Collection[str]) -> bool:
    return any(name in kept for name in _DETECTIONS)
