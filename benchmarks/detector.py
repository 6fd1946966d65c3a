"""Faster R-CNN R50-FPN at 800x1216 beside stock Detectron2.

The weights are random, and random heads propose and score nonsense. So on both sides, hooks
steer the heads' outputs to those of a detector that has found twelve objects.
"""

import os
import tempfile
import warnings
from argparse import Namespace
from itertools import repeat
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from detectron2 import model_zoo
from detectron2.engine import DefaultPredictor, SimpleTrainer
from detectron2.structures import Boxes, Instances
from detectron2.utils.events import EventStorage
from omegaconf import DictConfig
from torch import Tensor, nn

from iou_d2 import Predictor
from iou_d2.acceleration import accelerate, keep_freed_memory
from iou_d2.checkpoint.files import Weights, write_weights
from iou_d2.config import build, load_config, save_config
from iou_d2.devices import has_bfloat16
from iou_d2.engine.trainer import Trainer
from iou_d2.lazy import without_downloads
from iou_d2.modeling.boxes import iou

from . import inputs
from .harness import in_new_process, resident, show, speed_up, time_side_by_side
from .stock import stock_model

SIZE = (800, 1216)
PHOTO = (500, 760)  # which resizing turns into SIZE
TUNED = "stock, channels-last and our allocator setting"
AVX2 = {
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "IOU_D2_CPU": "avx2",
}


class Variant(NamedTuple):
    methods: str  # or "stock", or TUNED
    mixed: bool = False
    target: float | None = None  # speed-up over the first variant


FLOAT32 = [
    Variant("stock"),
    Variant(TUNED),
    Variant("", target=2),
    Variant("iou_net_plus", target=2),
]
INFERENCE = [
    *FLOAT32,
    Variant("iou_net"),
    Variant("zoom"),
    Variant("iou_net_plus", mixed=True, target=3.5),
]
TRAINING = [
    Variant("stock"),
    Variant(TUNED),
    Variant(""),
    Variant("libra,pisa"),
    Variant("iou_net", target=1.5),
    Variant("iou_net", mixed=True, target=2.5),
]


