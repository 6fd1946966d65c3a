"""Writes our weight files, and reads those of every supported format without running their code."""

import pickle
import re
import zipfile
from collections import OrderedDict
from copy import copy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from detectron2.utils.file_io import PathManager
from torch import Tensor

from ..data.dataset import Category
from ..downloads import hub_file
from ..errors import UserError
from ..files import replacing
from .migrations import rename_tensors

FORMAT_VERSION = 2

# A LazyConfig run leaves these in its optimiser's state, for a setting such as AdamW's betas.
_CONFIG_TYPES = [
    "omegaconf.listconfig.ListConfig",
    "omegaconf.dictconfig.DictConfig",
    "omegaconf.nodes.AnyNode",
    "omegaconf.base.ContainerMetadata",
    "omegaconf.base.Metadata",
    "collections.defaultdict",
    "typing.Any",
    "builtins.list",
    "builtins.dict",
    "builtins.int",
]


@dataclass
class Weights:
    """A file's tensors, and what our own checkpoints hold besides."""

    source: str
    tensors: dict[str, Tensor]
    # How the names must be matched: as they are, by Detectron2's suffix rules, or by those after
    # its renaming from Caffe2. "torchvision" is a bare ResNet, with Detectron2's names.
    naming: Literal["detectron2", "suffixes", "caffe2", "torchvision"] = "detectron2"
    classes: list[Category] | None = None
    trained_with: dict[str, Any] = field(default_factory=dict)
    training: dict[str, Any] | None = None  # what resuming needs
    ap: float = 0.0  # of a best checkpoint
    scored_on: str = ""  # the fingerprint of the data that gave `ap`


def read_weights(source: str) -> Weights:
    """`source` is a path, a URL, detectron2://... or hf://owner/name."""
    path = _local_path(source)
    try:
        content = _load(path)
    except Exception as error:  # damaged files fail in many ways
        forbidden = re.search(r"GLOBAL (\S+)", str(error))
        cause = (
            f"loading it would run {forbidden[1]}"
            if forbidden
            else "it is damaged, or no checkpoint"
        )
        raise UserError(f"cannot load {source}: {cause}") from error
    if not isinstance(content, dict):
        raise UserError(f"cannot load {source}: it holds no named weights")
    if content.get("format_version", 0) > FORMAT_VERSION:
        raise UserError(
            f"{source} has format version {content['format_version']} and needs a newer iou_d2"
        )

    named = next((content[k] for k in ("model", "blobs", "state_dict") if k in content), content)
    tensors = {
        name.removeprefix("module."): torch.as_tensor(value)
        for name, value in (named.items() if isinstance(named, dict) else [])
        if isinstance(value, Tensor | np.ndarray) and not name.endswith("_momentum")
    }
    rename_tensors(tensors)
    if "layer1.0.conv1.weight" in tensors:
        return Weights(source, dict(map(_from_torchvision, tensors.items())), "torchvision")
    if "conv1_w" in tensors:
        return Weights(source, tensors, "caffe2")
    if content.get("matching_heuristics"):
        return Weights(source, tensors, "suffixes")
    ours = {
        key: content[key]
        for key in ("classes", "trained_with", "training", "ap", "scored_on")
        if key in content
    }
    return Weights(source, tensors, **(ours if "format_version" in content else {}))


def write_weights(path: Path, weights: Weights, keep_earlier: bool = False) -> None:
    """Holds only tensors and built-in types. Detectron2 reads `model` from it as it is."""
    tensors = copy(weights.tensors)  # with a state dict's record of its layers' versions
    tensors.update({name: tensor.cpu().contiguous() for name, tensor in tensors.items()})
    content = {
        "format_version": FORMAT_VERSION,
        "model": tensors,
        "classes": weights.classes,
        "trained_with": weights.trained_with,
    }
    if weights.training is not None:
        content["training"] = weights.training
    else:
        content |= {"ap": weights.ap, "scored_on": weights.scored_on}
    with replacing(path, keep_earlier) as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:  # PyTorch's archive writer hides the cause behind its own
            raise error.__context__ or error from None


def _local_path(source: str) -> Path:
    advice = "train.init_checkpoint also takes a local file."
    try:
        if source.startswith("hf://"):
            return hub_file(source.removeprefix("hf://"), "model.safetensors")
        if "://" in source:
            return Path(PathManager.get_local_path(source))
    except UserError as error:
        raise UserError(f"{error}. {advice}") from error
    except Exception as error:  # each client has errors of its own
        raise UserError(f"cannot download {source} ({type(error).__name__}). {advice}") from error
    if not Path(source).is_file():
        hint = (
            f" For a model on huggingface.co, write hf://{source}."
            if source.startswith("timm/")
            else ""
        )
        raise UserError(f"there is no checkpoint file {source}.{hint}")
    return Path(source)


def _load(path: Path) -> Any:
    if path.suffix == ".safetensors":
        from safetensors.torch import load_file

        return load_file(path)
    if path.suffix == ".pkl":
        with path.open("rb") as file:
            return _ArrayUnpickler(file, encoding="latin1").load()
    if zipfile.is_zipfile(path):  # PyTorch writes checksums, but does not check them
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():
                raise zipfile.BadZipFile
    # Detectron2's hooks leave NumPy scalars in their checkpoints.
    scalar = np.float64().__reduce__()[0]
    allowed: list[Any] = [scalar, (scalar, "numpy.core.multiarray.scalar"), np.dtype]
    allowed += [type(np.dtype(name)) for name in ("float32", "float64", "int64")]
    allowed += [(_Discarded, name) for name in _CONFIG_TYPES]
    with torch.serialization.safe_globals(allowed):
        return torch.load(path, map_location="cpu", weights_only=True)


class _Discarded:
    """Stands in for an object that is of no use here, so that none of its code runs."""

    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, _: object) -> None: ...


class _ArrayUnpickler(pickle.Unpickler):
    """Builds NumPy arrays and plain containers, and nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        allowed = {
            "collections.OrderedDict": OrderedDict,
            "_codecs.encode": lambda text, _: text.encode("latin1"),
            "numpy.dtype": np.dtype,
            "numpy.ndarray": np.ndarray,
            "numpy.core.multiarray._reconstruct": np.empty(0).__reduce__()[0],
            "numpy.core.multiarray.scalar": np.float64().__reduce__()[0],
            "numpy.core.numeric._frombuffer": np.empty(1).__reduce_ex__(5)[0],
        }
        path = f"{module.replace('numpy._core', 'numpy.core')}.{name}"
        if path not in allowed:
            raise pickle.UnpicklingError(f"GLOBAL {path}")
        return allowed[path]


def _from_torchvision(item: tuple[str, Tensor]) -> tuple[str, Tensor]:
    """layer1.0.bn2.weight -> res2.0.conv2.norm.weight"""
    name, tensor = item
    name = re.sub(r"^(conv1|bn1)", r"stem.\1", name)
    name = re.sub(r"^layer(\d)", lambda stage: f"res{int(stage[1]) + 1}", name)
    name = re.sub(r"bn(\d)", r"conv\1.norm", name)
    name = name.replace("downsample.0", "shortcut").replace("downsample.1", "shortcut.norm")
    return name, tensor
