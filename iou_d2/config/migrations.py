"""Brings a saved config of an earlier format version to today's, with the meaning that it had.

A migration runs before the config is checked, so it compares the names of targets and imports none.
"""

from collections.abc import Iterator
from typing import Any

from detectron2.config import get_cfg
from detectron2.layers import ShapeSpec
from detectron2.modeling import ResNet, build_resnet_backbone
from omegaconf import DictConfig, OmegaConf

from ..lazy import branches, plain
from .stock import unread_keys

# By the class's name in version 3: the defaults that it had, and its arguments' new names.
_OLD_DEFAULTS: dict[str, dict[str, Any]] = {
    "Zoom": {"min_score": 0.1},
    "Rescoring": {"duplicate_iou": 0.6, "neighbour_weight": 1.0},
    "ZoomLessons": {"noise": [0.02, 0.16]},
    "HighestLoss": {"quotas": True, "box_loss": False, "nms_thresh": None},
}
_NEW_ARGUMENTS = {
    "ZoomLessons": {"stray_fraction": "negative_fraction"},
    "Mosaic": {"least_visible": "min_visibility", "anywhere": "random_crop_prob"},
}
_NEW_TARGETS = {
    "ZoomLessons": "iou_d2.modeling.ZoomJitter",
    "AdamW": "torch.optim.AdamW",
    "yacs_resnet": f"{__name__}.yacs_resnet",
}


def migrate(cfg: DictConfig, version: int) -> None:
    for step in (_from_1, _from_2, _from_3, _from_4)[version - 1 :]:
        step(cfg)


def _our_calls(cfg: DictConfig) -> Iterator[tuple[str, DictConfig]]:
    """Each node that calls something of this package, and its name."""
    for prefix, branch in branches(OmegaConf.to_container(cfg)):
        target = branch.get("_target_")
        if isinstance(target, str) and target.startswith("iou_d2."):
            yield target.rpartition(".")[2], OmegaConf.select(cfg, prefix[:-1])


def _from_1(cfg: DictConfig) -> None:
    cfg.data.white_levels = {"uint16": 65536}
    for key in unread_keys(cfg):  # they were saved and ignored
        parent, _, name = key.rpartition(".")
        del OmegaConf.select(cfg, parent)[name]


def _from_2(cfg: DictConfig) -> None:
    """A timm stage was frozen only if it, or a later frozen one, was an output."""
    for name, node in _our_calls(cfg):
        if name == "TimmBackbone" and "out_features" in node and node.get("freeze_at", 0) > 1:
            outputs = [k for k in range(2, node.freeze_at + 1) if f"res{k}" in node.out_features]
            node.freeze_at = max(outputs, default=1)


def _from_3(cfg: DictConfig) -> None:
    for name, node in _our_calls(cfg):
        for key, value in _OLD_DEFAULTS.get(name, {}).items():
            if key not in node:
                node[key] = value
        for old, new in _NEW_ARGUMENTS.get(name, {}).items():
            if old in node:
                node[new] = node.pop(old)
        node._target_ = _NEW_TARGETS.get(name, node._target_)


def _from_4(cfg: DictConfig) -> None:
    if cfg.model.get("zoom"):
        cfg.train.masks = False


def yacs_resnet(*, freeze_at: int, **resnets: Any) -> ResNet:
    """A ResNet from MODEL.RESNETS's keys in lower case, as configs of version 1 call it."""
    yacs = get_cfg()
    yacs.MODEL.BACKBONE.FREEZE_AT = freeze_at
    yacs.MODEL.RESNETS.update({key.upper(): plain(value) for key, value in resnets.items()})
    return build_resnet_backbone(yacs, ShapeSpec(channels=3))
