"""`key=value` overrides that refuse unknown keys, and take paths as they are typed."""

import ast
import inspect
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import yaml
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ..errors import UserError, nearest
from ..lazy import as_literal, leaves, target_of

_WORDS = {"true": True, "false": False, "none": None, "null": None}
# The plan checks these.
_ANY_TYPE = (
    "train.ema",
    "train.epochs",
    "train.image_size",
    "train.symmetries",
    "model.freeze_detector",
)
_PATHS = ("data.path", "_json", "_root", "_dir", "_checkpoint")


def split_pairs(words: Iterable[str]) -> tuple[dict[str, str], list[str]]:
    """Detectron2's "KEY", "VALUE" pairs, and the other words. "KEY=VALUE" is such a pair too."""
    pairs, others, remaining = {}, [], iter(words)
    for word in remaining:
        key, equals, value = word.partition("=")
        if not re.fullmatch(r"[A-Z][A-Z0-9_.]+", key):
            others.append(word)
        elif equals or (value := next(remaining, None)) is not None:  # type: ignore[assignment]
            pairs[key] = value
        else:
            raise UserError(f"{key} has no value")
    return pairs, others


def apply_overrides(cfg: DictConfig, overrides: Iterable[str]) -> None:
    """Also lists their keys in `cfg.overridden`, so that the plan leaves them alone."""
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise UserError(
                f"{override!r} is not key=value. If it is part of a path with a space, put that "
                "whole override in quotes for the shell."
            )
        dotted = key.replace("[", ".").replace("]", "")
        node, name = _locate(cfg, dotted)
        cfg.overridden = sorted({*cfg.get("overridden", ()), dotted})
        try:
            node[name] = _parse(key, text, _child(node, name))
            _child(node, name)  # follows a reference, if the value is one
        except OmegaConfBaseException as error:
            raise UserError(f"{override}: {str(error).splitlines()[0]}") from error


def _child(node: Any, name: str | int) -> Any:
    return node[name] if isinstance(name, int) else node.get(name)


def _locate(cfg: DictConfig, key: str) -> tuple[Any, Any]:
    """The container that holds `key`, and the last part of the key."""
    node: Any = cfg
    parts = key.split(".")
    for depth, part in enumerate(parts):
        names = _names(node)
        if part not in names:
            here = [".".join([*parts[:depth], name, *parts[depth + 1 :]]) for name in names]
            everywhere = (name for name, _ in leaves(OmegaConf.to_container(cfg)))
            if node is None:
                hint = f" {'.'.join(parts[:depth])} is not set: add its method with --methods."
            else:
                hint = nearest(key, [*everywhere, *(here if part == parts[-1] else [])])
            raise UserError(f"the config has no key {key}.{hint}")
        name = int(part) if isinstance(node, ListConfig) else part
        if depth + 1 < len(parts):
            node = _child(node, name)
    return node, name


def _names(node: Any) -> list[str]:
    """The keys that a node has, and the further arguments that its lazy call accepts."""
    if isinstance(node, ListConfig):
        return [str(index) for index in range(len(node))]
    if not isinstance(node, DictConfig):
        return []
    names, calls = [str(key) for key in node], []
    for target in (target_of(node), node.get("build")):  # `with_balance` passes the rest to `build`
        if isinstance(target, type):
            calls += [vars(base).get("__init__") for base in target.__mro__]
        else:
            calls.append(target)
    for call in filter(inspect.isroutine, calls):
        parameters = inspect.signature(call).parameters.values()
        names += [
            parameter.name
            for parameter in parameters
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        ]
        if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters):
            break
    return names


def _parse(key: str, text: str, current: Any) -> Any:
    quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    if quoted:
        return as_literal(text[1:-1])
    if key.endswith(_PATHS):
        return "" if text in ("None", "null") else as_literal(text)
    value = _literal(text)
    if isinstance(value, str) and value.startswith("${"):
        return value
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if key in _ANY_TYPE:
        return value
    if isinstance(current, bool):
        if key.startswith("train.amp.") and value in ("auto", None):
            return value
        wanted, fits = "True or False", value in (True, False)
    elif isinstance(current, int | float):
        # Counts cannot be fractions. Elsewhere, whole defaults may stand for real numbers.
        counts = (
            isinstance(current, int)
            and key.startswith(("train.", "dataloader."))
            and "clip" not in key
        )
        wanted = "a whole number" if counts else "a number"
        fits = isinstance(value, int) if counts and is_number else is_number
        fits |= not counts and (value is None or isinstance(value, list))
    elif isinstance(current, ListConfig):
        if is_number or (isinstance(value, str) and key.endswith(".names")):
            value = [value]
        wanted, fits = "a list such as [1,2]", isinstance(value, list)
    elif isinstance(current, DictConfig):
        wanted, fits = "None, or its keys set one by one", value is None
    else:
        return value
    if not fits:
        raise UserError(f"{key} takes {wanted}, not {text!r}")
    return value


def _literal(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    with suppress(ValueError, SyntaxError):
        value = ast.literal_eval(text)
        return list(value) if isinstance(value, tuple) else value
    if text.startswith("["):  # bare words, as in [p2,p3]
        with suppress(yaml.YAMLError):
            return yaml.safe_load(text)
    return text
