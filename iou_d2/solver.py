"""The optimiser, its groups, the schedule and the hook that the configs name."""

from typing import Any

import torch
from detectron2.engine import HookBase
from detectron2.solver import get_default_optimizer_params
from detectron2.utils.events import EventStorage
from fvcore.common.param_scheduler import ParamScheduler
from fvcore.nn.precise_bn import get_bn_modules, update_bn_stats
from torch import Tensor, nn, optim

from .modeling.backbone.trunk import trunks

_ZOOM_TRUNK_FACTOR = 0.2


def parameter_groups(
    model: nn.Module,
    *,
    lr: float,
    backbone_lr_factor: float = 1.0,
    zoom_lr: float | None = None,
    **stock: Any,
) -> list[dict[str, Any]]:
    """Detectron2's groups, with rates of their own for a pretrained trunk and for zoom."""
    pretrained = {x for trunk in trunks(model).values() for x in trunk.parameters()}
    zoom = getattr(model, "zoom", None)
    in_zoom = set(zoom.parameters() if zoom and zoom_lr is not None else ())
    groups = []
    for group in get_default_optimizer_params(model, base_lr=lr, **stock):
        rates = {(False, False): group["lr"], (False, True): group["lr"] * backbone_lr_factor}
        rates |= {(True, False): zoom_lr, (True, True): _ZOOM_TRUNK_FACTOR * (zoom_lr or 0)}
        for kind, rate in rates.items():
            if members := [x for x in group["params"] if (x in in_zoom, x in pretrained) == kind]:
                groups.append(group | {"params": members, "lr": rate})
    return groups


class AdamW(optim.AdamW):
    """Hands convolution weights to the fused step in their channels-last order.

    Otherwise PyTorch's CPU kernel copies each gradient first, which takes longer than the step.
    """

    def _init_group(self, group: dict[str, Any], *tensor_lists: list[Tensor]) -> bool:  # type: ignore[override]
        has_complex = super()._init_group(group, *tensor_lists)
        flips = [x.is_contiguous(memory_format=torch.channels_last) for x in tensor_lists[0]]
        for tensors in tensor_lists:
            tensors[:] = [
                x.permute(0, 2, 3, 1) if x.dim() == 4 and flip else x
                for x, flip in zip(tensors, flips, strict=False)
            ]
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


class PreciseNorms(HookBase):
    """Detectron2's precise batch norm, on the trainer's own model and batches."""

    def __init__(self, *, period: int, batches: int) -> None:
        self.period, self.batches = period, batches

    def after_step(self) -> None:
        done, model = self.trainer.iter + 1, self.trainer.model
        due = done == self.trainer.max_iter or (self.period and done % self.period == 0)
        if due and get_bn_modules(model):
            with EventStorage():  # takes what these passes log
                update_bn_stats(model, iter(self.trainer.data_loader), self.batches)
