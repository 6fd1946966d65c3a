"""Which weights train at which rate."""

from collections import defaultdict
from typing import Any

from detectron2.solver import get_default_optimizer_params
from torch import Tensor, nn

from ..modeling.backbone.trunk import trunks

# Pretrained weights need smaller steps than new ones.
_ZOOM_TRUNK_FACTOR = 0.2
# A layer with fewer inputs or outputs than this has too few directions to even out.
_LEAST_MATRIX = 32
_OUTPUT_LAYERS = ("cls_score", "bbox_pred", "anchor_deltas", "predictor", "class_head")


def parameter_groups(
    model: nn.Module,
    *,
    lr: float,
    backbone_lr_factor: float = 1.0,
    zoom_lr: float | None = None,
    matrix_lr_factor: float | None = None,
    **stock: Any,
) -> list[dict[str, Any]]:
    """Detectron2's groups, with rates of their own for a pretrained trunk and for zoom.

    Args:
        matrix_lr_factor: marks the hidden layers' weights for :class:`Muon`, at this multiple of
            the rate that they would have.
    """
    pretrained = {weight for trunk in trunks(model).values() for weight in trunk.parameters()}
    zoom = getattr(model, "zoom", None)
    in_zoom = set(zoom.parameters() if zoom and zoom_lr is not None else ())
    matrices = set() if matrix_lr_factor is None else _hidden_matrices(model)
    groups = []
    for group in get_default_optimizer_params(model, base_lr=lr, **stock):
        kinds = defaultdict(list)
        for weight in group["params"]:
            kinds[weight in matrices, weight in in_zoom, weight in pretrained].append(weight)
        # In a fixed order, since a checkpoint holds the optimiser's state by position.
        for (is_matrix, is_zoom, is_trunk), members in sorted(kinds.items()):
            rate: Any = zoom_lr if is_zoom else group["lr"]
            if is_trunk:
                rate *= _ZOOM_TRUNK_FACTOR if is_zoom else backbone_lr_factor
            own = {"lr": rate * matrix_lr_factor, "orthogonal": True} if is_matrix else {"lr": rate}
            groups.append(group | {"params": members} | own)
    return groups


def _hidden_matrices(model: nn.Module) -> set[Tensor]:
    return {
        layer.weight
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv2d)
        and getattr(layer, "groups", 1) == 1
        and min(len(layer.weight), layer.weight[0].numel()) >= _LEAST_MATRIX
        and not any(part in name for part in _OUTPUT_LAYERS)
    }
