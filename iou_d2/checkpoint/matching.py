"""Puts weights into a model. Nothing stays random or mismatched unnoticed."""

import logging
import re
from collections.abc import Sequence
from typing import Any, Literal

import torch
from detectron2.checkpoint.c2_model_loading import align_and_update_state_dicts
from detectron2.layers import FrozenBatchNorm2d
from detectron2.modeling import ResNet
from omegaconf import DictConfig
from torch import Tensor, nn

from ..data.dataset import Category, class_names
from ..errors import UserError, listing
from ..lazy import leaves, plain
from ..modeling.backbone.timm import IMAGENET_STD
from ..modeling.backbone.trunk import trunks
from .classes import with_classes
from .files import Weights

logger = logging.getLogger(__name__)

# What must come from the file: everything, all but the parts that train on a frozen detector, or
# only the backbone's trunk.
Need = Literal["all", "detector", "backbone"]

# Settings that change what weights mean without changing their shapes.
_WIRING = re.compile(
    r"(pixel_mean|pixel_std|input_format|stride_in_1x1|fuse_type|pooler_type|canonical_\w+"
    r"|anchor_generator\.\w+|box2box_transform\.weights|balance\.(level|refine)|context|min_iou"
    r"|crop_size)$"
)
# A model may go without these and detect the same boxes.
_OPTIONAL = re.compile(
    r"mask_head|keypoint_head|iou_branch|^zoom|cell_anchors|pixel_|num_batches|\.fc\."
)


def wiring(cfg: DictConfig) -> dict[str, Any]:
    settings = leaves({"model": plain(cfg.model)})
    return {key: value for key, value in settings if _WIRING.search(key) and "_target_" not in key}


def load_weights(
    model: nn.Module, cfg: DictConfig, weights: Weights, classes: Sequence[Category], need: Need
) -> None:
    """Raises if what `need` names is missing or does not fit. Logs what else starts afresh."""
    state = model.state_dict()
    tensors = _named_as_in(model, weights, cfg)
    if weights.classes and class_names(weights.classes) != class_names(classes):
        tensors = with_classes(tensors, weights.classes, state, classes)
        new = sorted(set(class_names(classes)) - set(class_names(weights.classes)))
        logger.info(
            f"{len(classes) - len(new)} classes keep what {weights.source} has learnt of them"
            + (f", and these start afresh:{listing(new)}" if new else "")
        )
    unfit = _unfit(state, tensors, weights)
    if all(name in unfit or name not in tensors for name in state):
        raise UserError(f"{weights.source} matches none of the model's weights")
    faults = unfit | _rewired(weights.trained_with, wiring(cfg))
    if weights.naming in ("detectron2", "torchvision"):  # the others may keep their own names
        unused = (name for name in tensors if name not in state and not _OPTIONAL.search(name))
        faults |= dict.fromkeys(unused, "not in the model")
    if fatal := [
        f"{name}: {cause}" for name, cause in faults.items() if _is_needed(model, name, need)
    ]:
        raise UserError(
            f"{weights.source} does not fit the model:{listing(fatal)}\n"
            "Use the config, methods and classes that it was trained with."
        )

    # Half of an IoU head is no use, and one that saw other inputs is misleading.
    if any("iou_branch" in name for name in faults):
        unfit = {name: "belongs to another head" for name in state if "iou_branch" in name} | unfit
    model.load_state_dict(
        state | {k: v for k, v in tensors.items() if k in state and k not in unfit}
    )
    # A part that the file lacks altogether is named once, and a layer that does not fit by itself.
    present = {
        ".".join(name.split(".")[:k]) for name in state if name not in unfit for k in (1, 2, 3)
    }
    fresh: dict[str, str] = {}
    for name, cause in unfit.items():
        owners = (".".join(name.split(".")[:k]) for k in (1, 2, 3) if cause == "missing")
        fresh[
            next((owner for owner in owners if owner not in present), name.rpartition(".")[0])
        ] = cause
    if need == "backbone" and set(fresh.values()) == {"missing"} and weights.naming != "detectron2":
        logger.info(f"The backbone starts from {weights.source}, and the rest afresh")
    elif fresh:
        lines = [f"{layer}: {cause}" for layer, cause in fresh.items()]
        logger.info(f"Not taken from {weights.source}, so starting afresh:{listing(lines, 60)}")


