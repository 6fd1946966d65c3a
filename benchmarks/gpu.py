"""The CUDA kernels beside Detectron2's `ROIPooler`, and whole models on the GPU."""

from argparse import Namespace
from functools import partial

import torch
from detectron2.modeling.poolers import ROIPooler
from detectron2.structures import Boxes

from iou_d2.modeling import PyramidPooler

from . import inputs
from .detector import Variant, compare
from .harness import show, speed_up, time_side_by_side
from .pooling import SCALES, cells_read


def _pool(
    pooler: torch.nn.Module, boxes: list[Boxes], features: list[torch.Tensor]
) -> list[torch.Tensor]:
    return [pooler(features, boxes)]


def _poolers(images: int, count: int, backward: bool) -> list[object]:
    boxes = [Boxes(inputs.objects(count).cuda()) for _ in range(images)]
    planes = [x.cuda() for x in inputs.pyramid(images, 256)]
    cells = [x.contiguous(memory_format=torch.channels_last) for x in planes]
    peer = partial(_pool, ROIPooler(7, SCALES, 0, "ROIAlignV2"), boxes)
    ours = partial(_pool, PyramidPooler(7, SCALES), boxes)
    calls = [inputs.with_backward(*pair, backward) for pair in [(peer, planes), (ours, cells)]]
    block = torch.empty(2**28, device="cuda")
    peer_ms, ms, copy_ms = time_side_by_side(*calls, block.clone, rounds=20)
    output = images * count * 256 * 49
    moved = (
        len(cells_read(cells, ours)) + output + backward * (output + sum(map(torch.numel, cells)))
    )
    share = moved / ms / (2 * len(block) / copy_ms)
    return [
        f"{images} x {count}",
        "both" if backward else "forward",
        peer_ms,
        ms,
        speed_up(peer_ms, ms, 2),
        f"{share:.0%}",
    ]


def run(_: Namespace) -> None:
    rows = [
        _poolers(*size, backward) for size in [(2, 512), (1, 1000)] for backward in (False, True)
    ]
    headers = ["boxes", "pass", "`ROIPooler` ms", "ours ms", "speed-up", "share of copy bandwidth"]
    show(f"Pooling on {torch.cuda.get_device_name()}", headers, rows)
    compare("Inference", [Variant("stock"), Variant("iou_net", target=1 / 1.1)], False, "cuda")
    compare(
        "Training step",
        [Variant("stock"), Variant("libra,pisa,iou_net", target=1 / 1.15)],
        True,
        "cuda",
    )
