"""Fits a config to its training data, and makes the batches."""

import logging
from collections.abc import Iterator

from detectron2.data.build import (
    filter_images_with_few_keypoints,
    filter_images_with_only_crowd_annotations,
)
from omegaconf import DictConfig

from ..config import build
from ..config.nodes import plain, slots_of
from ..data.dataset import Dataset
from ..data.loaders import training_batches
from ..errors import UserError

logger = logging.getLogger(__name__)


def fit_config(cfg: DictConfig, dataset: Dataset) -> None:
    """Checks that the data has what the heads need, and sets what follows from it."""
    heads, mapper = slots_of(cfg.model), cfg.dataloader.train.mapper
    # A frozen detector's other heads do not train, so boxes are enough.
    trains_heads = not cfg.model.get("freeze_detector")
    mapper.use_instance_mask = trains_heads and bool(heads.get("mask_head"))
    mapper.use_keypoint = trains_heads and bool(heads.get("keypoint_head"))
    objects = [x for record in dataset.records for x in record["annotations"] if not x["iscrowd"]]
    if not objects:
        raise UserError(f"{dataset.source} has no objects to train on")
    if mapper.use_instance_mask:
        dataset.require("segmentation", "a mask head")
        if any(isinstance(x["segmentation"], dict) for x in objects):
            mapper.instance_mask_format = "bitmask"
    if mapper.use_keypoint:
        dataset.require("keypoints", "a keypoint head")
        names: list[str] = next(
            (x["keypoints"] for x in dataset.categories if "keypoints" in x), []
        )
        if any(len(x["keypoints"]) != 3 * len(names) for x in objects):
            raise UserError(
                f"{dataset.source}: every object needs the `keypoints` that the categories name"
            )
        heads.keypoint_head.num_keypoints = len(names)
        if len(mapper.get("keypoint_hflip_indices") or []) != len(names):
            mapper.keypoint_hflip_indices = _mirrored(names)


def _mirrored(names: list[str]) -> list[int]:
    """For each keypoint, the one that it becomes in a mirror: left_eye becomes right_eye."""
    names = [name.lower() for name in names]
    opposites = [
        x.replace("left", "right") if "left" in x else x.replace("right", "left") for x in names
    ]
    return [names.index(x) if x in names else k for k, x in enumerate(opposites)]


def batches(cfg: DictConfig, dataset: Dataset, start_iter: int) -> Iterator[list[dict]]:
    settings, records = cfg.dataloader.train, dataset.records
    if settings.dataset.filter_empty:
        records = filter_images_with_only_crowd_annotations(records)
    if settings.mapper.use_keypoint and settings.dataset.min_keypoints:
        records = filter_images_with_few_keypoints(records, settings.dataset.min_keypoints)
    if not records:
        raise UserError(f"no image of {dataset.source} has dataloader.train.dataset.min_keypoints")
    skipped = len(dataset.records) - len(records)
    note = f", leaving out {skipped} without objects" if skipped else ""
    logger.info(f"Training on {len(records)} images and {len(dataset.categories)} classes{note}")
    sampler = None
    if settings.sampler:
        unset = plain(settings.sampler).get("seed") is None
        sampler = build(
            cfg, "dataloader.train.sampler", **({"seed": cfg.train.seed} if unset else {})
        )
    return training_batches(
        records,
        build(cfg, "dataloader.train.mapper"),
        total_batch_size=settings.total_batch_size,
        seed=cfg.train.seed,
        start_iter=start_iter,
        sampler=sampler,
        aspect_ratio_grouping=settings.aspect_ratio_grouping,
        num_workers=settings.num_workers,
    )
