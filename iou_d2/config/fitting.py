"""Fits a config to its data. After this, nothing writes to it."""

import logging
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from detectron2.data import transforms as T
from omegaconf import DictConfig, OmegaConf

from ..data import ImageMapper
from ..data.dataset import Category, Dataset, class_names
from ..errors import UserError
from ..lazy import as_literal, calls, plain, slots_of, target_of
from .backbones import use_backbone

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
}


def check_and_pin(cfg: DictConfig) -> None:
    """Checks the counts, and makes paths absolute so that the saved config works from anywhere."""
    for key, minimum in _LEAST.items():
        value = OmegaConf.select(cfg, key) or 0
        if not isinstance(value, int | float) or value < minimum:
            raise UserError(f"{key} must be at least {minimum}, not {value!r}")
    if cfg.train.ema is not True and (cfg.train.ema or 0) >= 1:
        raise UserError(f"train.ema must be True, False or a decay below 1, not {cfg.train.ema}")
    paths = [(cfg.data, key) for key in cfg.data if key.endswith(("path", "_json", "_root"))]
    for node, key in [(cfg.train, "init_checkpoint"), (cfg.train, "output_dir"), *paths]:
        if node[key] and "://" not in str(node[key]):
            node[key] = as_literal(str(Path(node[key]).expanduser().absolute()))


def apply_shorthands(cfg: DictConfig) -> None:
    """Turns `train.backbone` and `train.image_size` into the keys that they stand for."""
    if name := cfg.train.backbone:
        use_backbone(cfg.model, name)
        if re.match("hf://|detectron2://ImageNet", cfg.train.init_checkpoint or ""):
            cfg.train.init_checkpoint = ""  # they were for the backbone before
        cfg.train.backbone = None
    size = cfg.train.image_size
    if size in (None, "auto"):
        return
    test, train = (_resizes(cfg, split) for split in ("test", "train"))
    if not isinstance(size, int) or not 32 <= size <= 8192 or not (test and train):
        raise UserError(
            f"train.image_size is {size!r}, but must be from 32 to 8192, for mappers that use "
            "ResizeShortestEdge"
        )
    now = plain(test[0].short_edge_length)
    factor = size / (now if isinstance(now, int) else max(now))
    for step in test + train:
        edges = plain(step.short_edge_length)
        step.short_edge_length = (
            round(edges * factor) if isinstance(edges, int) else [round(x * factor) for x in edges]
        )
        if "max_size" in step:
            step.max_size = round(step.max_size * factor)
    cfg.train.image_size = None


def _resizes(cfg: DictConfig, split: str) -> list[DictConfig]:
    steps = OmegaConf.select(cfg, f"dataloader.{split}.mapper.augmentations") or []
    return [x for x in steps if calls(x, T.ResizeShortestEdge)]


def set_classes(cfg: DictConfig, classes: Sequence[Category]) -> None:
    slots_of(cfg.model).num_classes = len(classes)
    cfg.data.classes = [as_literal(x) for x in class_names(classes)]


def raise_limits(cfg: DictConfig, limit: int) -> None:
    """Lets an image have `limit` detections, and the proposals that those need."""
    if limit <= 100:
        return
    predictor = "box_predictors.0" if "box_predictors" in slots_of(cfg.model) else "box_predictor"
    needs = {
        f"model.roi_heads.{predictor}.test_topk_per_image": limit,
        "model.proposal_generator.post_nms_topk": 3 * limit,
        "model.proposal_generator.pre_nms_topk": 6 * limit,
    }
    if "roi_heads" not in cfg.model:
        needs = {"model.max_detections_per_image": limit, "model.test_topk_candidates": 10 * limit}
    raised = []
    for key, need in needs.items() if "backbone" in cfg.model else ():
        parent, _, name = key.rpartition(".")
        node = OmegaConf.select(cfg, parent)
        now: Any = plain(node.get(name, 0)) if node else 0
        wanted = [max(x, need) for x in now] if isinstance(now, list) else max(now, need)
        if now in (wanted, -1):
            continue
        if node is None or key in cfg.overridden or (not now and "nms" in name):
            logger.warning(f"The densest image needs {key} to be {need}, and may lose objects")
        else:
            node[name] = wanted
            raised.append(f"{name} to {wanted}")
    if raised:
        logger.info(f"For up to {limit // 2} objects an image, raised {', '.join(raised)}")


