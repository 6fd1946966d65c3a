"""From a file, methods and overrides to one config."""

from collections.abc import Iterable
from pathlib import Path

import yaml
from detectron2.config import get_cfg
from detectron2.data import DatasetCatalog, MetadataCatalog
from omegaconf import DictConfig, OmegaConf

from ..errors import UserError
from ..lazy import as_literal
from ..methods import apply_methods
from ..model_zoo import get_config_file, run_config_file
from .migrations import migrate
from .overrides import apply_overrides, split_pairs
from .saving import FORMAT_VERSION, read_yaml, restore_surroundings
from .stock import adopt_config, unread_keys
from .yacs import add_our_keys, from_yacs

# For each config file, the data sets that running it registered.
_REGISTERED: dict[Path, set[str]] = {}
_ANY_CONFIG = {
    "MODEL.WEIGHTS": "train.init_checkpoint",
    "OUTPUT_DIR": "train.output_dir",
    "MODEL.DEVICE": "train.device",
}


def load_config(
    source: str | Path, methods: str | Iterable[str] = "", overrides: Iterable[str] = ()
) -> DictConfig:
    """Loads a config, applies `methods`, then `overrides`.

    `source` is a packaged name, a run's config.yaml, or a LazyConfig or YACS file of Detectron2.
    `overrides` are "key=value" and, for a YACS file, pairs of "KEY", "VALUE". Config files can run
    code, YAML ones too: load only those that you trust.
    """
    path = Path(source) if Path(source).is_file() else Path(get_config_file(str(source)))
    pairs, overrides = split_pairs(overrides)
    # These are applied as ours too, so that they count as typed.
    overrides = [
        *(f"{_ANY_CONFIG[k]}={v}" for k, v in pairs.items() if k in _ANY_CONFIG),
        *overrides,
    ]
    pairs = {key: value for key, value in pairs.items() if key not in _ANY_CONFIG}
    try:
        cfg = _read(path, pairs)
        if unread := unread_keys(cfg):
            key, hint = next(iter(unread.items()))
            raise UserError(f"nothing reads the key {key}.{hint}")
    except Exception as error:  # a config is a program, so it can fail in any way
        cause = error if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        raise UserError(f"{path}: {cause}") from error
    if cfg.pop("format_version", None) and any(
        x.startswith(("data.path=", "data.train_json=")) for x in overrides
    ):
        cfg.data.update(white_levels=None, val_images=None)  # they were fitted to other data
    apply_methods(cfg, methods)
    apply_overrides(cfg, overrides)
    return cfg


def load_run_config(
    path: str | Path,
    methods: str | Iterable[str] = "",
    overrides: Iterable[str] = (),
    trust: bool = False,
) -> DictConfig:
    """Loads a run's config.yaml, for using the model that it trained."""
    return load_config(path, methods, overrides)


def _read(path: Path, pairs: dict[str, str]) -> DictConfig:
    is_yaml = path.suffix.lower() in (".yaml", ".yml")
    if is_yaml and _is_yacs(path):
        return _read_yacs(path, pairs)
    if pairs:
        raise UserError(f"{next(iter(pairs))} is a YACS key, but this LazyConfig takes key=value")
    cfg = (
        OmegaConf.create(read_yaml(path), flags={"allow_objects": True}) if is_yaml else _run(path)
    )
    version = cfg.get("format_version")
    if version and version > FORMAT_VERSION:
        raise UserError(f"its format version is {version}, which needs a newer iou_d2")
    restore_surroundings(cfg)
    adopt_config(cfg)
    if version:
        cfg.train.output_dir = as_literal(str(path.parent))  # wherever the run is now
        cfg.data.classes = None  # the checkpoint has them, and the data may have gained some
        migrate(cfg, version)
    return cfg


def _is_yacs(path: Path) -> bool:
    document = yaml.compose(path.read_bytes())
    if not isinstance(document, yaml.MappingNode):
        raise UserError("it holds no settings")
    return bool({"MODEL", "_BASE_"} & {key.value for key, _ in document.value})


def _read_yacs(path: Path, pairs: dict[str, str]) -> DictConfig:
    yacs = get_cfg()
    ours = add_our_keys(yacs)
    yacs.set_new_allowed(True)  # keys of projects, and of other Detectron2 versions
    yacs.merge_from_file(str(path))
    yacs.merge_from_list([x for pair in pairs.items() for x in pair])
    cfg = from_yacs(yacs)
    adopt_config(cfg)
    # The file's own solver already has what `add_methods` did to it.
    solver = {key: cfg.pop(key) for key in ("train", "optimizer", "lr_multiplier")}
    apply_methods(cfg, ours.METHODS)
    cfg.update(solver)
    apply_overrides(cfg, ours.OVERRIDES)
    return cfg


def _run(path: Path) -> DictConfig:
    """A file that registers data sets can be loaded again."""
    for name in _REGISTERED.pop(path.resolve(), ()):
        DatasetCatalog.pop(name, None)
        MetadataCatalog.pop(name, None)
    before = set(DatasetCatalog)
    try:
        return run_config_file(str(path))
    finally:
        _REGISTERED[path.resolve()] = set(DatasetCatalog) - before
