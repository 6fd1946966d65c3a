"""MMDetection's side of the benchmarks. It runs in MMDetection's own environment."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace

import torch
from mmcv.ops import batched_nms
from mmdet.models.losses import CrossEntropyLoss, isr_p
from mmdet.models.necks import BFP
from mmdet.models.roi_heads import BBoxHead
from mmdet.models.task_modules import AssignResult, DeltaXYWHBBoxCoder, samplers
from mmdet.utils import register_all_modules
from mmengine.structures import InstanceData
from torch import Tensor

from .harness import peak_memory, time_side_by_side
from .inputs import pyramid, with_backward

CODER = DeltaXYWHBBoxCoder(target_stds=[0.1, 0.1, 0.2, 0.2])
QUOTAS = {"num": 512, "pos_fraction": 0.25, "add_gt_as_proposals": False}


def soft_nms(boxes: Tensor, scores: Tensor, classes: Tensor, decay: str) -> Callable:
    settings = {"type": "soft_nms", "iou_threshold": 0.5, "method": decay}
    return lambda: batched_nms(boxes, scores, classes, dict(settings))


def _assigned(image: dict) -> tuple:
    """The arguments of a sampler's `sample`."""
    positive = image["gt_classes"] < 80
    assigned = AssignResult(
        len(image["objects"]),
        (image["nearest"] + 1) * positive,
        image["gt_ious"],
        image["gt_classes"].where(positive, torch.tensor(-1)),
    )
    return (
        assigned,
        InstanceData(priors=image["boxes"]),
        InstanceData(bboxes=image["objects"], labels=image["labels"]),
    )


def libra_samplers(images: list[dict]) -> Callable:
    negatives = {
        "type": "IoUBalancedNegSampler",
        "floor_thr": -1,
        "floor_fraction": 0,
        "num_bins": 3,
    }
    sampler = samplers.CombinedSampler({"type": "InstanceBalancedPosSampler"}, negatives, **QUOTAS)
    arguments = [_assigned(image) for image in images]
    return lambda: [sampler.sample(*x) for x in arguments]


def isr_n(images: list[dict]) -> Callable:
    head, calls = BBoxHead(num_classes=80, in_channels=1, roi_feat_size=1), []
    for image in images:
        negative = image["gt_classes"] == 80
        stored = {"cls_score": image["logits"][negative], "bbox_pred": image["deltas"][negative]}
        owner = SimpleNamespace(
            bbox_head=head,
            bbox_roi_extractor=None,
            with_shared_head=False,
            _bbox_forward=lambda *_, x=stored: x,
        )
        calls.append(
            (samplers.ScoreHLRSampler(context=owner, k=0.5, bias=0, **QUOTAS), _assigned(image))
        )
    return lambda: [sampler.sample(*x, feats=None) for sampler, x in calls]


def isr_positives(images: list[dict]) -> Callable:
    rows = {
        key: torch.cat([x[key] for x in images])
        for key in ("boxes", "gt_boxes", "gt_classes", "logits", "deltas")
    }
    count = len(rows["boxes"])
    targets = (
        rows["gt_classes"],
        torch.ones(count),
        CODER.encode(rows["boxes"], rows["gt_boxes"]),
        torch.ones(count, 4),
    )
    rois = torch.nn.functional.pad(rows["boxes"], (1, 0))
    drawn = [
        SimpleNamespace(pos_assigned_gt_inds=x["nearest"][x["gt_classes"] < 80]) for x in images
    ]
    loss = CrossEntropyLoss()
    return lambda: isr_p(
        rows["logits"], rows["deltas"], targets, rois, drawn, loss, CODER, k=2, bias=0
    )


def bfp(refine: str, backward: bool) -> Callable:
    neck = BFP(256, 5, refine_level=2, refine_type=None if refine == "none" else refine)
    return with_backward(neck, pyramid(2, 256, 5), backward)


if __name__ == "__main__":
    register_all_modules()
    folder, results = Path(sys.argv[1]), {}
    torch.set_num_threads(int(sys.argv[2]))
    for label, (name, arguments) in torch.load(folder / "jobs.pth").items():
        call = globals()[name](**arguments)
        results[label] = [*time_side_by_side(call, rounds=3), peak_memory(call)]
    (folder / "results.json").write_text(json.dumps(results))
