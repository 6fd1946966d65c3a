"""The parts of Libra R-CNN and PISA beside MMDetection's, on two images at COCO's size."""

from argparse import Namespace
from collections.abc import Callable
from dataclasses import fields

import torch
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.modeling.matcher import Matcher
from detectron2.modeling.sampling import subsample_labels
from detectron2.structures import Boxes, Instances

from iou_d2 import modeling as m
from iou_d2.acceleration import accelerate
from iou_d2.modeling.sampling.matches import Matches, Samples, match

from . import inputs
from .harness import peak_memory, show, speed_up, time_mmdet, time_side_by_side

TRANSFORM = Box2BoxTransform([10.0, 10.0, 5.0, 5.0])
QUOTAS = {"num_classes": 80, "count": 512, "positive_fraction": 0.25, "positive_iou": 0.5}


def two_images(valid: float = 0.1, sampled: bool = False) -> list[dict]:
    """2,000 proposals and 20 objects each. A share `valid` of the rows scores above 0.05."""
    images = []
    for first_id in (0, 20):
        objects, labels = inputs.objects(20), torch.randint(80, (20,))
        near = [inputs.around(objects, *x)[0] for x in [(500, 0.1), (700, 0.4)]]
        target = Instances(
            (inputs.HEIGHT, inputs.WIDTH), gt_boxes=Boxes(objects), gt_classes=labels
        )
        (matches,) = match(
            [torch.cat([*near, inputs.objects(800), objects])], [target], Matcher([0.5], [0, 1]), 80
        )
        if sampled:
            matches = matches[torch.cat(subsample_labels(matches.gt_classes, 512, 0.25, 80))]
        logits = torch.randn(len(matches), 81)
        logits[:, 80] = 9
        logits[:, 0] += 8 * (torch.rand(len(matches)) < valid) + 1.5 * valid
        extras = {
            "objects": objects,
            "labels": labels,
            "nearest": matches.gt_ids,
            "gt_ids": matches.gt_ids + first_id,
        }
        images.append(
            vars(matches)
            | extras
            | {"logits": logits, "deltas": torch.randn(len(matches), 320) / 2}
        )
    return images


def _matches(image: dict) -> Matches:
    return Matches(*(image[field.name] for field in fields(Matches)))


def libra_samplers(images: list[dict]) -> Callable:
    sampler, matches = (
        m.Sampler(pos_strata=m.PerInstance(), neg_strata=m.IoUBins()),
        list(map(_matches, images)),
    )
    return lambda: [x[sampler(x, None, **QUOTAS)[0]] for x in matches]


def isr_n(images: list[dict]) -> Callable:
    sampler, parts = (
        m.Sampler(neg_weights=m.ScoreRankWeights()),
        [(_matches(x), x["logits"], x["deltas"]) for x in images],
    )
    return lambda: [x[0][sampler(x[0], Samples(*x, TRANSFORM), **QUOTAS)[0]] for x in parts]


def isr_positives(images: list[dict]) -> Callable:
    matches = Matches.cat(list(map(_matches, images)))
    outputs = [torch.cat([x[key] for x in images]) for key in ("logits", "deltas")]

    def once() -> object:
        samples = Samples(matches, *outputs, TRANSFORM)
        return m.IoURankWeights()(samples, samples.cls_loss)

    return once


def bfp(refine: str, backward: bool) -> Callable:
    """Channels-last, as inside our models."""
    accelerate(balance := m.BalancePyramid(channels=256, level=2, refine=refine))
    features = [x.contiguous(memory_format=torch.channels_last) for x in inputs.pyramid(2, 256, 5)]
    return inputs.with_backward(balance, features, backward)


def run(args: Namespace) -> None:
    jobs = {
        "Libra samplers": ("libra_samplers", {"images": two_images()}),
        "ISR-P": ("isr_positives", {"images": two_images(sampled=True)}),
        **{f"ISR-N, {x:.0%} ranked": ("isr_n", {"images": two_images(x)}) for x in (0, 0.1, 1)},
        **{
            f"BFP, {refine}, {'both' if backward else 'forward'}": (
                "bfp",
                {"refine": refine, "backward": backward},
            )
            for refine in ("non_local", "none")
            for backward in (False, True)
        },
    }
    rows = []
    for label, (peer_ms, peer_memory) in time_mmdet(args.mmdet_python, jobs).items():
        name, arguments = jobs[label]
        call = globals()[name](**arguments)
        (ms,) = time_side_by_side(call, rounds=3)
        memory = [round(peer_memory, 0), round(peak_memory(call), 0)]
        rows.append(
            [label, peer_ms, ms, speed_up(peer_ms, ms, 1.5 if name == "bfp" else 2), *memory]
        )
    show(
        "Libra R-CNN and PISA",
        ["part", "MMDetection ms", "ours ms", "speed-up", "its MiB", "our MiB"],
        rows,
    )
