"""From a config to the objects that a job works with."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

from detectron2.data import MetadataCatalog
from omegaconf import DictConfig, OmegaConf
from torch import Tensor

from ..acceleration import accelerate
from ..checkpoint.files import Weights
from ..checkpoint.matching import Need, check_can_start_from_nothing, load_weights
from ..config.saving import restore_data_sets
from ..data import ImageMapper, TestLoader, load_dataset
from ..data.dataset import Category, Dataset, class_names
from ..data.sides import Sides
from ..data.sources import Split, Splits, given_classes, prepared, read_splits
from ..devices import TEST_BATCH, choose_device
from ..errors import UserError
from ..lazy import build, calls, plain, slots_of, target_of, timm_backbones, without_downloads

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


def read_data(cfg: DictConfig, *wanted: Split, earlier: Sides | None = None) -> Splits:
    restore_data_sets(cfg)
    names = {
        split: plain(node.get("names")) for split in wanted if (node := dataset_node(cfg, split))
    }
    return read_splits(plain(cfg.data), names, earlier)


def as_configured(
    cfg: DictConfig, split: Split, dataset: Dataset, classes: Sequence[Category]
) -> Dataset:
    """What the config's own data set call would give, without reading the files again."""
    node = cfg.dataloader["train" if split == "train" else "test"].dataset
    keypoints = OmegaConf.select(cfg, f"{LOADERS[split]}.mapper.use_keypoint", default=True)
    filters = node.get("filter_empty", False), node.get("min_keypoints", 0) * keypoints
    levels = plain(cfg.data.white_levels)
    return prepared(dataset, classes, levels, *filters, node.get("filter_unlabelled", False))


def classes_of(weights: Weights, given: Sequence | None, data: Dataset | None) -> list[Category]:
    """A trained model's: its checkpoint's, or else the `given` names, or else those of `data`."""
    if weights.classes:
        if given and list(map(str, given)) != class_names(weights.classes):
            raise UserError(
                f"{weights.source} has the classes {class_names(weights.classes)}, not {given}"
            )
        return weights.classes
    if given:
        return given_classes(given, data.categories if data else ())
    if data is None:
        raise UserError(
            f"{weights.source} does not name its classes. Give them in the model's order, as "
            "--classes, classes= or data.classes."
        )
    logger.warning(
        f"{weights.source} does not name its classes. Assuming those of {data.source}, unless "
        f"data.classes gives another order: {', '.join(class_names(data.categories))}"
    )
    return data.categories


def classes_without_data(cfg: DictConfig, split: Split, given: Sequence | None) -> list[Category]:
    """For a loader of the user's own, which tells nothing about its classes."""
    names = OmegaConf.select(cfg, f"{LOADERS[split]}.dataset.names")
    known = MetadataCatalog.get(names).get("thing_classes") if isinstance(names, str) else None
    numbered = map(str, range(slots_of(cfg.model).num_classes))
    return given_classes(given or known or list(numbered))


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
        if need == "all" or any(name.startswith(key.removesuffix("pretrained")) for name in given)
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


def build_feature_extractor(
    cfg: DictConfig, weights: Weights | None
) -> Callable[[Tensor], Tensor] | None:
    """Zoom's backbone as training starts with it, or else the detector's, unless it is random.

    It takes images from 0 to 255 to the map at stride 16.
    """
    prefix = max(timm_backbones(cfg.model), default=None)  # zoom's comes last
    if prefix is None:
        return None
    key, given = f"model.{prefix[:-1]}", weights.tensors if weights else {}
    own = {name.removeprefix(prefix): given[name] for name in given if name.startswith(prefix)}
    if not (own or OmegaConf.select(cfg, f"{key}.pretrained", default=True)):
        return None
    unscaled = {"pixel_mean": [0.0] * 3, "pixel_std": [1.0] * 3}
    backbone = build(cfg, key, **unscaled, **({"pretrained": False} if own else {}))
    shapes = {name: tensor.shape for name, tensor in backbone.state_dict().items()}
    if own:
        if shapes != {name: tensor.shape for name, tensor in own.items()}:
            return None
        backbone.load_state_dict(own)
    device = choose_device(cfg.train.device)
    accelerate(backbone.to(device).eval())
    level = "res4" if "res4" in backbone.out_features else backbone.out_features[-1]
    return lambda images: backbone(images.to(device))[level]


def build_test_mapper(cfg: DictConfig) -> Any:
    return build(cfg, "dataloader.test.mapper", **_test_mapper_settings(cfg))


def _test_mapper_settings(cfg: DictConfig) -> dict[str, bool]:
    """A model with scales resizes the image itself."""
    if not cfg.train.scales:
        return {}
    if not calls(cfg.dataloader.test.get("mapper"), ImageMapper):
        raise UserError("train.scales needs an ImageMapper at test. Set it to None for another.")
    return {"augment": False}


def build_loader(cfg: DictConfig, split: Split, dataset: Dataset | None) -> Any:
    arguments: dict[str, Any] = {} if dataset is None else {"dataset": dataset}
    if split == "val":
        arguments |= {f"mapper.{key}": value for key, value in _test_mapper_settings(cfg).items()}
        loader = cfg.dataloader.test
        on_gpu = choose_device(cfg.train.device).type != "cpu"
        if on_gpu and calls(loader, TestLoader) and "batch_size" not in loader:
            arguments["batch_size"] = TEST_BATCH
    return build(cfg, LOADERS[split], **arguments)