def steer(model: nn.Module, objects: Tensor, classes: Tensor) -> None:
    for name, tensor in model.state_dict().items():  # keeps the activations near unit size
        if name.endswith(("stem.conv1.norm.weight", "conv3.norm.weight")):
            tensor *= 0.05
    rpn, heads, pooled = model.proposal_generator, model.roi_heads, []

    def aim(boxes: Tensor, transform: object, share: float) -> tuple[Tensor, Tensor, Tensor]:
        overlap, nearest = iou(boxes[:, None], objects).max(1)
        deltas = transform.get_deltas(boxes, objects[nearest]) * (overlap[:, None] > 0.4)
        return overlap, nearest, share * deltas

    strides = rpn.anchor_generator.strides
    maps = [objects.new_empty(0, 0, -(-SIZE[0] // s), -(-SIZE[1] // s)) for s in strides]
    planted: tuple[list, list] = ([], [])
    for anchors, like in zip(rpn.anchor_generator(maps), maps, strict=True):
        overlap, _, deltas = aim(anchors.tensor, rpn.box2box_transform, 0.6)
        for parts, x in zip(
            planted, (10 * overlap - 5 + torch.randn_like(overlap), deltas), strict=True
        ):
            parts.append(x.view(1, *like.shape[2:], -1).permute(0, 3, 1, 2).contiguous())
    rpn.rpn_head.register_forward_hook(
        lambda _, __, outputs: [
            [x + y for x, y in zip(*pair, strict=True)]
            for pair in zip(outputs, planted, strict=True)
        ]
    )

    def score(
        predictor: nn.Module, _: object, outputs: tuple[Tensor, Tensor]
    ) -> tuple[Tensor, Tensor]:
        overlap, nearest, deltas = aim(pooled.pop(), predictor.box2box_transform, 0.8)
        logits = torch.zeros_like(outputs[0]).scatter_(
            1, classes[nearest, None], 16 * overlap[:, None]
        )
        logits[:, -1] = 8
        return outputs[0] + logits, outputs[1] + deltas.repeat(1, 80)

    heads.box_pooler.register_forward_pre_hook(lambda _, x: pooled.append(Boxes.cat(x[1]).tensor))
    heads.box_predictor.register_forward_hook(score)


def random_predictor(cfg: DictConfig, is_stock: bool = False, **options: bool) -> Any:
    if is_stock:
        stock = model_zoo.get_config("COCO-Detection/faster_rcnn_R_50_FPN_1x.yaml")
        stock.merge_from_list(["MODEL.WEIGHTS", "", "MODEL.DEVICE", cfg.train.device])
        return DefaultPredictor(stock)
    tensors = build(cfg, "model", **without_downloads(cfg.model)).state_dict()
    for name in {
        "zoom.class_counts",
        "zoom.object_buckets",
    } & tensors.keys():  # zoom skips classes that it never met
        tensors[name] += 1
    classes = [{"id": k, "name": str(k)} for k in range(80)]
    with tempfile.TemporaryDirectory() as folder:
        save_config(cfg, Path(folder, "config.yaml"))
        write_weights(Path(folder, "model_final.pth"), Weights("", tensors, classes=classes))
        del tensors
        return Predictor(folder, **options)


def measure(variant: Variant, training: bool, device: str) -> tuple[float, float]:
    """Milliseconds, and the peak in MiB of the process or of the GPU."""
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    objects, classes = inputs.objects(12) * 0.9, torch.randint(80, (12,))
    is_stock, rounds = variant.methods.startswith("stock"), 20 if device == "cuda" else 3
    precision = [f"train.amp.{key}={variant.mixed}" for key in ("enabled", "inference")]
    cfg = load_config(
        "faster_rcnn_R_50_FPN_1x.py",
        "" if is_stock else variant.methods,
        [*precision, f"train.device={device}", "optimizer.lr=1e-9"],
    )
    if not training:
        model = (predictor := random_predictor(cfg, is_stock)).model
    elif is_stock:
        model = stock_model(cfg).to(device)
    else:
        model = accelerate(build(cfg, "model").to(device))
    if variant.methods == TUNED:
        model.to(memory_format=torch.channels_last)
        keep_freed_memory()
    steer(model, objects.to(device), classes.to(device))

    if training:
        target = Instances(SIZE, gt_boxes=Boxes(objects), gt_classes=classes)
        image = torch.randint(256, (3, *SIZE), dtype=torch.uint8)
        batch = [{"image": image, "instances": target}] * (2 if device == "cuda" else 1)
        parts = model, repeat(batch), build(cfg, "optimizer", **{"params.model": model})
        dtype = torch.bfloat16 if variant.mixed else None
        trainer = SimpleTrainer(*parts) if is_stock else Trainer(*parts, dtype=dtype)
        with EventStorage() as trainer.storage:
            (ms,) = time_side_by_side(trainer.run_step, rounds=rounds)
    else:
        photo = torch.randint(256, (*PHOTO, 3), dtype=torch.uint8).numpy()
        (ms,) = time_side_by_side(lambda: predictor(photo), rounds=rounds)
    return ms, torch.cuda.max_memory_allocated() / 2**20 if device == "cuda" else resident("VmHWM")


def compare(title: str, variants: list[Variant], training: bool, device: str = "cpu") -> None:
    variants = [x for x in variants if not x.mixed or has_bfloat16(torch.device(device))]
    results = [in_new_process(measure, x, training, device) for x in variants]
    rows = [
        [
            x.methods or "no method",
            "bfloat16" if x.mixed else "float32",
            round(ms),
            speed_up(results[0][0], ms, x.target),
            round(memory),
        ]
        for x, (ms, memory) in zip(variants, results, strict=True)
    ]
    show(title, ["model", "precision", "ms", "speed-up", "peak MiB"], rows)


def run(_: Namespace) -> None:
    compare("R50-FPN, from image to boxes", INFERENCE, training=False)
    if torch.backends.cpu.get_cpu_capability() == "AVX512":
        with patch.dict(os.environ, AVX2):
            compare("The same with both sides capped to AVX2", FLOAT32, training=False)
    compare("R50-FPN training step", TRAINING, training=True)
