"""A config as YAML that can be opened from any folder, whatever its file defined."""

import base64
import os
import pickle
import sys
import sysconfig
from functools import cache, partial
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import yaml
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets import load_coco_json
from detectron2.layers import ShapeSpec
from detectron2.utils.registry import _convert_target_to_string, locate
from omegaconf import DictConfig, OmegaConf, SCMode

from ..data.registered import is_coco_file
from ..errors import UserError
from ..files import write_text
from ..lazy import build, plain

FORMAT_VERSION = 3

_PYTHON = "{}.{}".format(*sys.version_info)
_SHAPE = ("channels", "height", "width", "stride")
_METADATA = (
    "thing_classes",
    "thing_dataset_id_to_contiguous_id",
    "keypoint_names",
    "keypoint_flip_map",
    "evaluator_type",
)


def as_saved(cfg: DictConfig) -> dict[str, Any]:
    """Built-in containers. What cannot be named is pickled, and what cannot be pickled refused."""
    folders: set[str] = set()

    def saved(value: Any, key: str) -> Any:
        if isinstance(value, ShapeSpec):  # Detectron2 0.6 and main would save it differently
            value = {"_target_": ShapeSpec} | {x: getattr(value, x) for x in _SHAPE}
        if isinstance(value, dict):
            return {k: saved(v, f"{key}.{k}") for k, v in value.items()}
        if type(value) in (list, tuple):
            return [saved(v, f"{key}.{k}") for k, v in enumerate(value)]
        if isinstance(value, Path | np.generic):
            return str(value) if isinstance(value, Path) else value.item()
        if type(value) in (str, int, float, bool, type(None)):
            if key.endswith("._target_"):
                folders.update(_folder_of(value))
            return value
        if name := _name(value):
            folders.update(_folder_of(name))
            located = {"_target_": "detectron2.utils.registry.locate", "name": name}
            return name if key.endswith("._target_") else located
        folders.update(_folder_of(type(value).__module__))
        return _pickled(value, key[1:])

    tree = saved(OmegaConf.to_container(cfg, structured_config_mode=SCMode.INSTANTIATE), "")
    folders.update(tree.get("import_folders", ()))
    return tree | ({"import_folders": sorted(folders)} if folders else {})


def _name(value: Any) -> str | None:
    """The shortest path that imports `value`, if one does in another process too."""
    try:
        name = _convert_target_to_string(value)
        return name if not name.startswith("__main__") and locate(name) == value else None
    except (AttributeError, ImportError, ValueError):
        return None


def _folder_of(name: str) -> list[str]:
    """Where a module was imported from, unless it is installed."""
    file = getattr(sys.modules.get(top := name.partition(".")[0]), "__file__", None)
    installed = tuple(sysconfig.get_paths().values())
    if not file or file.startswith(installed) or top in ("iou_d2", "detectron2", "__main__"):
        return []
    path = Path(file).absolute()
    return [str(path.parents[path.stem == "__init__"])]


def _pickled(value: Any, key: str) -> dict[str, str]:
    try:
        data = base64.b64encode(cloudpickle.dumps(value)).decode()
    except Exception as error:  # an object's own code decides how it is pickled
        raise UserError(
            f"{key} cannot be saved with the run ({error}). Make it a lazy call, or move its code "
            "to a module."
        ) from error
    return {"_target_": "iou_d2.config.unpickle", "python": _PYTHON, "pickled": data}


@cache
def unpickle(*, python: str, pickled: str) -> Any:
    """Code that a config file or a script defined."""
    if python != _PYTHON:
        raise UserError(f"the config holds code of its own, which needs Python {python}")
    return pickle.loads(base64.b64decode(pickled))


def save_config(cfg: DictConfig, path: Path) -> None:
    write_text(path, config_text(cfg))


def config_text(cfg: DictConfig) -> str:
    tree = {"format_version": FORMAT_VERSION, **as_saved(cfg)}
    return yaml.dump(tree, default_flow_style=None, allow_unicode=True, width=100)


def is_saved_config(path: Path) -> bool:
    """Whether :func:`save_config` wrote this file."""
    return path.is_file() and b"\nformat_version:" in b"\n" + path.read_bytes()


class _Loader(getattr(yaml, "CUnsafeLoader", yaml.UnsafeLoader)):  # type: ignore[misc]
    """Reads a bare `ShapeSpec` as either Detectron2 saved it: a named tuple or a dataclass."""

    def shape(self, node: Any) -> dict[str, Any]:
        if isinstance(node, yaml.MappingNode):
            fields = self.construct_mapping(node)
        else:
            fields = dict(zip(_SHAPE, self.construct_sequence(node), strict=True))
        return {"_target_": "detectron2.layers.ShapeSpec", **fields}


for _kind in ("object", "object/new"):
    _tag = f"tag:yaml.org,2002:python/{_kind}:detectron2.layers.shape_spec.ShapeSpec"
    _Loader.add_constructor(_tag, _Loader.shape)


def read_yaml(path: Path) -> Any:
    return yaml.load(path.read_bytes(), _Loader)


def catalog_entry(name: str) -> dict[str, Any]:
    """What registers a data set again. Its paths may be relative to today's folder."""
    metadata = MetadataCatalog.get(name)
    kept = {key: value for key in _METADATA if (value := metadata.get(key)) is not None}
    if is_coco_file(metadata):
        files = {x: str(Path(metadata.get(x)).absolute()) for x in ("json_file", "image_root")}
        return {"name": name, "metadata": files | {"evaluator_type": "coco"}}
    return {"name": name, "metadata": kept, "load": DatasetCatalog[name], "folder": str(Path.cwd())}


def restore_surroundings(cfg: DictConfig) -> None:
    """Makes the modules and the data sets that a saved config names available again."""
    sys.path += [x for x in cfg.get("import_folders", ()) if x not in sys.path]
    for entry in cfg.get("catalog", ()):
        if entry.name not in DatasetCatalog:
            DatasetCatalog.register(entry.name, partial(_records, entry))
            MetadataCatalog.get(entry.name).set(**plain(entry.metadata))


def _records(entry: DictConfig) -> list[dict]:
    if "json_file" in entry.metadata:
        return load_coco_json(entry.metadata.json_file, entry.metadata.image_root, entry.name)
    here = Path.cwd()
    try:
        os.chdir(entry.folder)
        records = build(entry, "load")()
    finally:
        os.chdir(here)
    return [x | {"file_name": str(Path(entry.folder, x["file_name"]))} for x in records]
