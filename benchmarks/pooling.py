"""PrRoIPool beside torchvision's `roi_align`, on P2-P5 of an 800x1344 image."""

from argparse import Namespace
from collections.abc import Callable

import torch
from torch import Tensor
from torchvision.ops import roi_align

from iou_d2.modeling import PyramidPooler
from iou_d2.ops.pooling import boxes_to_rois, pool_pyramid, prroi_pool

from . import inputs
from .harness import peak_memory, show, speed_up, time_side_by_side

SCALES = [1 / 4, 1 / 8, 1 / 16, 1 / 32]
# boxes, bins a side, channels
WORKLOADS = [(1000, 7, 256), (30, 7, 256), (1000, 14, 256), (1000, 7, 64)]
# Speed-ups wanted, without and with the backward pass.
TARGETS = {"channels-last": (30, 40), "NCHW": (8, 20)}


def run(_: Namespace) -> None:
    rows = [row for workload in WORKLOADS for row in _measure(*workload)]
    headers = ["boxes, bins, channels", "layout", "pass", "`roi_align` ms", "ours ms", "speed-up"]
    show("PrRoIPool", [*headers, "floor ms", "extra MiB"], rows)
    rows = [_crops(*x) for x in [(32, 640), (32, 4000), (1000, 1344)]]
    headers = ["boxes, image side", "`roi_align` ms", "ours ms", "speed-up"]
    show("96 px crops of a three-channel image", headers, rows)


def _crops(count: int, side: int) -> list[object]:
    """As zoom takes them, from uint8. The peer is spared the conversion to float32."""
    image = torch.randint(256, (1, side, side, 3), dtype=torch.uint8).permute(0, 3, 1, 2)
    floats, boxes = image.float().contiguous(), [inputs.objects(count) * side / inputs.WIDTH]
    times = time_side_by_side(
        lambda: roi_align(floats, boxes, 96, aligned=True),
        lambda: prroi_pool(image, boxes, 96),
        rounds=3,
    )
    return [f"{count}, {side}", *times, speed_up(*times)]


def _measure(count: int, bins: int, channels: int) -> list[list[object]]:
    boxes = inputs.objects(count)
    rois = boxes_to_rois([boxes])
    levels = PyramidPooler(bins, SCALES).assign_levels(boxes)
    # The peer is spared the gathering and scattering that its pooler does around these calls.
    by_level = [rois[levels == level] for level in range(4)]
    grad = torch.randn(count, channels, bins, bins)
    planes = inputs.pyramid(1, channels)

    def ours(features: list[Tensor]) -> list[Tensor]:
        return [pool_pyramid(features, rois, levels, bins, SCALES)]

    def peer(features: list[Tensor]) -> list[Tensor]:
        return [
            roi_align(level, boxes, bins, scale, aligned=True)
            for level, boxes, scale in zip(features, by_level, SCALES, strict=True)
        ]

    rows = []
    for backward in (False, True):
        layouts = [
            [x.clone(memory_format=layout).requires_grad_() for x in planes]
            for layout in (torch.channels_last, torch.contiguous_format)
        ]
        our_calls = [inputs.with_backward(ours, features, backward) for features in layouts]
        read = cells_read(layouts[0], ours)
        # The floor streams the bytes that must move, through memory that is already mapped.
        output = torch.empty_like(grad)
        grads = [torch.empty_like(x) for x in planes if backward]
        peer_ms, floor_ms, *our_ms = time_side_by_side(
            inputs.with_backward(peer, layouts[1], backward),
            lambda read=read, output=output, grads=grads: (
                read.sum(),
                output.zero_(),
                grads and (grad.sum(), [x.zero_() for x in grads]),
            ),
            *our_calls,
            rounds=3 if count > 100 else 5,
        )
        results = sum(x.nbytes for x in [output, *grads]) / 2**20
        for (layout, targets), once, ms in zip(TARGETS.items(), our_calls, our_ms, strict=True):
            labels = [f"{count}, {bins}, {channels}", layout, "both" if backward else "forward"]
            extra = max(0, round(peak_memory(once) - results))
            ratio = speed_up(peer_ms, ms, targets[backward])
            rows.append([*labels, peer_ms, ms, ratio, floor_ms, extra])
    return rows


def cells_read(features: list[Tensor], pool: Callable) -> Tensor:
    """A tensor as large as the part of the features that the boxes cover."""
    grads = torch.autograd.grad(pool(features)[0].sum(), features)
    return torch.ones(sum(int(grad.count_nonzero()) for grad in grads))
