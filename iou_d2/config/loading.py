"""From a file, methods and overrides to one config, and back to a file."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml
from detectron2.config import LazyConfig
from detectron2.utils.registry import _convert_target_to_string
from omegaconf import DictConfig, OmegaConf

from ..errors import UserError
from ..files import write_text
from ..model_zoo import get_config, get_config_file
from .methods import apply_methods
from .nodes import as_literal
from .overrides import apply_overrides
from .stock import adopt_config
from .yacs import from_yacs

FORMAT_VERSION = 1


def load_config(
    source: str | Path, methods: str | Iterable[str] = "", overrides: Iterable[str] = ()
) -> DictConfig:
    """Loads a config, applies `methods`, then `overrides`.

    `source` is a packaged name, a run's config.yaml, or a LazyConfig or YACS file of Detectron2.
    Config files can run code, YAML ones too: load only those that you trust.
    """
    path = Path(source) if Path(source).is_file() else Path(get_config_file(str(source)))
    try:
        cfg = _read(path)
        adopt_config(cfg)
    except Exception as error:  # a config is a program, so it can fail in any way
        cause = error if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        raise UserError(f"{path}: {cause}") from error

    was_frozen = cfg.model.get("freeze_detector", False)
    apply_methods(cfg.model, methods)
    if cfg.model.get("freeze_detector") and not was_frozen:
        # The detector's own optimiser was tuned for another job.
        recipes = get_config("common/optim.py")
        cfg.update(optimizer=recipes.AdamW, lr_multiplier=recipes.cosine)
        cfg.optimizer.lr = 7e-4
    apply_overrides(cfg, overrides)
    return cfg


def _read(path: Path) -> DictConfig:
    if path.suffix.lower() not in (".yaml", ".yml"):
        return LazyConfig.load(str(path))
    document = yaml.compose(path.read_bytes())
    if not isinstance(document, yaml.MappingNode):
        raise UserError("it holds no settings")
    if {"MODEL", "_BASE_"} & {key.value for key, _ in document.value}:
        return from_yacs(path)
    tree = yaml.load(path.read_bytes(), _Loader)
    version = tree.pop("format_version", None)
    if version is not None and version > FORMAT_VERSION:
        raise UserError(f"its format version is {version}, which needs a newer iou_d2")
    cfg = OmegaConf.create(tree, flags={"allow_objects": True})
    if version is not None:
        cfg.train.output_dir = as_literal(str(path.parent))  # wherever the run is now
    return cfg


class _Loader(yaml.UnsafeLoader):
    """Reads a bare `ShapeSpec` as either Detectron2 saved it: a named tuple or a dataclass."""

    def shape(self, node: Any) -> dict[str, Any]:
        if isinstance(node, yaml.MappingNode):
            fields = self.construct_mapping(node)
        else:
            values = self.construct_sequence(node)
            fields = dict(zip(("channels", "height", "width", "stride"), values, strict=True))
        return {"_target_": "detectron2.layers.ShapeSpec", **fields}


for _kind in ("object", "object/new"):
    _tag = f"tag:yaml.org,2002:python/{_kind}:detectron2.layers.shape_spec.ShapeSpec"
    _Loader.add_constructor(_tag, _Loader.shape)


def as_saved(cfg: DictConfig) -> dict[str, Any]:
    """Built-in containers, with each call named by its shortest public path."""

    def named(tree: Any, key: Any = None) -> Any:
        if isinstance(tree, dict):
            return {name: named(value, name) for name, value in tree.items()}
        if isinstance(tree, list):
            return [named(value) for value in tree]
        return _convert_target_to_string(tree) if key == "_target_" and callable(tree) else tree

    return named(OmegaConf.to_container(cfg))


def save_config(cfg: DictConfig, path: Path) -> None:
    tree = {"format_version": FORMAT_VERSION, **as_saved(cfg)}
    write_text(path, yaml.dump(tree, default_flow_style=None, allow_unicode=True, width=100))


def is_saved_config(path: Path) -> bool:
    """Whether :func:`save_config` wrote this file."""
    return path.is_file() and b"\nformat_version:" in b"\n" + path.read_bytes()
