"""From the measurements and the device to a plan."""

import math
from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
from omegaconf import DictConfig, OmegaConf

from ..data import TrainLoader
from ..errors import UserError
from ..lazy import calls
from ..modeling.views import USUAL_LIMIT, limits_among
from .budgets import Budget, Hardware, budget_for
from .choices import Choice, Plan, apply_plan, untyped
from .mapper import choose_targets
from .masks import choose_masks
from .measurements import Measurements
from .sampling import choose_sampling
from .scales import choose_image_size, choose_levels
from .symmetries import choose_symmetries

_EPOCHS = 60  # by default, within the budget's steps
_EVALUATIONS = 20  # in a run that may stop early
_MAX_WORKERS = 8  # each keeps up to a GiB of images
_BATCH = "dataloader.train.total_batch_size"


def make_plan(
    cfg: DictConfig, data: Measurements | None, hardware: Hardware, resuming: bool = False
) -> Plan:
    """Reads no file and changes nothing. `data` is None for a loader of the user's own.

    A run that is `resuming` keeps the masks and symmetries that it began with.
    """
    budget, draft, plan = budget_for(hardware.device), deepcopy(cfg), []
    # Several processes get through as many images in fewer steps.
    least, most = budget.steps
    budget = budget._replace(steps=(least, max(least, most // hardware.processes)))
    rules: list[Callable[[DictConfig], Iterator[Choice]]] = []
    if data is not None:
        rules = [
            partial(choose_targets, data=data),
            partial(_choose_batch, hardware=hardware, budget=budget),
            partial(choose_image_size, data=data, budget=budget),
            partial(choose_levels, data=data),
            partial(choose_sampling, data=data),
            partial(_choose_limits, data=data),
        ]
        if not resuming:
            rules += [partial(choose_masks, data=data), partial(choose_symmetries, data=data)]
    rules.append(partial(_choose_length, data=data, budget=budget))
    for rule in rules:
        for choice in rule(draft):  # each sees what was chosen before it
            apply_plan(draft, [choice])
            plan.append(choice)
    return plan


def _choose_batch(cfg: DictConfig, hardware: Hardware, budget: Budget) -> Iterator[Choice]:
    """The configs themselves are written for one process, and the default one for a CPU."""
    loader, processes = cfg.dataloader.train, hardware.processes
    if not calls(loader, TrainLoader):
        return
    if loader.total_batch_size < 1:
        raise UserError(f"{_BATCH} must be positive, not {loader.total_batch_size}")
    is_automatic = "auto" in (cfg.train.image_size, cfg.train.epochs)
    if is_automatic and _BATCH not in cfg.overridden:
        settings: dict[str, Any] = {_BATCH: budget.batch * processes}
        if processes > 1 and "lr" in cfg.optimizer:  # the usual rule for Adam and its kin
            settings["optimizer.lr"] = cfg.optimizer.lr * math.sqrt(processes)
        if settings[_BATCH] != loader.total_batch_size:
            reason = (
                f"Each of {processes} {hardware.device.type} processes takes {budget.batch} images"
            )
            yield Choice(untyped(cfg, settings), reason)
    if spare := -loader.total_batch_size % processes:
        batch = loader.total_batch_size + spare
        yield Choice({_BATCH: batch}, f"A batch has {batch} images, for {processes} equal shares")
    if hardware.device.type == "cpu":
        return
    if is_automatic and loader.mapper.get("mosaic"):
        yield Choice(untyped(cfg, {"dataloader.train.mapper.mosaic.size": budget.mosaic}))
    if not loader.get("num_workers"):
        workers = int(np.clip(hardware.cores - 1, 1, _MAX_WORKERS))
        if settings := untyped(cfg, {"dataloader.train.num_workers": workers}):
            yield Choice(settings, f"{workers} workers load the batches, on {hardware.cores} cores")


def _choose_limits(cfg: DictConfig, data: Measurements) -> Iterator[Choice]:
    if data.max_detections > USUAL_LIMIT and "backbone" in cfg.model:
        reason = (
            f"The limits allow {data.max_detections} detections, twice the densest image's objects"
        )
        if kept := limits_among(cfg.overridden):
            reason += f". Objects may be lost to those that you set: {', '.join(sorted(kept))}"
        yield Choice(untyped(cfg, {"train.max_detections": data.max_detections}), reason)


def _choose_length(cfg: DictConfig, data: Measurements | None, budget: Budget) -> Iterator[Choice]:
    epochs, steps = cfg.train.epochs, cfg.train.max_iter
    counts_epochs = epochs is not None and (
        "train.max_iter" not in cfg.overridden
        or ("train.epochs" in cfg.overridden and epochs != "auto")
    )
    is_valid = epochs == "auto" or (isinstance(epochs, int | float) and epochs > 0)
    if counts_epochs and not (is_valid and data):
        raise UserError(f"train.epochs is {epochs!r}, but must be positive, for data that we read")
    reason = ""
    if data:
        used, description = _images_used(cfg, data)
        yield Choice({}, f"Training on {description}, with {len(data.classes)} classes")
        has_mosaic = OmegaConf.select(cfg, "dataloader.train.mapper.mosaic")
        samples = data.mosaics[used].sum() if has_mosaic else used.sum()
        steps_an_epoch = max(samples, 1) / cfg.dataloader.train.total_batch_size
        if counts_epochs and epochs == "auto":
            steps = int(np.clip(_EPOCHS * steps_an_epoch, *budget.steps))
        elif counts_epochs:
            steps = math.ceil(epochs * steps_an_epoch)
        reason = (
            f"It takes {steps} steps of {cfg.dataloader.train.total_batch_size} images, which is "
            f"{steps / steps_an_epoch:.3g} epochs"
        )
    settings = {"train.max_iter": steps, "train.epochs": None}
    if cfg.train.patience and not cfg.train.eval_period:
        settings["train.eval_period"] = max(1, steps // _EVALUATIONS)
    yield Choice(settings, reason)


def _images_used(cfg: DictConfig, data: Measurements) -> tuple[np.ndarray, str]:
    """[N] bool, and the same in words."""
    node, used = cfg.dataloader.train.dataset, np.ones(len(data.image_sizes), bool)
    if node.get("filter_empty"):
        used &= data.has_objects
    if node.get("filter_unlabelled"):
        used &= data.is_labelled
    if OmegaConf.select(cfg, "dataloader.train.mapper.use_keypoint", default=True):
        keypoints = np.bincount(data.object_images, data.object_keypoints, len(used))
        used &= keypoints >= node.get("min_keypoints", 0)
    description = f"{used.sum()} images"
    if backgrounds := np.count_nonzero(used & ~data.has_objects):
        description += f", {backgrounds} of them as background"
    if unlabelled := np.count_nonzero(~used & ~data.is_labelled):
        description += f", leaving out {unlabelled} that were never labelled"
    if others := np.count_nonzero(~used & data.is_labelled):
        description += f", leaving out {others} without objects"
    return used, description
