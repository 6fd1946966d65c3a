"""Builds a model and puts weights into it. Nothing stays random or mismatched unnoticed."""

import logging
import re
from collections.abc import Sequence
from typing import Any, Literal

import torch
from detectron2.checkpoint.c2_model_loading import align_and_update_state_dicts
from detectron2.layers import FrozenBatchNorm2d
from omegaconf import DictConfig
from torch import Tensor

from ..config import build
from ..config.nodes import leaves, plain, slots_of
from ..data.dataset import Category, class_names
from ..errors import UserError, listing
from ..modeling.detector import Detector
from .hardware import choose_device, keep_freed_memory
from .weight_files import Weights

logger = logging.getLogger(__name__)

# What must come from the file: everything, all but the IoU branch, or only the backbone.
Need = Literal["all", "detector", "backbone"]

# Settings that change what weights mean without changing their shapes.
_WIRING = re.compile(
    r"(pixel_mean|pixel_std|input_format|stride_in_1x1|fuse_type|pooler_type|canonical_\w+"
    r"|anchor_generator\.\w+|box2box_transform\.weights|balance\.(level|refine)|context|min_iou)$"
)
# A model may go without these and detect the same boxes.
_OPTIONAL = re.compile(r"mask_head|keypoint_head|iou_branch|cell_anchors|pixel_|num_batches|\.fc\.")
_PER_CLASS = re.compile(
    r"cls_score|box_predictor\.bbox_pred|mask_head\.predictor|iou_pred|offset_pred"
)


def build_model(cfg: DictConfig, classes: Sequence[Category]) -> Detector:
    """On the config's device, with random weights. Writes the class count into `cfg`."""
    slots_of(cfg.model).num_classes = len(classes)
    model = build(cfg, "model").to(choose_device(cfg.train.device))
    if model.device.type == "cpu":
        keep_freed_memory()
    if cfg.train.compile:
        model.backbone.compile()
    return model


def wiring(cfg: DictConfig) -> dict[str, Any]:
    settings = leaves(plain(cfg.model), "model.")
    return {key: value for key, value in settings if _WIRING.search(key) and "_target_" not in key}


def load_weights(
    model: Detector, cfg: DictConfig, weights: Weights, classes: Sequence[Category], need: Need
) -> None:
    """Raises if what `need` names is missing or does not fit. Logs what else starts afresh."""
    state = model.state_dict()
    tensors = _named_as_in(state, weights, cfg)
    unfit = _unfit(state, tensors, weights, classes)
    if all(name in unfit or name not in tensors for name in state):
        raise UserError(f"{weights.source} matches none of the model's weights")
    faults = unfit | _rewired(weights.trained_with, wiring(cfg))
    if weights.naming in ("detectron2", "torchvision"):  # the others may keep their own names
        unused = (name for name in tensors if name not in state and not _OPTIONAL.search(name))
        faults |= dict.fromkeys(unused, "not in the model")
    if fatal := [f"{name}: {cause}" for name, cause in faults.items() if _is_needed(name, need)]:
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
    if layers := {name.rpartition(".")[0]: cause for name, cause in unfit.items()}:
        lines = [f"{layer}: {cause}" for layer, cause in layers.items()]
        logger.info(f"Not taken from {weights.source}, so starting afresh:{listing(lines, 60)}")


def _is_needed(name: str, need: Need) -> bool:
    if need == "backbone":
        return "bottom_up" in name
    return need == "all" or "iou_branch" not in name


def _unfit(
    state: dict[str, Tensor],
    tensors: dict[str, Tensor],
    weights: Weights,
    classes: Sequence[Category],
) -> dict[str, str]:
    """Why each of the model's tensors that cannot be taken from `tensors` cannot."""
    causes = {}
    other_classes = weights.classes and class_names(weights.classes) != class_names(classes)
    for name, ours in state.items():
        if (given := tensors.get(name)) is None:
            # Caffe2's norms come with their statistics folded in, which the defaults express.
            if not ("num_batches" in name or (weights.naming == "caffe2" and ".running_" in name)):
                causes[name] = "missing"
        elif given.shape != ours.shape:
            causes[name] = f"{list(given.shape)} in the file, {list(ours.shape)} in the model"
        elif other_classes and _PER_CLASS.search(name):
            causes[name] = "trained for other classes"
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


def check_can_start_from_nothing(model: Detector) -> None:
    if model.freeze_detector:
        raise UserError("freeze needs a trained detector in train.init_checkpoint")
    if any(isinstance(module, FrozenBatchNorm2d) for module in model.modules()):
        raise UserError(
            "frozen norms cannot train from random weights. Set train.init_checkpoint, or use "
            "small/faster_rcnn_R_18_FPN_scratch.py"
        )


def _named_as_in(state: dict[str, Tensor], weights: Weights, cfg: DictConfig) -> dict[str, Tensor]:
    if weights.naming == "detectron2":
        return weights.tensors
    if weights.naming != "torchvision":
        return align_and_update_state_dicts(
            state, weights.tensors, c2_conversion=weights.naming == "caffe2"
        )

    for key, value in wiring(cfg).items():
        if key.endswith("stride_in_1x1") and value and any("conv3" in name for name in state):
            raise UserError(f"{weights.source} has its strides in the 3x3 layers: set {key}=False")
    # These weights expect RGB, divided by ImageNet's deviation. The first layer can take up any
    # other order and scale.
    stem = "backbone.bottom_up.stem.conv1.weight"
    kernel = weights.tensors[stem] / torch.tensor([58.395, 57.12, 57.375])[:, None, None]
    kernel = kernel.flip(1) if cfg.model.input_format == "BGR" else kernel
    return weights.tensors | {
        stem: kernel * torch.tensor(plain(cfg.model.pixel_std))[:, None, None]
    }
