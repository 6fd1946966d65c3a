"""The optimiser, its groups and the schedule that the configs name."""

from typing import Any

from detectron2.solver import get_default_optimizer_params
from fvcore.common.param_scheduler import ParamScheduler
from torch import Tensor, nn, optim


def parameter_groups(
    model: nn.Module, *, lr: float, backbone_lr_factor: float = 1.0, **stock: Any
) -> list[dict[str, Any]]:
    """Detectron2's groups, with a rate of its own for the pretrained part of the backbone."""
    pretrained = set(model.get_submodule("backbone.bottom_up").parameters())
    groups = []
    for group in get_default_optimizer_params(model, base_lr=lr, **stock):
        for in_backbone, factor in ((False, 1.0), (True, backbone_lr_factor)):
            if members := [x for x in group["params"] if (x in pretrained) == in_backbone]:
                groups.append(group | {"params": members, "lr": group["lr"] * factor})
    return groups


class AdamW(optim.AdamW):
    """Hands convolution weights to the fused step in their channels-last order.

    Otherwise PyTorch's CPU kernel copies each gradient first, which takes longer than the step.
    """

    def _init_group(self, group: dict[str, Any], *tensor_lists: list[Tensor]) -> bool:  # type: ignore[override]
        has_complex = super()._init_group(group, *tensor_lists)
        for tensors in tensor_lists:
            tensors[:] = [x.permute(0, 2, 3, 1) if x.dim() == 4 else x for x in tensors]
        return has_complex


class Warmup(ParamScheduler):
    """A linear warm-up that lasts `warmup_iters` however long the run is, then `scheduler`."""

    def __init__(
        self, *, scheduler: ParamScheduler, warmup_iters: int, warmup_factor: float, max_iter: int
    ) -> None:
        self.scheduler = scheduler
        self.warmup_iters = warmup_iters
        self.warmup_factor = warmup_factor
        self.max_iter = max_iter

    def __call__(self, where: float) -> float:
        iteration = round(where * self.max_iter)
        if iteration >= self.warmup_iters:
            return self.scheduler(where)
        progress = iteration / self.warmup_iters
        return self.scheduler(0.0) * (progress + (1 - progress) * self.warmup_factor)
