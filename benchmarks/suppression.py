"""Guided NMS beside torchvision's `batched_nms`, and Soft-NMS beside MMCV's."""

from argparse import Namespace
from functools import partial

import torch
from torchvision.ops import batched_nms

from iou_d2.ops import guided_nms, soft_nms

from . import inputs
from .harness import peak_memory, show, speed_up, time_mmdet, time_side_by_side


def candidates(count: int, num_classes: int) -> dict:
    """Clusters of about twenty boxes, most of them in their object's class."""
    boxes, owners = inputs.around(inputs.objects(count // 20), count, 0.08)
    classes = torch.randint(num_classes, (count // 20,))[owners]
    classes = classes.where(torch.rand(count) < 0.8, torch.randint(num_classes, (count,)))
    return {"boxes": boxes, "scores": 0.05 + 0.95 * torch.rand(count) ** 3, "classes": classes}


def run(args: Namespace) -> None:
    rows, soft = [], {}
    for count, num_classes in [(1000, 80), (10000, 80), (10000, 1), (50000, 1203)]:
        label, x = f"{count}, {num_classes}", candidates(count, num_classes)
        boxes, scores, classes = x.values()
        ours = partial(guided_nms, boxes, scores, torch.rand(count), classes, 0.5)
        times = time_side_by_side(partial(batched_nms, boxes, scores, classes, 0.5), ours, rounds=3)
        rows.append(["guided", label, *times, speed_up(*times, 1 / 1.5), peak_memory(ours)])
        for decay in ("linear", "gaussian"):
            soft[f"{decay}/{label}"] = ("soft_nms", x | {"decay": decay})
    for label, (peer_ms, _) in time_mmdet(args.mmdet_python, soft).items():
        *columns, decay = soft[label][1].values()
        ours = partial(soft_nms, *columns, 0.5, decay=decay)
        (ms,) = time_side_by_side(ours, rounds=3)
        rows.append([*label.split("/"), peer_ms, ms, speed_up(peer_ms, ms, 1), peak_memory(ours)])
    show(
        "Suppression", ["NMS", "boxes, classes", "peer ms", "ours ms", "speed-up", "our MiB"], rows
    )
