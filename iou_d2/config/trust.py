"""Keeps a run's config from running code other than ours, Detectron2's and PyTorch's layers.

Each foreign part becomes a call of :func:`refuse`, and keeps its arguments for the references to
them. So a part that is never built does no harm, and one that is built says what it is.
"""

import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import Any, NoReturn
from urllib.parse import quote, unquote

import torch
from detectron2 import data as d2_data
from detectron2 import modeling as d2
from detectron2.data import transforms
from detectron2.evaluation import COCOEvaluator
from detectron2.layers import ShapeSpec
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.modeling.matcher import Matcher
from detectron2.solver import get_default_optimizer_params
from detectron2.utils.registry import locate
from fvcore.common.param_scheduler import ParamScheduler
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ..errors import UserError, listing
from ..lazy import branches, plain
from ..modeling import TimmBackbone, with_balance, with_slots

_REFUSE = f"{__name__}.refuse"
_PACKAGES = ("builtins", "detectron2", "fvcore", "iou_d2", "torch")
# Subclasses of these are known if they are defined in or below one of these modules.
_BASES = (
    torch.nn.Module,
    torch.optim.Optimizer,
    torch.utils.data.Sampler,
    transforms.Augmentation,
    transforms.Transform,
    ParamScheduler,
)
_HOMES = (
    "detectron2.data",
    "detectron2.layers",
    "detectron2.modeling",
    "detectron2.solver",
    "fvcore.common.param_scheduler",
    "fvcore.transforms",
    "iou_d2.config",
    "iou_d2.inference",
    "iou_d2.modeling",
    "torch.nn.modules",
    "torch.optim",
)
# Its classes build whatever an MMDetection config names.
_NOT_A_HOME = "detectron2.modeling.mmdet_wrapper"
_STOCK = (
    dict,
    ShapeSpec,
    Matcher,
    Box2BoxTransform,
    d2.ResNet.make_default_stages,
    d2.ResNet.make_stage,
    d2.build_backbone,
    d2.build_box_head,
    d2_data.DatasetMapper,
    get_default_optimizer_params,
)
_YACS_CALLS = ("as_yacs", "yacs_optimizer", "yacs_resnet")
# Known unless this argument is set. Through the first three, proposals are unpickled.
_KNOWN_WITHOUT = {
    d2_data.get_detection_dataset_dicts: "proposal_files",
    d2_data.build_detection_train_loader: "cfg",
    d2_data.build_detection_test_loader: "cfg",
    COCOEvaluator: "output_dir",
}
_TAKE_NAMES = (locate, with_slots, with_balance, TimmBackbone)
_TIMM_SOURCES = {"checkpoint_path", "pretrained_cfg", "pretrained_cfg_overlay", "cache_dir"}

# ${name:...}, or a reference within a reference, which could spell one.
_RESOLVER = r"\$\{[^}]*(:|\$\{)"
_UNESCAPED_RESOLVER = re.compile(r"(?<!\\)(\\\\)*" + _RESOLVER)
# The keys that hold names of files and classes, which may be any text, and our references to them.
_FREE_TEXT = re.compile(
    r"(data|catalog)\..*|train\.(output_dir|init_checkpoint)"
    r"|dataloader\.((train|test)\.dataset\.data|(evaluator|train\.sampler)\.dataset)"
)


def refuse(*, foreign: str, **_: Any) -> NoReturn:
    raise refusal([unquote(foreign)])


def refusal(parts: list[str]) -> UserError:
    shown = (part if part.isprintable() else ascii(part) for part in parts)
    return UserError(
        f"it would run or fetch what is not part of iou_d2 or Detectron2:{listing(shown)}\n"
        "If you trust where the run came from, give --trust or trust=True."
    )


def foreign(name: str) -> dict[str, str]:
    """What stands in a config for something that must not run."""
    # Quoted, as the name may itself be a resolver.
    return {"_target_": _REFUSE, "foreign": quote(name, errors="replace")}


def foreign_parts(tree: Any, prefix: str = "") -> list[str]:
    return [
        f"{key.removesuffix('.')}: {_name_of(node)}"
        for key, node in branches(tree, prefix)
        if node.get("_target_") == _REFUSE
    ]


def _name_of(stand_in: dict) -> str:
    return unquote(str(stand_in.get("foreign")))


def without_resolvers(text: str) -> str | dict[str, str]:
    return foreign(text) if _UNESCAPED_RESOLVER.search(text) else text


def disarmed(cfg: DictConfig) -> DictConfig:
    """Uses up `cfg`, which has no resolvers, to give one without foreign parts."""
    tree: Any = OmegaConf.to_container(cfg)
    # These two are set later, from the checkpoint and the folder's name, so assume the worst.
    for key in ("data.classes", "train.output_dir"):
        OmegaConf.update(cfg, key, r"\${any:text}", merge=False)
    for holder, key, text in list(_unsafe_references(tree, cfg, "")):
        holder[key] = foreign(text)
    if (name := OmegaConf.select(cfg, "train.backbone")) and not is_timm_model(name):
        raise refusal([f"train.backbone: {name}"])
    # Innermost first, so that a call can see whether its arguments were refused.
    for _, node in reversed(list(branches(tree))):
        if "_target_" in node and (name := _foreign_call(node)):
            node.update(foreign(name))
    return OmegaConf.create(tree, flags={"allow_objects": True})


