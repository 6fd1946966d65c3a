"""A whole training, from a config to a run folder."""

import io
import logging
import pickle
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
from detectron2.engine import HookBase, hooks
from detectron2.utils import comm
from detectron2.utils.events import EventWriter, JSONWriter, TensorboardXWriter
from omegaconf import DictConfig
from torch import nn

from ..checkpoint.files import Weights
from ..checkpoint.matching import wiring
from ..config import fitting
from ..config.loading import read_saved_config
from ..config.saving import as_saved, config_text
from ..data import TrainLoader
from ..data.dataset import Dataset
from ..errors import UserError, listing
from ..files import write_text
from ..lazy import as_literal, build, differences, plain
from . import builders
from .averaging import WeightAverage
from .hardware import mixed_dtype
from .hooks import EvalAndCheckpoint, ProgressLine, StoppedEarly
from .run_folder import RunFolder
from .setup import fit, needed_weights
from .trainer import Trainer
from .validation import Validation, raise_for_skipped

logger = logging.getLogger(__name__)


def run_training(cfg: DictConfig, resume: bool = False) -> dict[str, float]:
    """Fits `cfg`, trains, then evaluates. The metrics are returned in the main process."""
    cfg.pop("evaluated", None)
    fitting.check_and_pin(cfg)
    folder = RunFolder(cfg.train.output_dir)
    with folder.owned():
        resumed = folder.resume_point(resume)
        comm.synchronize()  # every process has checked the folder before one writes to it
        folder.start_logging()
        earlier = read_saved_config(folder.config) if resumed and folder.config.exists() else None
        weights, classes, splits = fit(cfg, resumed, earlier)
        if earlier:
            _report_changes(earlier, cfg)
        text = config_text(cfg)  # refuses what cannot be saved
        torch.manual_seed(cfg.train.seed)
        model = builders.build_model(
            cfg, weights, classes, "all" if resumed else needed_weights(cfg)
        )
        weights, resumed = None, resumed and replace(resumed, tensors={})  # copies of the model
        progress = resumed.training if resumed else None
        start, end = progress["steps_done"] if progress else 0, cfg.train.max_iter
        if start > end:
            raise UserError(f"{folder.path} has trained {start} steps, more than train.max_iter")

        trainer = build_trainer(cfg, model, splits.train, start)
        own_loader = builders.dataset_node(cfg, "val") is None and cfg.dataloader.test
        validation = Validation(cfg, splits.val, model) if splits.val or own_loader else None
        if cfg.train.patience and validation is None:
            raise UserError("train.patience needs validation data")
        periods = plain(cfg.train.checkpointer) | {
            x: cfg.train[x] for x in ("eval_period", "patience")
        }
        if cfg.train.report and not cfg.train.eval_period:
            periods["probe_step"] = end * 3 // 4  # for the report to tell whether AP still rose
        label = Weights("", {}, classes=list(classes), trained_with=wiring(cfg))
        milestones = EvalAndCheckpoint(folder, label, validation, resumed, **periods)
        extras = _users_hooks(cfg)
        schedule = hooks.LRScheduler(scheduler=build(cfg, "lr_multiplier"))
        trainer.register_hooks([x for x in extras if isinstance(x, HookBase)])
        if progress:
            trainer.load_state_dict(progress)
        # The schedule follows from the step, so it has no state to save.
        schedule.state_dict = dict
        trainer.register_hooks([hooks.IterationTimer(), schedule, milestones])
        if comm.is_main_process():
            write_text(folder.config, text)
            folder.rewind_metrics(start)
            writers = [ProgressLine(start, end), JSONWriter(str(folder.metrics))]
            writers += [TensorboardXWriter(str(folder.path))]
            writers += [x for x in extras if isinstance(x, EventWriter)]
            trainer.register_hooks([hooks.PeriodicWriter(writers, cfg.train.log_period)])
        precision = str(trainer.dtype or torch.float32).removeprefix("torch.")
        logger.info(f"{end - start} steps to go, on {trainer.device} in {precision}")
        with trainer.deferring_signals(), suppress(StoppedEarly):
            trainer.train(start, end)
        logger.info(f"The run is in {folder.path}")
    raise_for_skipped(trainer.data_loader, validation and validation.loader)
    return milestones.metrics


def build_trainer(
    cfg: DictConfig, model: nn.Module, dataset: Dataset | None, start: int
) -> Trainer:
    np.random.seed(cfg.train.seed)  # from which Detectron2's samplers draw their own seeds
    loader = builders.build_loader(cfg, "train", dataset)
    if isinstance(loader, TrainLoader):
        loader.start_iter = start
    else:  # it would start over with the same random numbers in every process
        np.random.seed([cfg.train.seed, start, comm.get_rank()])
    torch.backends.cudnn.benchmark = cfg.train.cudnn_benchmark
    decay = 0.998 if cfg.train.ema is True else cfg.train.ema
    return Trainer(
        model,
        loader,
        build(cfg, "optimizer", **{"params.model": model}),
        seed=cfg.train.seed,
        dtype=mixed_dtype(cfg.train.amp, next(model.parameters()).device, training=True),
        clip_grad_norm=cfg.train.clip_grad_norm,
        average=WeightAverage(model, decay) if decay else None,
        ddp=plain(cfg.train.ddp),
    )


def _users_hooks(cfg: DictConfig) -> list[HookBase | EventWriter]:
    extras = [x for x in build(cfg, "train.hooks") if x is not None]
    for extra in extras:
        name = type(extra).__name__
        if not isinstance(extra, HookBase | EventWriter):
            raise UserError(f"train.hooks holds a {name}, which is no HookBase or EventWriter")
        try:
            torch.save(
                extra.state_dict() if isinstance(extra, HookBase) else {}, file := io.BytesIO()
            )
            torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        except (pickle.PickleError, AttributeError, TypeError) as error:
            raise UserError(f"the state of {name} must be tensors and built-in types") from error
    return extras


def _report_changes(earlier: DictConfig, cfg: DictConfig) -> None:
    earlier.train.output_dir, earlier.data.classes = (
        as_literal(cfg.train.output_dir),
        cfg.data.classes,
    )
    before, now = (as_saved(x) | {"overridden": None} for x in (earlier, cfg))
    if changes := differences(before, now):
        logger.warning(
            f"Resuming with changed settings, which apply from now on:{listing(changes)}"
        )
