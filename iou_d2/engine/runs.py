"""A whole training or evaluation run, from a config to a run folder."""

import json
import logging
from pathlib import Path

import torch
from detectron2.engine import hooks
from detectron2.utils import comm
from detectron2.utils.events import JSONWriter, TensorboardXWriter
from omegaconf import DictConfig, OmegaConf

from ..config import build, load_config, save_config
from ..config.loading import as_saved
from ..config.nodes import as_literal, differences
from ..data.dataset import Category, Dataset, class_names
from ..data.sources import load_split
from ..errors import UserError, listing
from ..files import write_text
from ..modeling.detector import Detector
from . import training_data
from .evaluation import evaluate, scored_tasks
from .hooks import Milestones, ProgressLine
from .run_folder import RunFolder
from .trainer import Trainer
from .weight_files import Weights, read_weights
from .weights import Need, build_model, check_can_start_from_nothing, load_weights

logger = logging.getLogger(__name__)


def load_for_evaluation(cfg: DictConfig) -> tuple[Detector, Dataset]:
    """The model in `train.init_checkpoint`, and the validation data in its classes."""
    if not cfg.train.init_checkpoint:
        raise UserError("evaluation needs train.init_checkpoint")
    weights, val = read_weights(cfg.train.init_checkpoint), load_split(cfg, "val")
    if val is None:
        raise UserError("evaluation needs data.val_json")
    # Detectron2's checkpoints do not name their classes, which are those of the training data.
    train = load_split(cfg, "train") if cfg.data.train_json and not weights.classes else None
    classes = weights.classes or (train or val).categories
    model = build_model(cfg, classes)
    load_weights(model, cfg, weights, classes, "all")
    return model, val.with_classes(classes)


def run_evaluation(cfg: DictConfig) -> dict[str, float]:
    """Evaluates `train.init_checkpoint`. The metrics are returned in the main process."""
    pin_paths(cfg)
    model, val = load_for_evaluation(cfg)
    folder = RunFolder(cfg.train.output_dir).for_evaluation()
    comm.synchronize()  # every process has chosen the folder before one creates it
    with folder.logging():
        metrics = evaluate(model, cfg, val, folder.results)
        if comm.is_main_process():
            save_config(cfg, folder.config)
            write_text(folder.metrics, json.dumps({"iteration": 0, **metrics}) + "\n")
            logger.info(f"The results are in {folder.path}")
    return metrics


def run_training(cfg: DictConfig, resume: bool = False) -> dict[str, float]:
    """Trains, then evaluates. The metrics are returned in the main process."""
    pin_paths(cfg)
    _check_counts(cfg)
    folder = RunFolder(cfg.train.output_dir)
    resumed = _resume_point(cfg, folder, resume)
    if cfg.train.seed < 0:
        cfg.train.seed = int(comm.shared_random_seed())
    train, val = load_split(cfg, "train"), load_split(cfg, "val")
    if train is None:
        raise UserError("training needs data.train_json, and data.image_root for its images")
    source = cfg.train.init_checkpoint
    weights = resumed or (read_weights(source) if source else None)
    need: Need = "detector" if cfg.model.get("freeze_detector") else "backbone"
    need = "all" if resumed else need
    classes = _classes(train, weights, need)
    train, val = train.with_classes(classes), val and val.with_classes(classes)
    training_data.fit_config(cfg, train)
    if val:
        scored_tasks(cfg, val)  # fails now rather than after the training

    torch.manual_seed(cfg.train.seed)
    model = build_model(cfg, classes)
    comm.synchronize()  # every process has checked the folder before one writes to it
    with folder.logging():
        if weights:
            load_weights(model, cfg, weights, classes, need)
        else:
            check_can_start_from_nothing(model)
        progress = (resumed.training or {}) if resumed else {}
        del weights, resumed  # a second copy of the model
        if progress:
            _report_changes(cfg, folder)
        milestones = Milestones(cfg, folder, classes, val, progress)
        return _train(cfg, folder, model, train, milestones, progress)


