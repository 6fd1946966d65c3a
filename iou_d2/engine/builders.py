"""From a config to the objects that a job works with."""

import logging
from collections.abc import Sequence
from typing import Any

from detectron2.data import MetadataCatalog
from omegaconf import DictConfig, OmegaConf

from ..acceleration import accelerate
from ..checkpoint.files import Weights
from ..checkpoint.matching import Need, check_can_start_from_nothing, load_weights
from ..config.saving import restore_data_sets
from ..data import load_dataset
from ..data.dataset import Category, Dataset, class_names
from ..data.sources import Split, Splits, given_classes, prepared, read_splits
from ..errors import UserError
from ..lazy import build, plain, slots_of, target_of, without_downloads
from .hardware import choose_device

logger = logging.getLogger(__name__)

LOADERS: dict[Split, str] = {"train": "dataloader.train", "val": "dataloader.test"}


def dataset_node(cfg: DictConfig, split: Split) -> DictConfig | None:
    """None where the config has a data set of its own, which only its loader can read."""
    node = OmegaConf.select(cfg, f"{LOADERS[split]}.dataset")
    if target_of(node) is load_dataset:
        return node
    if cfg.data[f"{split}_json"] or cfg.data.path:
        raise UserError(f"{LOADERS[split]} has a data set of its own, so nothing would read `data`")
    return None


def read_data(cfg: DictConfig, *wanted: Split) -> Splits:
    restore_data_sets(cfg)
    names = {x: plain(node.get("names")) for x in wanted if (node := dataset_node(cfg, x))}
    return read_splits(plain(cfg.data), names)


def as_configured(
    cfg: DictConfig, split: Split, dataset: Dataset, classes: Sequence[Category]
) -> Dataset:
    """What the config's own data set call would give, without reading the files again."""
    node = cfg.dataloader["train" if split == "train" else "test"].dataset
    keypoints = OmegaConf.select(cfg, f"{LOADERS[split]}.mapper.use_keypoint", default=True)
    filters = node.get("filter_empty", False), node.get("min_keypoints", 0) * keypoints
    return prepared(dataset, classes, plain(cfg.data.white_levels), *filters)


def classes_of(cfg: DictConfig, weights: Weights, data: Sequence[Dataset | None]) -> list[Category]:
    """A trained model's: its checkpoint's, or else `data.classes`, or else those of `data`."""
    first = next((x for x in data if x is not None), None)
    given = plain(cfg.data.classes)
    if weights.classes:
        if given and list(map(str, given)) != class_names(weights.classes):
            raise UserError(
                f"{weights.source} has the classes {class_names(weights.classes)}, not {given}"
            )
        return weights.classes
    if given:
        return given_classes(given, first.categories if first else ())
    if first is None:
        raise UserError(
            f"{weights.source} does not name its classes. Give them in the model's order, as "
            "--classes, classes= or data.classes."
        )
    logger.warning(
        f"{weights.source} does not name its classes. Assuming those of {first.source}, unless "
        f"data.classes gives another order: {', '.join(class_names(first.categories))}"
    )
    return first.categories


def classes_without_data(cfg: DictConfig, split: Split) -> list[Category]:
    """For a loader of the user's own, which tells nothing about its classes."""
    names = OmegaConf.select(cfg, f"{LOADERS[split]}.dataset.names")
    known = MetadataCatalog.get(names).get("thing_classes") if isinstance(names, str) else None
    numbered = map(str, range(slots_of(cfg.model).num_classes))
    return given_classes(plain(cfg.data.classes) or known or list(numbered))


def build_model(
    cfg: DictConfig,
    weights: Weights | None,
    classes: Sequence[Category],
    need: Need,
    fast: bool = True,
) -> Any:
    """On the config's device. `cfg` must have the class count already."""
    given = tuple(weights.tensors) if weights else ()
    offline = {
        key: value
        for key, value in without_downloads(cfg.model).items()
        if need == "all" or any(x.startswith(key.removesuffix("pretrained")) for x in given)
    }
    model = build(cfg, "model", **offline).to(choose_device(cfg.train.device))
    if weights:
        load_weights(model, cfg, weights, classes, need)
    else:
        check_can_start_from_nothing(model)
    if fast:
        accelerate(model)
    if cfg.train.compile and hasattr(model, "backbone"):
        model.backbone.compile()
    return model


def build_loader(cfg: DictConfig, split: Split, dataset: Dataset | None) -> Any:
    return build(cfg, LOADERS[split], **({} if dataset is None else {"dataset": dataset}))
