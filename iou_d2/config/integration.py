"""One line that gives a user's own config our methods."""

import inspect
from collections.abc import Iterable
from typing import Any

from detectron2.config import CfgNode, get_cfg
from detectron2.modeling import META_ARCH_REGISTRY
from omegaconf import DictConfig, OmegaConf
from torch import nn

from ..errors import UserError
from ..lazy import build
from ..methods import METHODS, apply_methods
from ..methods.adapters import adopt_model
from ..methods.registry import parse
from .overrides import apply_overrides
from .yacs import add_our_keys, model_from_yacs

_SECTIONS = ("model", "dataloader", "optimizer", "lr_multiplier", "train")


def add_methods(cfg: CfgNode | DictConfig, methods: str | Iterable[str] = "") -> None:
    """Edits `cfg` in place, for methods given as in `--methods`.

    `cfg` is a YACS config, a whole LazyConfig, or a LazyConfig's `model`. In a config file, the
    sections beside that `model` are edited with it. With no methods, a YACS config only gets the
    keys that loading a dumped one needs.
    """
    if isinstance(cfg, CfgNode):
        _add_to_yacs(cfg, methods)
    elif "_target_" not in cfg:
        adopt_model(cfg.model)
        apply_methods(cfg, methods)
    else:
        caller = inspect.stack(0)[1].frame.f_globals
        beside = caller if caller.get("model") is cfg and "__name__" not in caller else {}
        sections = {"model": cfg} | {x: beside[x] for x in _SECTIONS if x in beside}
        # A `model` inside a whole config has its sections beside it there.
        root: Any = cfg._get_root()
        if not beside and root is not cfg and root.get("model") is cfg:
            return add_methods(root, methods)
        edited = DictConfig(sections, flags={"allow_objects": True})
        add_methods(edited, methods)
        for name, section in sections.items():
            for key in list(section):
                del section[key]
            section.update(OmegaConf.to_container(edited[name]))  # type: ignore[arg-type]
    return None


def _add_to_yacs(cfg: CfgNode, methods: str | Iterable[str]) -> None:
    typed, was_frozen = parse(methods), cfg.is_frozen()
    if typed and get_cfg().MODEL == cfg.MODEL:
        raise UserError("call add_methods after merge_from_file, which would undo it")
    cfg.defrost()
    ours = add_our_keys(cfg)
    earlier = parse(ours.METHODS)
    ours.METHODS = ",".join(x + (f":{n}" if n else "") for x, n in (earlier | typed).items())
    if typed and cfg.MODEL.META_ARCHITECTURE != "IoUDetector":
        ours.META_ARCHITECTURE, cfg.MODEL.META_ARCHITECTURE = (
            cfg.MODEL.META_ARCHITECTURE,
            "IoUDetector",
        )
    for name in typed.keys() - earlier.keys():
        cfg.merge_from_list([x for pair in METHODS[name].yacs.items() for x in pair])
    if was_frozen:
        cfg.freeze()


@META_ARCH_REGISTRY.register()
def IoUDetector(cfg: CfgNode) -> nn.Module:
    """The model of MODEL.IOU_D2.META_ARCHITECTURE, with the methods and overrides beside that."""
    lazy = model_from_yacs(cfg)
    apply_methods(lazy, cfg.MODEL.IOU_D2.METHODS)
    apply_overrides(lazy, cfg.MODEL.IOU_D2.OVERRIDES)
    return build(lazy, "model")
