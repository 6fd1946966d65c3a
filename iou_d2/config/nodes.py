"""Reading LazyConfig trees."""

from collections.abc import Iterator
from typing import Any

from detectron2.config import instantiate
from detectron2.utils.registry import locate
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ..errors import UserError


def target_of(node: Any) -> Any:
    """What a lazy call will call, whether it is held as an object or by name; otherwise None."""
    target = node.get("_target_") if isinstance(node, DictConfig) else None
    try:
        return locate(target) if isinstance(target, str) else target
    except (ImportError, AttributeError) as error:
        raise UserError(f"the config calls {target}, which cannot be imported") from error


def slots_of(model: DictConfig) -> DictConfig:
    """The node that holds the methods' slots: an R-CNN's ROI heads, or RetinaNet itself."""
    return model.get("roi_heads", model)


def as_literal(text: str) -> str:
    """Escapes text that OmegaConf would take for a reference to another key."""
    return text.replace("${", "\\${")


def plain(node: Any) -> Any:
    """Built-in containers, with references resolved."""
    return OmegaConf.to_container(node, resolve=True) if OmegaConf.is_config(node) else node


def leaves(tree: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """(dotted key, value) through built-in containers. A list without dicts is one value."""
    if isinstance(tree, list) and any(isinstance(item, dict) for item in tree):
        tree = dict(enumerate(tree))
    if not isinstance(tree, dict):
        yield prefix.removesuffix("."), tree
        return
    for key, value in tree.items():
        yield from leaves(value, f"{prefix}{key}.")


def differences(before: dict, after: dict) -> list[str]:
    """A line for each key whose value differs."""
    old, new = dict(leaves(before)), dict(leaves(after))
    keys = sorted(key for key in old.keys() | new.keys() if old.get(key) != new.get(key))
    return [f"{key}: {old.get(key)} -> {new.get(key)}" for key in keys]


def build(cfg: DictConfig, key: str, **arguments: Any) -> Any:
    """Instantiates `cfg[key]`, from built-in containers, with more `arguments` by dotted key."""
    try:
        tree = plain(OmegaConf.select(cfg, key))
        for dotted, value in arguments.items():
            *parents, name = dotted.split(".")
            node = tree
            for parent in parents:
                node = node[parent]
            node[name] = value
        return instantiate(tree)
    except (ValueError, TypeError, LookupError, AssertionError, OmegaConfBaseException) as error:
        cause = error if isinstance(error, ValueError) else repr(error)
        raise UserError(f"cannot build `{key}` from the config: {cause}") from error
