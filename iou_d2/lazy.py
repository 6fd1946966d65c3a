"""Reading and building LazyConfig trees."""

import functools
import re
from collections.abc import Iterator
from typing import Any

import torch
from detectron2.config import instantiate
from detectron2.layers import ShapeSpec
from detectron2.utils.registry import locate
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from .errors import UserError


def target_of(node: Any) -> Any:
    """What a lazy call will call, however the config holds it; otherwise None."""
    target = node.get("_target_") if isinstance(node, DictConfig | dict) else None
    try:
        return locate(target) if isinstance(target, str) else instantiate(plain(target))
    except (ImportError, AttributeError) as error:
        raise UserError(f"the config calls {target}, which cannot be imported") from error


def calls(node: Any, base: type) -> bool:
    """Whether the node builds `base` or a subclass."""
    return isinstance(target := target_of(node), type) and issubclass(target, base)


def name_of(node: Any) -> str:
    return getattr(target := target_of(node), "__name__", str(target))


def slots_of(model: DictConfig) -> DictConfig:
    """The node that holds the methods' slots: an R-CNN's ROI heads, or else the model itself."""
    return model.get("roi_heads", model)


def as_literal(text: str) -> str:
    """Escapes text that OmegaConf would take for a reference to another key."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def plain(node: Any) -> Any:
    """Built-in containers, with references resolved."""
    return OmegaConf.to_container(node, resolve=True) if OmegaConf.is_config(node) else node


def branches(tree: Any, prefix: str = "") -> Iterator[tuple[str, dict]]:
    """(dotted key and a dot, dict) through built-in containers, outermost first."""
    if isinstance(tree, dict):
        yield prefix, tree
    items = (
        tree.items()
        if isinstance(tree, dict)
        else enumerate(tree if isinstance(tree, list) else [])
    )
    for key, value in items:
        yield from branches(value, f"{prefix}{key}.")


def leaves(tree: Any) -> Iterator[tuple[str, Any]]:
    """(dotted key, value) through built-in containers. A list without dicts is one value."""
    for prefix, branch in branches(tree):
        for key, value in branch.items():
            if next(branches(value), None) is None:
                yield f"{prefix}{key}", value


def differences(before: dict, after: dict) -> list[str]:
    """A line for each key whose value differs."""
    old, new = dict(leaves(before)), dict(leaves(after))
    keys = sorted(key for key in old.keys() | new.keys() if old.get(key) != new.get(key))
    return [f"{key}: {old.get(key)!s:.200} -> {new.get(key)!s:.200}" for key in keys]


def build(cfg: DictConfig, key: str, **arguments: Any) -> Any:
    """Instantiates `cfg[key]`, from built-in containers, with more `arguments` by dotted key."""
    try:
        tree = plain(OmegaConf.select(cfg, key))
        for dotted, value in arguments.items():
            *parents, name = dotted.split(".")
            functools.reduce(dict.__getitem__, parents, tree)[name] = value
        return instantiate(tree)
    except (ValueError, TypeError, LookupError, AssertionError, OmegaConfBaseException) as error:
        cause = error if isinstance(error, ValueError) else repr(error)
        raise UserError(f"cannot build `{key}` from the config: {cause}") from error


def timm_backbones(node: DictConfig) -> list[str]:
    """The dotted key of each, and a dot."""
    return [
        key
        for key, branch in branches(plain(node))
        if "TimmBackbone" in str(branch.get("_target_"))
    ]


def without_downloads(node: DictConfig) -> dict[str, bool]:
    """Arguments for :func:`build` that keep each timm backbone from fetching its weights."""
    return {f"{key}pretrained": False for key in timm_backbones(node)}


def output_shapes(model: DictConfig) -> dict[str, ShapeSpec]:
    """The backbone's levels, finest first. Only a built one can tell."""
    with torch.random.fork_rng([]):
        shapes = build(model, "backbone", **without_downloads(model.backbone)).output_shape()
    return dict(sorted(shapes.items(), key=lambda item: item[1].stride))
