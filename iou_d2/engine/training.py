"""A whole training, from a config to a run folder."""

import io
import logging
import pickle
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
from detectron2.data import DatasetCatalog
from detectron2.engine import HookBase, hooks
from detectron2.utils import comm
from detectron2.utils.events import EventWriter, JSONWriter, TensorboardXWriter
from omegaconf import DictConfig, OmegaConf
from torch import nn

from ..checkpoint.files import Weights, read_weights
from ..checkpoint.matching import Need, wiring
from ..config import fitting, load_config, recipe
from ..config.saving import as_saved, catalog_entry, config_text
from ..data import TrainLoader
from ..data.dataset import Category, Dataset, class_names
from ..data.sources import Splits, given_classes, white_levels
from ..errors import UserError, listing
from ..files import write_text
from ..nodes import as_literal, build, differences, plain
from . import assembly
from .averaging import WeightAverage
from .hardware import choose_device, mixed_dtype
from .hooks import Milestones, ProgressLine, StoppedEarly
from .run_folder import RunFolder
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
        earlier = load_config(folder.config) if resumed and folder.config.exists() else None
        weights, classes, splits = fit(cfg, resumed, earlier)
        if earlier:
            _report_changes(earlier, cfg)
        text = config_text(cfg)  # refuses what cannot be saved
        torch.manual_seed(cfg.train.seed)
        model = assembly.build_model(cfg, weights, classes, "all" if resumed else _need(cfg))
        weights, resumed = None, resumed and replace(resumed, tensors={})  # copies of the model
        progress = resumed.training if resumed else None
        start, end = progress["steps_done"] if progress else 0, cfg.train.max_iter
        if start > end:
            raise UserError(f"{folder.path} has trained {start} steps, more than train.max_iter")

        trainer = build_trainer(cfg, model, splits.train, start)
        own_loader = assembly.dataset_node(cfg, "val") is None and cfg.dataloader.test
        validation = Validation(cfg, splits.val, model) if splits.val or own_loader else None
        if cfg.train.patience and validation is None:
            raise UserError("train.patience needs validation data")
        periods = plain(cfg.train.checkpointer) | {
            x: cfg.train[x] for x in ("eval_period", "patience")
        }
        label = Weights("", {}, classes=list(classes), trained_with=wiring(cfg))
        milestones = Milestones(folder, label, validation, resumed, **periods)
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


def fit(
    cfg: DictConfig, resumed: Weights | None = None, earlier: DictConfig | None = None
) -> tuple[Weights | None, list[Category], Splits]:
    """Finishes `cfg`. Returns the starting weights, the classes, and the data as configured."""
    if cfg.train.seed < 0:
        cfg.train.seed = earlier.train.seed if earlier else int(comm.shared_random_seed())
    for key in ("white_levels", "val_images") if earlier else ():
        cfg.data[key] = cfg.data[key] or earlier.data[key]  # type: ignore[union-attr]
    splits = assembly.read_data(cfg, "train", "val")
    train, val = splits.train, splits.val
    if train is None and assembly.dataset_node(cfg, "train"):
        raise UserError("training needs data.path, or data.train_json and data.image_root")
    if train:
        recipe.choose(cfg, train, choose_device(cfg.train.device))
    fitting.apply_shorthands(cfg)
    source = cfg.train.init_checkpoint
    weights = resumed or (read_weights(source) if source else None)
    classes = _classes(cfg, train, weights, whole=bool(resumed) or _need(cfg) != "backbone")
    fitting.set_classes(cfg, classes)
    if train:
        cfg.data.white_levels = cfg.data.white_levels or white_levels(train) or None
        cfg.data.val_images = splits.drawn and [as_literal(x) for x in splits.drawn]
        fitting.fit_mapper(cfg, train)
        fitting.raise_limits(cfg, max(x.detection_limit() for x in (train, val or train)))
        splits.train = assembly.as_configured(cfg, "train", train, classes)
        skipped = len(train) - len(splits.train)
        note = f", leaving out {skipped} without objects" * bool(skipped)
        logger.info(f"Training on {len(splits.train)} images and {len(classes)} classes{note}")
    splits.val = val and assembly.as_configured(cfg, "val", val, classes)
    fitting.fit_schedule(cfg, len(splits.train) if splits.train else None)
    _record_registered_data(cfg)
    return weights, classes, splits


def _record_registered_data(cfg: DictConfig) -> None:
    """So that the run can find them again without the code that registered them."""
    known = {x.name for x in cfg.get("catalog", ())}
    for split, loader in assembly.LOADERS.items():
        names = plain(OmegaConf.select(cfg, f"{loader}.dataset.names")) or []
        in_use = not (cfg.data.path or cfg.data[f"{split}_json"])
        for name in ([names] if isinstance(names, str) else names) if in_use else ():
            if name in DatasetCatalog and name not in known:
                cfg.catalog = [*cfg.get("catalog", ()), catalog_entry(name)]
                known.add(name)


def _need(cfg: DictConfig) -> Need:
    return "detector" if cfg.model.get("freeze_detector") else "backbone"


def _classes(
    cfg: DictConfig, train: Dataset | None, weights: Weights | None, whole: bool
) -> list[Category]:
    """The data's classes, in the checkpoint's order if it has them or must be kept `whole`."""
    if weights and whole and (train or weights.classes):
        return assembly.classes_of(cfg, weights, [train])
    if train is None:
        return assembly.classes_without_data(cfg, "train")
    if cfg.data.classes:
        return given_classes(plain(cfg.data.classes), train.categories)
    if (
        weights
        and weights.classes
        and sorted(class_names(weights.classes)) == sorted(class_names(train.categories))
    ):
        return [x for x in train.with_classes(weights.classes).categories if x["id"] is not None]
    return train.categories


def build_trainer(
    cfg: DictConfig, model: nn.Module, dataset: Dataset | None, start: int
) -> Trainer:
    np.random.seed(cfg.train.seed)  # from which Detectron2's samplers draw their own seeds
    loader = assembly.build_loader(cfg, "train", dataset)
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
