"""Keys under `train` that stand for several others."""

from typing import Any

from detectron2.data import transforms as T
from omegaconf import DictConfig, OmegaConf

from ..errors import UserError
from ..lazy import calls, plain
from .backbones import use_backbone

_SIZES = range(32, 2**16 + 1)  # the largest JPEG file has 65,535 px a side


def expand_backbone(cfg: DictConfig) -> None:
    if name := cfg.train.backbone:
        use_backbone(cfg.model, name)
        if (cfg.train.init_checkpoint or "").startswith(("hf://", "detectron2://ImageNet")):
            cfg.train.init_checkpoint = ""  # they were for the backbone before
        cfg.train.backbone = None


def expand_masks(cfg: DictConfig) -> None:
    """The plan sees to the other values."""
    if cfg.train.masks is False and OmegaConf.select(cfg, "model.zoom.network.masks"):
        cfg.model.zoom.network.masks = False


def expand_image_size(cfg: DictConfig) -> None:
    """The plan sees to "auto"."""
    if cfg.train.image_size not in (None, "auto"):
        for key, value in image_size_settings(cfg, cfg.train.image_size).items():
            OmegaConf.update(cfg, key, value, merge=False)


def image_size_settings(cfg: DictConfig, size: Any) -> dict[str, Any]:
    """What makes `size` the shorter side at test, with the sizes in training in proportion."""
    if not isinstance(size, int) or size not in _SIZES:
        raise UserError(f"train.image_size must be from {_SIZES[0]} to {_SIZES[-1]}, not {size!r}")
    if "backbone" not in cfg.model:
        raise UserError(
            "train.image_size is for detectors, since zoom sees the full-size image. "
            "model.zoom.network.crop_size sets the size of its crops."
        )
    test, train = _resizes(cfg, "test"), _resizes(cfg, "train")
    if not (test and train):
        raise UserError("train.image_size needs mappers that use ResizeShortestEdge")
    factor = size / size_at_test(cfg)
    settings: dict[str, Any] = {"train.image_size": None}
    for key, step in (test | train).items():
        for name in {"short_edge_length", "max_size"} & set(step):
            old = plain(step[name])
            new = round(old * factor) if isinstance(old, int) else [round(n * factor) for n in old]
            settings[f"{key}.{name}"] = new
    return dict(sorted(settings.items()))


def size_at_test(cfg: DictConfig) -> int:
    """The shorter side of an image at test, or 0 if the mapper does not set one."""
    steps = list(_resizes(cfg, "test").values())
    edges = plain(steps[0].short_edge_length) if steps else 0
    return edges if isinstance(edges, int) else max(edges)


def _resizes(cfg: DictConfig, split: str) -> dict[str, DictConfig]:
    key = f"dataloader.{split}.mapper.augmentations"
    steps = enumerate(OmegaConf.select(cfg, key) or [])
    return {f"{key}.{k}": step for k, step in steps if calls(step, T.ResizeShortestEdge)}
