"""One line that gives a user's own config our methods."""

import logging
from collections.abc import Iterable
from typing import Any

from detectron2.config import CfgNode, get_cfg
from detectron2.modeling import META_ARCH_REGISTRY
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError
from torch import nn

from ..errors import UserError
from ..lazy import build
from ..methods import METHODS, apply_methods
from ..methods.adapters import adopt_model
from ..methods.registry import parse
from .overrides import apply_overrides
from .yacs import add_our_keys, model_from_yacs

logger = logging.getLogger(__name__)

_SECTIONS = ("dataloader", "optimizer", "lr_multiplier", "train")


def add_methods(
    cfg: CfgNode | DictConfig, methods: str | Iterable[str] = "", **sections: DictConfig | dict
) -> None:
    """Edits `cfg` in place, for methods given as in `--methods`.

    Args:
        cfg: a YACS config, a whole LazyConfig, or a LazyConfig's `model`. With no methods, a YACS
            config only gets the keys that loading a dumped one needs.
        sections: with a `model`, the `dataloader`, `optimizer`, `lr_multiplier` and `train` to edit
            with it. The default is those of the config that holds the model, if one does.
    """
    if unknown := sections.keys() - set(_SECTIONS):
        raise UserError(f"add_methods takes the sections {_SECTIONS}, not {unknown.pop()}")
    if isinstance(cfg, CfgNode):
        _add_to_yacs(cfg, methods)
    elif "_target_" in cfg:
        _add_to_sections(_sections_beside(cfg) | sections | {"model": cfg}, methods)
    else:
        adopt_model(cfg.model)
        apply_methods(cfg, methods)


def _sections_beside(model: DictConfig) -> dict[str, Any]:
    try:
        whole = OmegaConf.select(model, "..")
    except ConfigKeyError:  # it stands alone
        return {}
    is_whole = isinstance(whole, DictConfig) and whole.get("model") is model
    return dict(whole.items_ex(resolve=False)) if is_whole else {}


def _add_to_sections(sections: dict[str, Any], methods: str | Iterable[str]) -> None:
    """Each stays the same object, since a config file's variables refer to it."""
    if "freeze" in (typed := parse(methods)) and not sections.keys() >= set(_SECTIONS[1:]):
        logger.warning(
            "freeze keeps the config's own schedule. For its short one, also give add_methods "
            f"{', '.join(f'{name}=' for name in _SECTIONS)}."
        )
    edited = DictConfig(sections, flags={"allow_objects": True})
    try:
        add_methods(edited, _words(typed))
    except ConfigAttributeError as error:
        if error.full_key not in _SECTIONS:
            raise
        raise UserError(f"these methods need add_methods(..., {error.full_key}=...)") from error
    for name in sections.keys() & {"model", *_SECTIONS}:
        section = sections[name]
        for key in list(section):
            del section[key]
        section.update(OmegaConf.to_container(edited[name]))


def _words(methods: dict[str, int | None]) -> list[str]:
    return [f"{name}:{number}" if number else name for name, number in methods.items()]


def _add_to_yacs(cfg: CfgNode, methods: str | Iterable[str]) -> None:
    typed, was_frozen = parse(methods), cfg.is_frozen()
    if typed and get_cfg().MODEL == cfg.MODEL:
        raise UserError("call add_methods after merge_from_file, which would undo it")
    cfg.defrost()
    ours = add_our_keys(cfg)
    earlier = parse(ours.METHODS)
    ours.METHODS = ",".join(_words(earlier | typed))
    if typed and cfg.MODEL.META_ARCHITECTURE != "IoUDetector":
        ours.META_ARCHITECTURE = cfg.MODEL.META_ARCHITECTURE
        cfg.MODEL.META_ARCHITECTURE = "IoUDetector"
    for name in typed.keys() - earlier.keys():
        cfg.merge_from_list([word for pair in METHODS[name].yacs.items() for word in pair])
    if was_frozen:
        cfg.freeze()


@META_ARCH_REGISTRY.register()
def IoUDetector(cfg: CfgNode) -> nn.Module:
    """The model of MODEL.IOU_D2.META_ARCHITECTURE, with the methods and overrides beside that."""
    lazy = model_from_yacs(cfg)
    apply_methods(lazy, cfg.MODEL.IOU_D2.METHODS)
    apply_overrides(lazy, cfg.MODEL.IOU_D2.OVERRIDES)
    return build(lazy, "model")
