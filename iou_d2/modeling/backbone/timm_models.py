"""Creates a timm model that gives chosen feature maps for images of any size."""

import inspect
import logging
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ...errors import UserError
from .timm_weights import Origin, location_of, published

logger = logging.getLogger(__name__)

# A pyramid halves at each level, so a ViT's patches, such as DINOv2's 14 px, are resampled to this.
_PATCH_SIZE = 16
# Detectors pad their images to a multiple of this.
USUAL_MULTIPLE = 32
# timm drops a file's classifier only if it believes that there is one.
_WITH_A_CLASSIFIER = {"num_classes": 1000}


def feature_options(name: str, maps: Sequence[str], given: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `timm.create_model`, except for the weights."""
    options = {"features_only": True} | given
    if published(name).fixed_input_size and "strict_img_size" not in given:
        options = _for_any_size(name, given) | options
    if list(maps) == ["last_feat"]:
        return {"out_indices": [-1]} | options
    strides = [stage["reduction"] for stage in _outline(name, options).feature_info.info]
    levels = {f"res{stride.bit_length() - 1}": index for index, stride in enumerate(strides)}
    if missing := [wanted for wanted in maps if wanted not in levels]:
        raise UserError(f"{name} has no map {missing[0]}, only {', '.join(levels)}")
    return {"out_indices": [levels[wanted] for wanted in maps]} | options


def _for_any_size(name: str, given: dict[str, Any]) -> dict[str, Any]:
    model = _outline(name, given)
    constructors = [
        vars(base)["__init__"] for base in type(model).__mro__ if "__init__" in vars(base)
    ]
    if not any("dynamic_img_size" in inspect.signature(x).parameters for x in constructors):
        return {}
    patch = getattr(getattr(model, "patch_embed", None), "patch_size", [_PATCH_SIZE])[0]
    if patch.bit_count() == 1:
        return {"dynamic_img_size": True}
    # With as many patches as it was trained on, its position embedding loads as it is.
    side = published(name).input_size[1] // patch * _PATCH_SIZE
    return {"dynamic_img_size": True, "patch_size": _PATCH_SIZE, "img_size": side}


class _Uninitialised(TorchFunctionMode):
    """Skips in-place changes of weights. The meta device would import PyTorch's slow compiler."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        target = args[0] if args else kwargs.get("tensor")
        name = getattr(func, "__name__", "")
        if isinstance(target, torch.nn.Parameter) and name.endswith("_") and name[0] != "_":
            return target
        return func(*args, **kwargs)


def _outline(name: str, options: dict[str, Any]) -> Any:
    """The model with weights that were never written, and so take no time or memory."""
    with torch.random.fork_rng([]), _Uninitialised():
        return _created(name, {k: v for k, v in options.items() if k != "checkpoint_path"})


def _created(name: str, options: dict[str, Any]) -> Any:
    import timm

    try:
        return timm.create_model(name, **options)
    except (
        Exception
    ) as error:  # each family has its own checks, and damaged files fail in many ways
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        raise UserError(f"timm cannot make a backbone of {name}: {cause:.300}") from error


def create(name: str, options: dict[str, Any], init_checkpoint: str, origin: Origin | None) -> Any:
    """With random weights if there is no `origin`."""
    if origin is None:
        return _created(name, options)
    overlay = options.get("pretrained_cfg_overlay", {})
    if "file" not in overlay:
        overlay = location_of(name, init_checkpoint, options.get("cache_dir")) | overlay
    if not init_checkpoint:
        model = _created(name, options | {"pretrained": True, "pretrained_cfg_overlay": overlay})
    else:
        options = options | {"pretrained_cfg_overlay": _WITH_A_CLASSIFIER | overlay}
        model = _loaded_whole(name, options, init_checkpoint)
    _announce(origin)
    return model


def _loaded_whole(name: str, options: dict[str, Any], source: str) -> Any:
    """timm lets a file lack any weights. Those are the ones that keep their random start."""
    with torch.random.fork_rng([]):
        start = dict(_created(name, options).named_parameters())
    try:
        model = _created(name, options | {"pretrained": True})
    except UserError as error:
        raise UserError(f"cannot load {source}: {error}") from error
    for key, weight in model.named_parameters():
        if weight.min() < weight.max() and torch.equal(weight, start[key]):
            raise UserError(f"{source} does not hold the weights of {name}: it lacks {key}")
    return model


@cache
def _announce(origin: Origin) -> None:
    logger.info(f"Starting from the weights {origin.name}, whose licence tag is {origin.licence}")


def size_multiple(name: str, model: Any, channels_last: bool) -> int:
    """What an image's sides must be multiples of, for maps that match their strides."""
    trained_side, strides = model.pretrained_cfg["input_size"][1], model.feature_info.reduction()
    # Attention in windows, as in MaxViT, wants whole windows even at the deepest map.
    trials = {
        USUAL_MULTIPLE: (64, 96),
        64: (64, 128),
        trained_side: (trained_side, 2 * trained_side),
    }
    for multiple, (height, width) in trials.items():
        try:
            with torch.no_grad():
                maps = model(torch.zeros(1, 3, height, width))
        except (RuntimeError, AssertionError, ValueError):
            continue
        for found, stride in zip(maps, strides, strict=True):
            size = found.shape[1:3] if channels_last else found.shape[2:]
            if size != (height // stride, width // stride):
                raise UserError(
                    f"{name} cannot be a backbone: a {height}x{width} image gives a map of "
                    f"{'x'.join(map(str, size))} at stride {stride}, so its maps do not line up"
                )
        return multiple
    raise UserError(
        f"{name} cannot be a backbone: it takes only images of the size that it was made for, "
        f"{trained_side} px, and a detector's vary"
    )
