"""Reads a job's data and starting weights, and finishes its config. Nothing writes to it later."""

import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from detectron2.data import DatasetCatalog
from detectron2.utils import comm
from omegaconf import DictConfig, OmegaConf

from ..checkpoint.files import Weights, read_weights
from ..checkpoint.matching import Need
from ..config.loading import read_saved_config
from ..config.saving import catalog_entry, is_saved_config
from ..data import ImageMapper
from ..data.dataset import Category, Dataset, class_names
from ..data.sides import Sides
from ..data.sources import Splits, given_classes, prepared, white_levels
from ..devices import choose_device
from ..errors import UserError
from ..lazy import as_literal, plain, target_of
from ..planning import Choice, Hardware, Plan, apply_plan, classes_choice, make_plan, measure
from ..planning.masks import MASKS_KEY, REPEATS_KEY
from ..planning.symmetries import symmetry_users
from ..planning.symmetry_probe import Effect, probe
from . import builders
from .run_folder import RunFolder

logger = logging.getLogger(__name__)

_LEAST = {
    "train.max_iter": 1,
    "train.log_period": 1,
    "train.eval_period": 0,
    "train.checkpointer.period": 0,
    "train.checkpointer.max_to_keep": 0,
    "train.clip_grad_norm": 0,
    "train.patience": 0,
    "train.ema": 0,
    "train.max_detections": 0,
}


class TrainingSetup(NamedTuple):
    weights: Weights | None  # to start from
    classes: list[Category]
    splits: Splits  # as the config's loaders would read them
    plan: Plan


def check_numbers(cfg: DictConfig) -> None:
    for key, minimum in _LEAST.items():
        value = OmegaConf.select(cfg, key) or 0
        if not isinstance(value, int | float) or value < minimum:
            raise UserError(f"{key} must be at least {minimum}, not {value!r}")
    if cfg.train.ema is not True and (cfg.train.ema or 0) >= 1:
        raise UserError(f"train.ema must be True, False or a decay below 1, not {cfg.train.ema}")


def absolute_paths(cfg: DictConfig) -> Choice:
    """So that the saved config works from anywhere."""
    keys = [f"data.{key}" for key in cfg.data if key.endswith(("path", "_json", "_root"))]
    paths = {
        key: OmegaConf.select(cfg, key)
        for key in ("train.init_checkpoint", "train.output_dir", *keys)
    }
    return Choice(
        {
            key: as_literal(str(Path(path).expanduser().absolute()))
            for key, path in paths.items()
            if path and "://" not in str(path)
        }
    )


def set_up_training(
    cfg: DictConfig, resumed: Weights | None = None, earlier: DictConfig | None = None
) -> TrainingSetup:
    """`earlier` is the saved config of the run that is `resumed`."""
    cfg.pop("evaluated", None)
    if (start := Path(cfg.train.init_checkpoint or "").expanduser()).name and start.is_dir():
        apply_plan(
            cfg, [Choice({"train.init_checkpoint": as_literal(str(RunFolder(start).final))})]
        )
    apply_plan(cfg, [absolute_paths(cfg), _carried_over(cfg, earlier)])
    splits = builders.read_data(cfg, "train", "val", earlier=earlier_sides(cfg, bool(resumed)))
    train, val = splits.train, splits.val
    if train is None and builders.dataset_node(cfg, "train"):
        raise UserError("training needs data.path, or data.train_json and data.image_root")
    source = cfg.train.init_checkpoint
    weights = resumed or (read_weights(source) if source else None)
    keeps_classes = bool(resumed) or needed_weights(cfg) != "backbone"
    classes = _classes(cfg, train, weights, keeps_classes)

    facts, measurements = [classes_choice(cfg, classes), *_registered_data(cfg)], None
    if train:
        if not train.objects():
            raise train.nothing_to_train_on()
        levels = plain(cfg.data.white_levels) or white_levels(train)
        held_out = splits.drawn and list(map(as_literal, splits.drawn))
        facts.append(Choice({"data.white_levels": levels or None, "data.val_images": held_out}))
        everything = prepared(train, classes, levels)
        effects = None if earlier else _probe_symmetries(cfg, everything, weights)
        measurements = measure(everything, val, effects)
    plan = [*facts, *make_plan(cfg, measurements, _hardware(cfg), resuming=bool(earlier))]
    apply_plan(cfg, plan)

    if train:
        _check_targets(cfg, train)
        splits.train = builders.as_configured(cfg, "train", train, classes)
    splits.val = val and builders.as_configured(cfg, "val", val, classes)
    for choice in plan:
        if choice.reason:
            logger.info(choice.reason)
    return TrainingSetup(weights, classes, splits, plan)


