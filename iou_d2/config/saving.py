"""A config as YAML that can be opened from any folder, whatever its file defined."""

import base64
import pickle
import sys
import sysconfig
from contextlib import chdir, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import yaml
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets import load_coco_json
from detectron2.layers import ShapeSpec
from omegaconf import DictConfig, OmegaConf, SCMode

from ..data.registered import is_coco_file
from ..errors import UserError
from ..files import write_text
from ..lazy import as_literal, branches, build, plain
from ..modeling import TimmBackbone
from ..modeling.backbone.timm_weights import Origin, arguments_from, is_a_source, origin_of
from .trust import imported
from .yaml_files import SHAPE_FIELDS

FORMAT_VERSION = 5

_PYTHON = "{}.{}".format(*sys.version_info)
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
            value = {"_target_": ShapeSpec} | {x: getattr(value, x) for x in SHAPE_FIELDS}
        if _is_timm_backbone(value) and is_a_source(value["name"].partition("${")[0]):
            value = _without_source(value)
        if isinstance(value, dict):
            items = {name: saved(item, f"{key}.{name}") for name, item in value.items()}
            # Objects are saved as calls, and `instantiate` does not look into a plain dict.
            is_argument = key.startswith((".model.", ".dataloader.")) and "_target_" not in value
            if is_argument and any(map(callable, value.values())):
                items["_target_"] = "builtins.dict"
            return items
        if type(value) in (list, tuple):
            return [saved(item, f"{key}.{index}") for index, item in enumerate(value)]
        if isinstance(value, Path | np.generic):
            return as_literal(str(value)) if isinstance(value, Path) else value.item()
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
    if folders:
        tree["import_folders"] = sorted(folders)
    return tree


def _is_timm_backbone(node: Any) -> bool:
    target = node.get("_target_") if isinstance(node, dict) and "name" in node else None
    return target is TimmBackbone or imported(target) is TimmBackbone


def _without_source(backbone: dict) -> dict:
    """So that the run opens without the folder or the repository that it names."""
    source = OmegaConf.create([backbone["name"]])[0]  # without its escapes
    found = _literally(arguments_from(source))
    options = found["options"] | (backbone.get("options") or {})
    given = {key: value for key, value in backbone.items() if value not in ("", None)}
    return found | given | {"name": found["name"], "options": options}


def _pretrained_weights(tree: dict) -> list[dict]:
    """The name and licence tag of all that a training starts from."""
    cfg = OmegaConf.create(tree)
    origins = [
        origin_of(node["name"], node.get("init_checkpoint", ""), node.get("licence"))
        for _, node in branches(plain(cfg.get("model")))
        if _is_timm_backbone(node) and node.get("pretrained", True)
    ]
    if start := OmegaConf.select(cfg, "train.init_checkpoint"):
        origins.append(Origin(start, "unknown"))
        if start.startswith("hf://timm/"):
            with suppress(UserError):
                origins[-1] = origin_of(start.removeprefix("hf://timm/"))
    return [origin._asdict() for origin in dict.fromkeys(origins)]


def _name(value: Any) -> str | None:
    """The shortest path that imports `value`, if one does in another process too."""
    module, own = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
    if not (module and own) or module == "__main__":
        return None
    parts = module.split(".")
    paths = (".".join([*parts[:depth], own]) for depth in range(1, len(parts) + 1))
    return next((x for x in paths if imported(x, packages=(parts[0],)) == value), None)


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
    name = getattr(value, "__qualname__", type(value).__qualname__)
    return {"_target_": "iou_d2.config.unpickle", "name": name, "python": _PYTHON, "pickled": data}


@cache
def unpickle(*, python: str, pickled: str, name: str = "code") -> Any:
    """Code that a config file or a script defined."""
    if python != _PYTHON:
        raise UserError(f"the config holds {name} of its own, which needs Python {python}")
    return pickle.loads(base64.b64decode(pickled))


def save_config(cfg: DictConfig, path: Path) -> None:
    write_text(path, config_text(cfg))


class _Dumper(yaml.SafeDumper):
    def text(self, value: str) -> yaml.Node:
        # Outside double quotes, some line breaks come back as spaces.
        style = None if value.isprintable() else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", value, style)


_Dumper.add_representer(str, _Dumper.text)


def config_text(cfg: DictConfig) -> str:
    tree = {"format_version": FORMAT_VERSION, **as_saved(cfg)}
    tree["pretrained_weights"] = _pretrained_weights(tree)
    return yaml.dump(tree, Dumper=_Dumper, default_flow_style=None, allow_unicode=True, width=100)


def is_saved_config(path: Path) -> bool:
    """Whether :func:`save_config` wrote this file."""
    return path.is_file() and b"\nformat_version:" in b"\n" + path.read_bytes()


def catalog_entry(name: str) -> dict[str, Any]:
    """What registers a data set again. Its paths may be relative to today's folder."""
    metadata = MetadataCatalog.get(name)
    kept = {key: value for key in _METADATA if (value := metadata.get(key)) is not None}
    if is_coco_file(metadata):
        files = {x: str(Path(metadata.get(x)).absolute()) for x in ("json_file", "image_root")}
        entry: dict = {"metadata": files | {"evaluator_type": "coco"}}
    else:
        entry = {"metadata": kept, "load": DatasetCatalog[name], "folder": str(Path.cwd())}
    return _literally({"name": name, **entry})


def _literally(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _literally(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_literally(item) for item in value]
    return as_literal(value) if isinstance(value, str) else value


def restore_data_sets(cfg: DictConfig) -> None:
    """Registers those that a saved config lists, except where the program has its own."""
    for entry in cfg.get("catalog", ()):
        if getattr(DatasetCatalog.data.get(entry.name), "func", None) is _records:  # another run's
            DatasetCatalog.remove(entry.name)
            MetadataCatalog.pop(entry.name, None)
        if entry.name not in DatasetCatalog:
            DatasetCatalog.register(entry.name, partial(_records, entry))
            MetadataCatalog.get(entry.name).set(**plain(entry.metadata))


def _records(entry: DictConfig) -> list[dict]:
    if "json_file" in entry.metadata:
        file = Path(entry.metadata.json_file).absolute()  # so never an address to download
        return load_coco_json(str(file), entry.metadata.image_root, entry.name)
    load = build(entry, "load")
    with chdir(entry.folder):  # the owner's function may open relative paths
        records = load()
    return [x | {"file_name": str(Path(entry.folder, x["file_name"]))} for x in records]
