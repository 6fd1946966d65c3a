"""COCO's box metrics beside other scorers, on generated results with 80 classes."""

import contextlib
import io
import time
from argparse import Namespace
from importlib.util import find_spec

import numpy as np
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from iou_d2.data.dataset import Dataset
from iou_d2.evaluation.scoring import score

from . import inputs
from .harness import in_new_process, peak_memory, show, speed_up


def _image(image_id: int) -> tuple[list[dict], list[dict]]:
    """Seven objects of three classes, and 60 detections of which a third has a wrong class."""
    objects, classes = inputs.objects(7) / 2, torch.randint(80, (3,))[torch.randint(3, (7,))]
    boxes, owners = inputs.around(objects, 60, 0.1)
    labels = classes[owners].where(torch.rand(60) < 0.67, torch.randint(80, (60,)))

    def rows(corners: torch.Tensor, categories: torch.Tensor) -> list[dict]:
        sized = torch.cat([corners[:, :2], corners[:, 2:] - corners[:, :2]], 1).tolist()
        return [
            {
                "image_id": image_id,
                "bbox": x,
                "area": x[2] * x[3],
                "category_id": k,
                "iscrowd": 0,
                "score": np.random.rand(),
            }
            for x, k in zip(sized, categories.tolist(), strict=True)
        ]

    return rows(objects, classes), rows(boxes, labels)


def _peer(name: str) -> tuple[type, type]:
    if name == "faster-coco-eval":
        import faster_coco_eval

        return faster_coco_eval.COCO, faster_coco_eval.COCOeval_faster
    return COCO, COCOeval


def measure(count: int, scorer: str) -> tuple[float, float, list[float]]:
    labels_class, evaluator_class = _peer(scorer)
    torch.manual_seed(0)
    np.random.seed(0)
    objects, detections = zip(*map(_image, range(count)), strict=True)
    categories, numbers = [{"id": k, "name": str(k)} for k in range(80)], []

    def with_ours() -> None:
        records = [{"image_id": k, "annotations": x} for k, x in enumerate(objects)]
        summary = score(Dataset("", records, categories), detections).summary()
        numbers.extend(summary[name] / 100 for name in ("AP", "AP50", "AP75", "APs", "APm", "APl"))

    def with_peer() -> None:
        truth, annotations = labels_class(), [x for image in objects for x in image]
        truth.dataset = {
            "info": {},
            "images": [{"id": k} for k in range(count)],
            "annotations": [x | {"id": k} for k, x in enumerate(annotations, 1)],
            "categories": categories,
        }
        truth.createIndex()
        evaluator = evaluator_class(
            truth, truth.loadRes([x for image in detections for x in image]), "bbox"
        )
        evaluator.evaluate()
        evaluator.accumulate()
        evaluator.summarize()
        numbers.extend(evaluator.stats[:6])

    start = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        memory = peak_memory(with_ours if scorer == "ours" else with_peer)
    return time.perf_counter() - start, round(memory), numbers


def run(_: Namespace) -> None:
    peers = ["pycocotools"]
    if find_spec("faster_coco_eval"):
        peers.append("faster-coco-eval")
    rows = []
    for count in (200, 5000):
        seconds, memory, numbers = in_new_process(measure, count, "ours")
        for name in peers:
            peer = in_new_process(measure, count, name)
            same = "yes" if np.abs(np.subtract(peer[2], numbers)).max() < 1e-12 else "no"
            ratio = speed_up(peer[0], seconds, 1)
            rows.append([count, name, peer[0], seconds, ratio, peer[1], memory, same])
    headers = ["images", "peer", "its s", "our s", "speed-up", "its MiB", "our MiB", "same numbers"]
    show("Scoring", headers, rows)