def needed_weights(cfg: DictConfig) -> Need:
    return "detector" if cfg.model.get("freeze_detector") else "backbone"


def _hardware(cfg: DictConfig) -> Hardware:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    # Every process must make the same plan, whatever its machine.
    cores = min(comm.all_gather(max(1, cores // comm.get_local_size())))
    return Hardware(choose_device(cfg.train.device), comm.get_world_size(), cores)


def earlier_sides(cfg: DictConfig, resuming: bool = False) -> Sides:
    """Which images the starting weights have learnt from, if they lie in a run's folder."""
    weights = Path(cfg.train.init_checkpoint or "").expanduser()
    if not (resuming or weights.is_file()):
        return Sides()
    folder = RunFolder(cfg.train.output_dir if resuming else weights.parent)
    val_images = None
    if not folder.sides.exists() and is_saved_config(folder.config):
        val_images = plain(OmegaConf.select(read_saved_config(folder.config), "data.val_images"))
    return Sides.load(folder.sides, val_images)


def _carried_over(cfg: DictConfig, earlier: DictConfig | None) -> Choice:
    """A resumed run keeps what was drawn at random, or measured on its data as it was then."""
    settings = {}
    if cfg.train.seed < 0:
        settings["train.seed"] = earlier.train.seed if earlier else int(comm.shared_random_seed())
    if earlier:
        saved = OmegaConf.to_container(earlier.data)
        for key in ("white_levels", "val_images"):
            if not cfg.data[key]:
                settings[f"data.{key}"] = saved.get(key)  # type: ignore[union-attr]
        for key in symmetry_users(cfg):
            if node := OmegaConf.select(earlier, key):
                settings[key] = OmegaConf.to_container(node)
        for key in (MASKS_KEY, REPEATS_KEY):
            if value := OmegaConf.select(earlier, key):
                settings[key] = value
    return Choice(settings)


def _registered_data(cfg: DictConfig) -> Iterator[Choice]:
    """So that the run can find them again without the code that registered them."""
    known = OmegaConf.to_container(cfg.catalog) if "catalog" in cfg else []
    names: list[str] = []
    for split, loader in builders.LOADERS.items():
        if not (cfg.data.path or cfg.data[f"{split}_json"]):
            listed = plain(OmegaConf.select(cfg, f"{loader}.dataset.names")) or []
            names += [listed] if isinstance(listed, str) else listed
    new = (set(names) & set(DatasetCatalog)) - {entry.name for entry in cfg.get("catalog", ())}
    if new:
        yield Choice({"catalog": [*known, *map(catalog_entry, sorted(new))]})  # type: ignore[misc]


def _classes(
    cfg: DictConfig, train: Dataset | None, weights: Weights | None, keeps_classes: bool
) -> list[Category]:
    """The data's classes, in the checkpoint's order if it has them or they must be kept."""
    given = plain(cfg.data.classes)
    if weights and keeps_classes and (train or weights.classes):
        return builders.classes_of(weights, given, train)
    if train is None:
        return builders.classes_without_data(cfg, "train", given)
    if given:
        return given_classes(given, train.categories)
    known = weights.classes if weights else None
    if known and sorted(class_names(known)) == sorted(class_names(train.categories)):
        ordered = train.with_classes(known).categories
        return [category for category in ordered if category["id"] is not None]
    return train.categories


def _probe_symmetries(
    cfg: DictConfig, train: Dataset, weights: Weights | None
) -> dict[str, Effect] | None:
    if cfg.train.symmetries == [] or not symmetry_users(cfg):
        return None
    network = builders.build_feature_extractor(cfg, weights)
    # Each process could round otherwise, and so choose otherwise.
    effects = network and comm.is_main_process() and probe(train, network, cfg.model.input_format)
    return comm.all_gather(effects or None)[0]


def _check_targets(cfg: DictConfig, train: Dataset) -> None:
    mapper = cfg.dataloader.train.get("mapper")
    if target_of(mapper) is not ImageMapper:
        return
    if mapper.use_instance_mask:
        train.require("segmentation", "a mask head")
    if mapper.use_keypoint:
        train.require("keypoints", "a keypoint head")
        count = len(mapper.get("keypoint_hflip_indices") or [])
        if any(len(item["keypoints"]) != 3 * count for item in train.objects()):
            raise UserError(
                f"{train.source}: every object needs the `keypoints` that the categories name"
            )
