"""Carries what was learnt for each class over to a model whose classes differ."""

import re
from collections.abc import Sequence

from torch import Tensor

from ..data.dataset import Category, positions_among

# Tensors whose first axis has rows for each class, and how many.
_ROWS_A_CLASS = {
    re.compile(r"box_predictor\.bbox_pred|offset_pred"): 4,
    re.compile(r"cls_score|mask_head\.predictor|iou_pred"): 1,
    re.compile(r"zoom\.(class_counts|object_buckets)|class_embedding|class_head\.1"): 1,
}


def with_classes(
    tensors: dict[str, Tensor],
    trained: Sequence[Category],
    fresh: dict[str, Tensor],
    wanted: Sequence[Category],
) -> dict[str, Tensor]:
    """Classes are matched by name. One that is new keeps its rows of `fresh`, the model's state."""
    sources = positions_among(trained, wanted)
    result = dict(tensors)
    for name in tensors.keys() & fresh.keys():
        for pattern, rows in _ROWS_A_CLASS.items():
            if pattern.search(name):
                result[name] = _rearranged(tensors[name], len(trained), fresh[name], sources, rows)
    return result


def _rearranged(
    given: Tensor, count: int, fresh: Tensor, sources: list[int | None], rows: int
) -> Tensor:
    """Returns `given` if it is class-agnostic, or does not fit."""
    if given.shape[1:] != fresh.shape[1:]:
        return given
    if (len(given), len(fresh)) == (rows * (count + 1), rows * (len(sources) + 1)):
        sources, count = [*sources, count], count + 1  # the background
    # RetinaNet has all the classes once for each anchor.
    anchors, spare = divmod(len(given), count * rows)
    if spare or len(fresh) != anchors * len(sources) * rows:
        return given
    result = fresh.to("cpu", copy=True).contiguous()
    old, new = given.reshape(anchors, count, -1), result.view(anchors, len(sources), -1)
    for position, source in enumerate(sources):
        if source is not None:
            new[:, position] = old[:, source]
    return result