def fit_schedule(cfg: DictConfig, images: int | None) -> None:
    """Turns `train.epochs` into steps."""
    epochs, train = cfg.train.epochs, cfg.train
    if epochs is not None and (
        "train.epochs" in cfg.overridden or "train.max_iter" not in cfg.overridden
    ):
        if not isinstance(epochs, int | float) or epochs <= 0 or images is None:
            raise UserError(
                f"train.epochs is {epochs!r}, but must be positive, for data that we read"
            )
        train.max_iter = math.ceil(epochs * images / cfg.dataloader.train.total_batch_size)
    train.epochs = None
    if train.patience and not train.eval_period:
        train.eval_period = max(1, train.max_iter // 20)


def fit_mapper(cfg: DictConfig, dataset: Dataset) -> None:
    """Checks that the data has what the heads need, and sets what follows from it."""
    if not (objects := dataset.objects()):
        raise UserError(f"{dataset.source} has no objects to train on")
    mapper, heads = cfg.dataloader.train.get("mapper"), slots_of(cfg.model)
    if target_of(mapper) is not ImageMapper:
        return
    # A frozen detector's other heads do not train, so boxes are enough.
    frozen = plain(cfg.model.get("freeze_detector"))
    if "backbone" in cfg.model:
        mapper.augment = frozen != ["zoom"]
    for key, head in (("use_instance_mask", "mask_head"), ("use_keypoint", "keypoint_head")):
        mapper[key] = not frozen and bool(mapper.get(key) if "cfg" in heads else heads.get(head))
    if frozen:
        mapper.pop("recompute_boxes", None)
    if mapper.get("mosaic") and (mapper.use_instance_mask or mapper.use_keypoint):
        logger.info("Training on whole images, since a mosaic keeps no masks or keypoints")
        mapper.mosaic = None
    if mapper.use_instance_mask:
        dataset.require("segmentation", "a mask head")
        if any(isinstance(x["segmentation"], dict) for x in objects):
            mapper.instance_mask_format = "bitmask"
    if not mapper.use_keypoint:
        return
    dataset.require("keypoints", "a keypoint head")
    category: dict = next((x for x in dataset.categories if "keypoints" in x), {})
    names = category.get("keypoints", [])
    if any(len(x["keypoints"]) != 3 * len(names) for x in objects):
        raise UserError(
            f"{dataset.source}: every object needs the `keypoints` that the categories name"
        )
    if "keypoint_head" in heads:
        heads.keypoint_head.num_keypoints = len(names)
    if len(mapper.get("keypoint_hflip_indices") or []) != len(names):
        mapper.keypoint_hflip_indices = order = _mirrored(names, category.get("keypoint_flip_map"))
        if order == sorted(order):
            logger.info("No keypoints are named as left and right pairs, so no image is flipped")
            mapper.augmentations = [x for x in mapper.augmentations if not calls(x, T.RandomFlip)]


def _mirrored(names: list[str], pairs: list[list[str]] | None) -> list[int]:
    """For each keypoint, the one that it becomes in a mirror: l_eye becomes r_eye."""
    if pairs:
        partners = dict(pairs) | {b: a for a, b in pairs}  # type: ignore[arg-type]
        return [names.index(partners.get(x, x)) for x in names]
    # A lone l or r is a word between other signs, or a capital, as in LShoulder and eyeL.
    side = r"(?i:left|right)|(?<![A-Za-z])[lrLR](?![a-z])|(?<=[a-z])[LR](?![a-z])|^[lr](?=[a-z])"
    swaps = {"left": "right", "right": "left", "l": "r", "r": "l"}
    lower, order = [x.lower() for x in names], []
    for k, name in enumerate(names):
        others = (
            (name[: x.start()] + swaps[x[0].lower()] + name[x.end() :]).lower()
            for x in re.finditer(side, name)
        )
        order.append(next((lower.index(x) for x in others if x in lower), k))
    return order
