"""What the training mapper must supply for the model's heads."""

import re
from collections.abc import Iterator
from typing import Any

from detectron2.data import transforms as T
from omegaconf import DictConfig, OmegaConf

from ..data import ImageMapper, RandomSymmetry
from ..lazy import calls, plain, slots_of, target_of
from .choices import Choice
from .measurements import Measurements

_MAPPER = "dataloader.train.mapper"
# A lone l or r is a word between other signs, or a capital, as in LShoulder and eyeL.
_SIDE = re.compile(
    r"(?i:left|right)|(?<![A-Za-z])[lrLR](?![a-z])|(?<=[a-z])[LR](?![a-z])|^[lr](?=[a-z])"
)
_OTHER_SIDE = {"left": "right", "right": "left", "l": "r", "r": "l"}


def choose_targets(cfg: DictConfig, data: Measurements) -> Iterator[Choice]:
    mapper, heads = cfg.dataloader.train.get("mapper"), slots_of(cfg.model)
    if target_of(mapper) is not ImageMapper:
        return
    # A frozen detector's other heads do not train, so boxes are enough.
    frozen = plain(cfg.model.get("freeze_detector"))
    settings: dict[str, Any] = {}
    for key, head in (("use_instance_mask", "mask_head"), ("use_keypoint", "keypoint_head")):
        # Heads that a YACS config builds are not spelt out, and its mapper knows of them already.
        has_head = mapper.get(key) if "cfg" in heads else heads.get(head)
        settings[key] = bool(has_head) and not frozen
    if "backbone" in cfg.model:
        settings["augment"] = frozen != ["zoom"]
    if frozen and "recompute_boxes" in mapper:
        settings["recompute_boxes"] = False
    if settings["use_instance_mask"] and data.has_rle:
        settings["instance_mask_format"] = "bitmask"
    yield Choice({f"{_MAPPER}.{key}": value for key, value in settings.items()})

    if mapper.get("mosaic") and (settings["use_instance_mask"] or settings["use_keypoint"]):
        reason = "Training on whole images, since a mosaic keeps no masks or keypoints"
        yield Choice({f"{_MAPPER}.mosaic": None}, reason)
    if settings["use_keypoint"]:
        yield from _choose_keypoints(cfg, data)


def _choose_keypoints(cfg: DictConfig, data: Measurements) -> Iterator[Choice]:
    mapper = cfg.dataloader.train.mapper
    category: dict = next((category for category in data.classes if "keypoints" in category), {})
    names = category.get("keypoints", [])
    if "keypoint_head" in slots_of(cfg.model):
        yield Choice({"model.roi_heads.keypoint_head.num_keypoints": len(names)})
    unwanted: tuple[type, ...] = (RandomSymmetry,)  # Detectron2 relabels keypoints only for a flip
    reason = ""
    if len(mapper.get("keypoint_hflip_indices") or []) != len(names):
        order = _mirrored(names, category.get("keypoint_flip_map"))
        yield Choice({f"{_MAPPER}.keypoint_hflip_indices": order})
        if order == sorted(order):
            unwanted = (RandomSymmetry, T.RandomFlip)
            reason = "No keypoints are named as left and right pairs, so no image is flipped"
    steps = [
        step for step in mapper.augmentations if not any(calls(step, kind) for kind in unwanted)
    ]
    if len(steps) < len(mapper.augmentations):
        kept = [
            OmegaConf.to_container(step) if OmegaConf.is_config(step) else step for step in steps
        ]
        yield Choice(
            {f"{_MAPPER}.augmentations": kept}, reason or "Keypoints need T.RandomFlip for flips"
        )


def _mirrored(names: list[str], pairs: list[list[str]] | None) -> list[int]:
    """For each keypoint, the one that it becomes in a mirror: l_eye becomes r_eye."""
    if pairs:
        partners = dict(pairs) | {right: left for left, right in pairs}  # type: ignore[arg-type]
        return [names.index(partners.get(name, name)) for name in names]
    lower, order = [name.lower() for name in names], []
    for k, name in enumerate(names):
        others = (
            (name[: side.start()] + _OTHER_SIDE[side[0].lower()] + name[side.end() :]).lower()
            for side in _SIDE.finditer(name)
        )
        order.append(next((lower.index(other) for other in others if other in lower), k))
    return order
