"""A whole training, from a config to a run folder."""

import io
import logging
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.engine import HookBase, hooks
from detectron2.utils import comm
from detectron2.utils.events import EventWriter, JSONWriter, TensorboardXWriter
from omegaconf import DictConfig
from torch import nn

from ..checkpoint.files import Weights
from ..checkpoint.matching import wiring
from ..config.loading import read_saved_config
from ..config.saving import as_saved, config_text
from ..data import TrainLoader
from ..data.dataset import Dataset
from ..devices import mixed_dtype
from ..errors import UserError, listing
from ..files import write_text
from ..inference.opening import build_settings
from ..lazy import build, differences, plain
from ..modeling import Zoom, views
from ..planning.choices import plan_text
from . import builders
from .averaging import WeightAverage
from .hooks import EvalAndCheckpoint, ProgressLine, StoppedEarly
from .run_folder import RunFolder
from .setup import check_numbers, needed_weights, set_up_training
from .trainer import Trainer
from .validation import Validation, raise_for_skipped

logger = logging.getLogger(__name__)


# About the last 500 steps count in the moving average.
_EMA_DECAY = 0.998


class _Schedule(hooks.LRScheduler):
    """It follows from the step, so it has no state to save."""

    def state_dict(self) -> dict:
        return {}


def run_training(cfg: DictConfig, resume: bool = False) -> dict[str, float]:
    """Finishes `cfg`, trains, then evaluates. The metrics are returned in the main process."""
    check_numbers(cfg)
    folder = RunFolder(Path(cfg.train.output_dir).expanduser().absolute())
    with folder.owned():
        resumed = folder.resume_point(resume)
        comm.synchronize()  # every process has checked the folder before one writes to it
        folder.start_logging()
        earlier = read_saved_config(folder.config) if resumed and folder.config.exists() else None
        weights, classes, splits, plan = set_up_training(cfg, resumed, earlier)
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
        label = Weights("", {}, classes=list(classes), trained_with=wiring(cfg))
        evaluation = _evaluation_hook(cfg, folder, label, model, splits.val, resumed)
        extras = _users_hooks(cfg)
        trainer.register_hooks([extra for extra in extras if isinstance(extra, HookBase)])
        if progress:
            trainer.load_state_dict(progress)
        schedule = _Schedule(scheduler=build(cfg, "lr_multiplier"))
        trainer.register_hooks([hooks.IterationTimer(), schedule, evaluation])
        if comm.is_main_process():
            write_text(folder.config, text)
            splits.earlier.including(splits.train, splits.val).save(folder.sides)
            if not resumed:
                write_text(folder.plan, plan_text(plan))
            folder.rewind_metrics(start)
            writers = [ProgressLine(start, end), JSONWriter(str(folder.metrics))]
            if str(folder.path) == str(folder.path).encode(errors="replace").decode():
                writers.append(TensorboardXWriter(str(folder.path)))
            else:
                logger.warning("Writing no TensorBoard events, which need a folder name in UTF-8")
            writers += [extra for extra in extras if isinstance(extra, EventWriter)]
            trainer.register_hooks([hooks.PeriodicWriter(writers, cfg.train.log_period)])
        precision = str(trainer.dtype or torch.float32).removeprefix("torch.")
        logger.info(f"{end - start} steps to go, on {trainer.device} in {precision}")
        with trainer.deferring_signals(), suppress(StoppedEarly):
            trainer.train(start, end)
        logger.info(f"The run is in {folder.path}")
    raise_for_skipped(trainer.data_loader, evaluation.validation and evaluation.validation.loader)
    return evaluation.metrics


def train_once(cfg: DictConfig) -> dict[str, float] | None:
    """Trains or resumes, unless the run's folder holds its final weights already."""
    folder = RunFolder(cfg.train.output_dir)
    if folder.final.exists():
        return None
    with advising_after_interrupts("To continue, run the same command again."):
        return run_training(cfg, resume=bool(folder.weight_files()))


@contextmanager
def advising_after_interrupts(advice: str) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        logger.info(advice)
        raise


def _evaluation_hook(
    cfg: DictConfig,
    folder: RunFolder,
    label: Weights,
    model: nn.Module,
    val: Dataset | None,
    resumed: Weights | None,
) -> EvalAndCheckpoint:
    own_loader = builders.dataset_node(cfg, "val") is None and cfg.dataloader.test
    validation = Validation(cfg, val, model) if val or own_loader else None
    train = cfg.train
    if train.patience and validation is None:
        raise UserError("train.patience needs validation data")
    return EvalAndCheckpoint(
        folder,
        label,
        validation,
        resumed,
        settings=build_settings(cfg, model),
        eval_period=train.eval_period,
        patience=train.patience,
        # For the report to tell whether AP still rose.
        probe_step=train.max_iter * 3 // 4 if train.report and not train.eval_period else None,
        **plain(train.checkpointer),
    )


def build_trainer(
    cfg: DictConfig, model: nn.Module, dataset: Dataset | None, start: int
) -> Trainer:
    np.random.seed(cfg.train.seed)  # from which Detectron2's samplers draw their own seeds
    loader = builders.build_loader(cfg, "train", dataset)
    if isinstance(loader, TrainLoader):
        loader.start_iter = start
        loader.pin_memory = loader.pin_memory or next(model.parameters()).is_cuda
        if dataset and loader.collate_fn is list:
            loader.collate_fn = _zoom_collation(model, dataset)
    else:  # it would start over with the same random numbers in every process
        np.random.seed([cfg.train.seed, start, comm.get_rank()])
    torch.backends.cudnn.benchmark = cfg.train.cudnn_benchmark
    decay = _EMA_DECAY if cfg.train.ema is True else cfg.train.ema
    settings = build_settings(cfg, model)
    return Trainer(
        views.with_room(model, settings.max_detections, settings.kept_limits),
        loader,
        build(cfg, "optimizer", **{"params.model": model}),
        seed=cfg.train.seed,
        dtype=mixed_dtype(cfg.train.amp, next(model.parameters()).device, training=True),
        clip_grad_norm=cfg.train.clip_grad_norm,
        average=WeightAverage(model, decay) if decay else None,
        ddp=plain(cfg.train.ddp),
    )


def _zoom_collation(model: Any, dataset: Dataset) -> Callable[[list[dict]], list[dict]]:
    """Cuts zoom's crops in the loader, so that no full-size image leaves a worker."""
    zoom = getattr(model, "zoom", None)
    if not isinstance(zoom, Zoom) or not any(weight.requires_grad for weight in zoom.parameters()):
        return list
    cropper = zoom.cropper
    if getattr(model, "freeze_detector", ["zoom"]) == ["zoom"]:  # nothing else sees an image
        cropper = replace(cropper, replaced=("original_image", "image"))
    counts = dataset.class_counts()
    return partial(
        cropper,
        class_counts=torch.tensor(
            [counts[k] for k in range(len(dataset.categories))], dtype=torch.float32
        ),
    )


def _users_hooks(cfg: DictConfig) -> list[HookBase | EventWriter]:
    extras = [extra for extra in build(cfg, "train.hooks") if extra is not None]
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
    changes = differences(as_saved(earlier), as_saved(cfg))
    moving = ("train.output_dir", "data.classes", "overridden")  # these differ by themselves
    if changes := [line for line in changes if not line.startswith(moving)]:
        logger.warning(
            f"Resuming with changed settings, which apply from now on:{listing(changes)}"
        )