def _train(
    cfg: DictConfig,
    folder: RunFolder,
    model: Detector,
    train: Dataset,
    milestones: Milestones,
    progress: dict,
) -> dict[str, float]:
    start, end = progress.get("steps_done", 0), cfg.train.max_iter
    if start > end:
        raise UserError(f"{folder.path} has trained {start} steps, more than train.max_iter")
    trainer = Trainer(model, cfg, training_data.batches(cfg, train, start))
    if progress:
        trainer.load_state_dict(progress)
    schedule = hooks.LRScheduler(scheduler=build(cfg, "lr_multiplier"))
    trainer.register_hooks([hooks.IterationTimer(), schedule, milestones])
    if comm.is_main_process():
        save_config(cfg, folder.config)
        folder.rewind_metrics(start)
        writers = [
            ProgressLine(start, end),
            JSONWriter(str(folder.metrics)),
            TensorboardXWriter(str(folder.path)),
        ]
        trainer.register_hooks([hooks.PeriodicWriter(writers, cfg.train.log_period)])
    precision = str(trainer.dtype or torch.float32).removeprefix("torch.")
    logger.info(f"{end - start} steps to go, on {model.device} in {precision}")
    with trainer.deferring_signals():
        trainer.train(start, end)
    logger.info(f"The run is in {folder.path}")
    return milestones.metrics


def pin_paths(cfg: DictConfig) -> None:
    """Absolute paths let the saved config be used from any folder."""
    keys = [(cfg.train, "init_checkpoint"), (cfg.train, "output_dir")]
    for node, key in [*keys, *((cfg.data, key) for key in cfg.data)]:
        if node[key] and "://" not in str(node[key]):
            node[key] = as_literal(str(Path(node[key]).expanduser().absolute()))


def _check_counts(cfg: DictConfig) -> None:
    least = {
        "train.max_iter": 1,
        "train.log_period": 1,
        "train.eval_period": 0,
        "train.checkpointer.max_to_keep": 0,
        "train.clip_grad_norm": 0,
        "dataloader.train.num_workers": 0,
    }
    for key, minimum in least.items():
        value = OmegaConf.select(cfg, key) or 0
        if not isinstance(value, int | float) or value < minimum:
            raise UserError(f"{key} must be at least {minimum}, not {value!r}")


def _resume_point(cfg: DictConfig, folder: RunFolder, resume: bool) -> Weights | None:
    if folder.has_foreign_config():
        raise UserError(f"{folder.config} is not ours to replace. Choose another train.output_dir.")
    resumed = folder.latest() if resume else None
    if resumed is None and folder.has_weights() and not (resume and folder.config.exists()):
        raise UserError(
            f"{folder.path} already holds a run. Continue it with --resume, or choose another "
            "train.output_dir."
        )
    if resumed:
        logger.info(f"Resuming from {resumed.source}")
        if cfg.train.seed < 0 and folder.config.exists():
            cfg.train.seed = load_config(folder.config).train.seed
    elif resume:
        logger.warning(f"There is no checkpoint to resume in {folder.path}: starting from step 1")
    return resumed


def _classes(train: Dataset, weights: Weights | None, need: Need) -> list[Category]:
    """The data's classes, in the checkpoint's order if it has them or must be kept whole."""
    if not weights or not weights.classes:
        return train.categories
    if need != "backbone":
        return weights.classes
    if sorted(class_names(weights.classes)) == sorted(class_names(train.categories)):
        return [x for x in train.with_classes(weights.classes).categories if x["id"] is not None]
    return train.categories


def _report_changes(cfg: DictConfig, folder: RunFolder) -> None:
    if not folder.config.exists():
        return
    before = load_config(folder.config, overrides=[f"train.output_dir={cfg.train.output_dir}"])
    if changes := differences(as_saved(before), as_saved(cfg)):
        logger.warning(
            f"Resuming with changed settings, which apply from now on:{listing(changes)}"
        )