def _is_needed(model: nn.Module, name: str, need: Need) -> bool:
    """`name` is a tensor's, or a config key."""
    name = name.removeprefix("model.")
    if need == "backbone":
        return name.startswith(
            tuple(trunk for trunk in trunks(model) if trunk.startswith("backbone"))
        )
    return need == "all" or not name.startswith(tuple(getattr(model, "freeze_detector", ())))


def _unfit(
    state: dict[str, Tensor], tensors: dict[str, Tensor], weights: Weights
) -> dict[str, str]:
    """Why each of the model's tensors that cannot be taken from `tensors` cannot."""
    causes = {}
    for name, ours in state.items():
        if (given := tensors.get(name)) is None:
            # Caffe2's norms come with their statistics folded in, which the defaults express.
            if not ("num_batches" in name or (weights.naming == "caffe2" and ".running_" in name)):
                causes[name] = "missing"
        elif given.shape != ours.shape:
            causes[name] = f"{list(given.shape)} in the file, {list(ours.shape)} in the model"
        elif not given.isfinite().all():
            causes[name] = "not finite"
    return causes


def _rewired(trained: dict[str, Any], now: dict[str, Any]) -> dict[str, str]:
    """A key that only one side spells out may be at its default on the other, and is let pass.

    `balance` is not: without refinement it has no weights to give it away.
    """
    keys = trained.keys() & now.keys()
    keys |= {key for key in [*trained, *now] if trained and ".balance." in key}
    return {
        key: f"{trained.get(key)} in training, {now.get(key)} now"
        for key in sorted(keys)
        if trained.get(key) != now.get(key)
    }


def check_can_start_from_nothing(model: nn.Module) -> None:
    if getattr(model, "freeze_detector", None):
        raise UserError("freeze needs a trained detector in train.init_checkpoint")
    resnets = (module for module in model.modules() if isinstance(module, ResNet))
    if any(
        isinstance(module, FrozenBatchNorm2d) for resnet in resnets for module in resnet.modules()
    ):
        raise UserError(
            "frozen norms cannot train from random weights. Set train.init_checkpoint, or use "
            "small/faster_rcnn_R_18_FPN_scratch.py"
        )


def _named_as_in(model: nn.Module, weights: Weights, cfg: DictConfig) -> dict[str, Tensor]:
    if weights.naming == "detectron2":
        return weights.tensors
    if weights.naming != "torchvision":
        return align_and_update_state_dicts(
            model.state_dict(), weights.tensors, c2_conversion=weights.naming == "caffe2"
        )

    resnets = [
        (name, module) for name, module in model.named_modules() if isinstance(module, ResNet)
    ]
    if not resnets:
        raise UserError(f"{weights.source} is a ResNet, but the model has none of Detectron2's")
    prefix, resnet = resnets[0]
    if any(hasattr(block, "conv3") and block.conv1.stride != (1, 1) for block in resnet.modules()):
        raise UserError(
            f"{weights.source} has its strides in the 3x3 layers: set the ResNet's "
            "stride_in_1x1=False"
        )
    # These weights expect RGB, divided by ImageNet's deviation. The first layer can take up any
    # other order and scale.
    stem = "stem.conv1.weight"
    kernel = weights.tensors[stem] / torch.tensor(IMAGENET_STD)[:, None, None]
    kernel = kernel.flip(1) if cfg.model.input_format == "BGR" else kernel
    kernel = kernel * torch.tensor(plain(cfg.model.pixel_std))[:, None, None]
    return {
        f"{prefix}.{name}": tensor for name, tensor in (weights.tensors | {stem: kernel}).items()
    }