def texts_in(value: Any) -> Iterator[str]:
    """Every string in nested containers, keys included."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.items() if isinstance(value, dict) else value:
            yield from texts_in(item)


def is_timm_model(name: Any) -> bool:
    """As opposed to an address or a folder."""
    import timm

    return _is_word(name) and timm.is_model(name)


def _unsafe_references(raw: Any, node: Any, prefix: str) -> Iterator[tuple[Any, Any, str]]:
    """References that lead nowhere yet, or to text that would call a resolver if it were copied."""
    for key, value in raw.items() if isinstance(raw, dict) else enumerate(raw):
        if isinstance(value, dict | list):
            yield from _unsafe_references(value, node[key], f"{prefix}{key}.")
        elif (
            isinstance(value, str) and "${" in value and not _FREE_TEXT.fullmatch(f"{prefix}{key}")
        ):
            is_safe = False
            with suppress(OmegaConfBaseException):
                is_safe = not re.search(_RESOLVER, str(plain(node[key])))
            if not is_safe:
                yield raw, key, value


def _foreign_call(node: dict) -> str | None:
    """What makes this lazy call foreign, if anything. Names must be written out to count."""
    name = node["_target_"]
    if name == _REFUSE:
        return None
    if isinstance(name, dict):
        inner = [_name_of(x) for _, x in branches(name) if x.get("_target_") == _REFUSE]
        is_ours = not inner and imported(name.get("_target_")) is with_slots
        return None if is_ours else ", ".join(inner) or "a computed target"
    if name == "iou_d2.config.unpickle":
        return f"{node.get('name', 'code')}, which is pickled in the config"
    # A file cannot hold an object, so one that is here came from the program.
    target = name if callable(name) else imported(name)
    if target is locate:
        return None if _is_plain_part(imported(node.get("name"))) else str(node.get("name"))
    if target is with_slots and not _is_plain_part(imported(node.get("ours"))):
        return str(node.get("ours"))
    if target is with_slots or target is with_balance:
        return None  # the class that they are given can only have come from `locate`
    if target is TimmBackbone:
        return _foreign_backbone(node)
    for call, argument in _KNOWN_WITHOUT.items():
        if target is call:
            return None if node.get(argument) is None else f"{name} with `{argument}`"
    return None if callable(name) or _is_plain_part(target) else str(name)


def _foreign_backbone(node: dict) -> str | None:
    if not _is_word(node.get("name")):
        return f"the backbone {node.get('name')}"
    options = node.get("options") or {}
    if any(x in _TIMM_SOURCES or not _is_word(x) for x in texts_in(options)):
        return f"timm's options {options}"
    return None


def _is_word(text: Any) -> bool:
    """No address, path or reference is one."""
    return isinstance(text, str) and re.fullmatch(r"[\w.-]*", text) is not None


def _is_plain_part(target: Any) -> bool:
    """Known, and safe to call with any arguments."""
    if not callable(target) or any(target is x for x in _TAKE_NAMES):
        return False
    if any(target is x for x in (*_STOCK, *_our_parts())):
        return True
    home = f"{getattr(target, '__module__', '')}."
    if not isinstance(target, type):
        return home.startswith("iou_d2.config.") and getattr(target, "__name__", "") in _YACS_CALLS
    at_home = home.startswith(tuple(f"{x}." for x in _HOMES)) and not home.startswith(_NOT_A_HOME)
    return at_home and issubclass(target, _BASES)


@cache
def _our_parts() -> list[Any]:
    names = ("data", "evaluation", "modeling", "solver")
    packages = [import_module(f"iou_d2.{name}") for name in names]
    return [getattr(package, name) for package in packages for name in package.__all__]


def imported(name: Any, packages: tuple[str, ...] = _PACKAGES) -> Any:
    """What a dotted name stands for among the modules that are already imported, or else None."""
    if not isinstance(name, str) or name.partition(".")[0] not in packages:
        return None
    _our_parts()
    if name.startswith("iou_d2.inference."):
        import_module("iou_d2.inference")
    parts = name.split(".")
    # PyTorch deletes some submodules from their packages, so look for the longest one by name.
    depth = next((k for k in range(len(parts), 0, -1) if ".".join(parts[:k]) in sys.modules), 1)
    found = sys.modules.get(".".join(parts[:depth]))
    for part in parts[depth:]:
        # `getattr` on a module may import.
        is_class = isinstance(found, type)
        found = getattr(found, part, None) if is_class else getattr(found, "__dict__", {}).get(part)
    return found
