"""Reads a training's data and starting weights, and fits its config to them."""

import logging

from detectron2.data import DatasetCatalog
from detectron2.utils import comm
from omegaconf import DictConfig, OmegaConf

from ..checkpoint.files import Weights, read_weights
from ..checkpoint.matching import Need
from ..config import fitting, recipe
from ..config.saving import catalog_entry
from ..data.dataset import Category, Dataset, class_names
from ..data.sources import Splits, given_classes, white_levels
from ..errors import UserError
from ..lazy import as_literal, plain
from . import builders
from .hardware import choose_device

logger = logging.getLogger(__name__)


def fit(
    cfg: DictConfig, resumed: Weights | None = None, earlier: DictConfig | None = None
) -> tuple[Weights | None, list[Category], Splits]:
    """Finishes `cfg`. Returns the starting weights, the classes, and the data as configured."""
    if cfg.train.seed < 0:
        cfg.train.seed = earlier.train.seed if earlier else int(comm.shared_random_seed())
    for key in ("white_levels", "val_images") if earlier else ():
        cfg.data[key] = cfg.data[key] or earlier.data[key]  # type: ignore[union-attr]
    splits = builders.read_data(cfg, "train", "val")
    train, val = splits.train, splits.val
    if train is None and builders.dataset_node(cfg, "train"):
        raise UserError("training needs data.path, or data.train_json and data.image_root")
    if train:
        recipe.choose(cfg, train, choose_device(cfg.train.device))
    fitting.apply_shorthands(cfg)
    source = cfg.train.init_checkpoint
    weights = resumed or (read_weights(source) if source else None)
    classes = _classes(
        cfg, train, weights, whole=bool(resumed) or needed_weights(cfg) != "backbone"
    )
    fitting.set_classes(cfg, classes)
    if train:
        cfg.data.white_levels = cfg.data.white_levels or white_levels(train) or None
        cfg.data.val_images = splits.drawn and [as_literal(x) for x in splits.drawn]
        fitting.fit_mapper(cfg, train)
        fitting.raise_limits(cfg, max(x.detection_limit() for x in (train, val or train)))
        splits.train = builders.as_configured(cfg, "train", train, classes)
        skipped = len(train) - len(splits.train)
        note = f", leaving out {skipped} without objects" * bool(skipped)
        logger.info(f"Training on {len(splits.train)} images and {len(classes)} classes{note}")
    splits.val = val and builders.as_configured(cfg, "val", val, classes)
    fitting.fit_schedule(cfg, len(splits.train) if splits.train else None)
    _record_registered_data(cfg)
    return weights, classes, splits


def _record_registered_data(cfg: DictConfig) -> None:
    """So that the run can find them again without the code that registered them."""
    known = {x.name for x in cfg.get("catalog", ())}
    for split, loader in builders.LOADERS.items():
        names = plain(OmegaConf.select(cfg, f"{loader}.dataset.names")) or []
        in_use = not (cfg.data.path or cfg.data[f"{split}_json"])
        for name in ([names] if isinstance(names, str) else names) if in_use else ():
            if name in DatasetCatalog and name not in known:
                cfg.catalog = [*cfg.get("catalog", ()), catalog_entry(name)]
                known.add(name)


def needed_weights(cfg: DictConfig) -> Need:
    return "detector" if cfg.model.get("freeze_detector") else "backbone"


def _classes(
    cfg: DictConfig, train: Dataset | None, weights: Weights | None, whole: bool
) -> list[Category]:
    """The data's classes, in the checkpoint's order if it has them or must be kept `whole`."""
    if weights and whole and (train or weights.classes):
        return builders.classes_of(cfg, weights, [train])
    if train is None:
        return builders.classes_without_data(cfg, "train")
    if cfg.data.classes:
        return given_classes(plain(cfg.data.classes), train.categories)
    if (
        weights
        and weights.classes
        and sorted(class_names(weights.classes)) == sorted(class_names(train.categories))
    ):
        return [x for x in train.with_classes(weights.classes).categories if x["id"] is not None]
    return train.categories
