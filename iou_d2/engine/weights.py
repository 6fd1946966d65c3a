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
    faults = {}
    other_classes = weights.classes and class_names(weights.classes) != class_names(classes)
    for name, tensor in state.items():
        if name not in tensors:
            # Caffe2's norms come with their statistics folded in, which the defaults express.
            if not ("num_batches" in name or (weights.naming == "caffe2" and ".running_" in name)):
                faults[name] = "missing"
        elif tensors[name].shape != tensor.shape:
            faults[name] = (
                f"{list(tensors[name].shape)} in the file, {list(tensor.shape)} in the model"
            )
        elif other_classes and _PER_CLASS.search(name):
            faults[name] = "trained for other classes"
        elif not tensors[name].isfinite().all():
            faults[name] = "not finite"
    if all(name in faults or name not in tensors for name in state):
        raise UserError(f"{weights.source} matches none of the model's weights")

    def needed(name: str) -> bool:
        return {"all": True, "detector": "iou_branch" not in name, "backbone": "bottom_up" in name}[
            need
        ]

    problems = [f"{name}: {cause}" for name, cause in faults.items() if needed(name)]
    if weights.naming in ("detectron2", "torchvision"):  # the others may keep their own names
        unused = [x for x in tensors if x not in state and not _OPTIONAL.search(x)]
        problems += [f"{name}: not in the model" for name in unused if needed(name)]
    now = wiring(cfg)
    rewired = [
        (key, f"{key}: {weights.trained_with.get(key)} in training, {now.get(key)} now")
        for key in sorted(weights.trained_with.keys() | now.keys())
        if weights.trained_with.get(key) != now.get(key)
        and weights.trained_with
        and ((key in weights.trained_with and key in now) or ".balance." in key)
    ]
    problems += [text for key, text in rewired if needed(key)]
    if problems:
        raise UserError(
            f"{weights.source} does not fit the model:{listing(problems)}\n"
            "Use the config, methods and classes that it was trained with."
        )

    # Half of an IoU head is no use, and one that saw other inputs is misleading.
    if any("iou_branch" in name for name in [*faults, *dict(rewired)]) and need == "detector":
        faults |= {name: faults.get(name, "reset") for name in state if "iou_branch" in name}
    model.load_state_dict(
        state | {k: v for k, v in tensors.items() if k in state and k not in faults}
    )
    if faults:
        layers = {name.rpartition(".")[0]: cause for name, cause in reversed(faults.items())}
        lines = [f"{layer}: {cause}" for layer, cause in reversed(layers.items())]
        logger.info(f"Not taken from {weights.source}, so starting afresh:{listing(lines, 60)}")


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
