"""Runs a model over a data set, in one process or several, and scores what it finds."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from detectron2.evaluation import inference_context
from detectron2.evaluation.coco_evaluation import instances_to_coco_json
from detectron2.structures import Instances
from detectron2.utils import comm
from omegaconf import DictConfig
from tqdm import tqdm

from ..config import build
from ..config.nodes import plain, slots_of
from ..data.dataset import Dataset, class_names
from ..data.loaders import prefetched
from ..errors import UserError
from ..files import write_json
from ..modeling.detector import Detector
from .hardware import autocast, mixed_dtype
from .scoring import score

logger = logging.getLogger(__name__)

HEADLINE = ("AP", "AP50", "AP75", "AP90")


@contextmanager
def inferring(model: Detector, cfg: DictConfig) -> Iterator[None]:
    """Evaluation mode, no gradients, and the config's precision."""
    dtype = mixed_dtype(cfg.train.amp, model.device, training=False)
    with inference_context(model), torch.no_grad(), autocast(model.device, dtype):
        yield


def to_results(instances: Instances) -> list[dict]:
    """COCO results without an image, whose `category_id` is still the model's class number."""
    instances = instances.to("cpu")
    results = instances_to_coco_json(instances, None)
    if instances.has("pred_ious"):
        for result, value in zip(results, instances.pred_ious.tolist(), strict=True):
            result["pred_iou"] = value
    return results


def scored_tasks(cfg: DictConfig, dataset: Dataset) -> list[str]:
    """Boxes, and masks and keypoints where both the model and the data have them."""
    heads, tasks = slots_of(cfg.model), ["bbox"]
    objects = [x for record in dataset.records for x in record["annotations"]]
    if not any(not x["iscrowd"] for x in objects):
        raise UserError(f"{dataset.source} has no objects to evaluate on")
    if heads.get("mask_head") and any("segmentation" in x for x in objects):
        dataset.require("segmentation", "scoring masks")
        tasks.append("segm")
    if heads.get("keypoint_head") and all("keypoints" in x for x in objects):
        count, sigmas = heads.keypoint_head.num_keypoints, cfg.dataloader.evaluator.kpt_oks_sigmas
        if count != (len(sigmas) if sigmas else 17):
            raise UserError(
                f"dataloader.evaluator.kpt_oks_sigmas needs {count} values, one a keypoint"
            )
        tasks.append("keypoints")
    return tasks


def detect(model: Detector, cfg: DictConfig, dataset: Dataset) -> list[list[dict]]:
    """Each record's results, in the main process. The others get nothing."""
    rank, processes = comm.get_rank(), comm.get_world_size()
    share = dataset.records[rank::processes]
    inputs = prefetched(build(cfg, "dataloader.test.mapper"), share)
    progress = tqdm(inputs, "Evaluating", len(share), leave=False, disable=rank > 0, mininterval=1)
    with inferring(model, cfg):
        found = [to_results(model([x])[0]["instances"]) for x in progress]
    shares = comm.gather(found)
    return [shares[k % processes][k // processes] for k in range(len(dataset.records)) if shares]


def evaluate(
    model: Detector, cfg: DictConfig, dataset: Dataset, results_file: Path | None = None
) -> dict[str, float]:
    """Metrics such as "bbox/AP", in the main process."""
    tasks = scored_tasks(cfg, dataset)
    results = detect(model, cfg, dataset)
    if not comm.is_main_process():
        return {}
    if results_file:
        ids = [category["id"] for category in dataset.categories]
        rows = [
            x
            | {
                "image_id": record["image_id"],
                "file_name": str(record["name"]),
                "category_id": ids[x["category_id"]],
            }
            for record, found in zip(dataset.records, results, strict=True)
            for x in found
        ]
        write_json(results_file, [row for row in rows if row["category_id"] is not None])
    metrics: dict[str, float] = {}
    for task in tasks:
        scores = score(dataset, results, task, plain(cfg.dataloader.evaluator.kpt_oks_sigmas))
        summary = scores.summary(class_names(dataset.categories))
        logger.info(
            f"{task}: " + "  ".join(f"{x} {summary[x]:.2f}" for x in HEADLINE if x in summary)
        )
        metrics |= {f"{task}/{name}": value for name, value in summary.items()}
    return metrics
