"""From a file, methods and overrides to one config."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from detectron2.config import get_cfg
from detectron2.data import DatasetCatalog, MetadataCatalog
from omegaconf import DictConfig, OmegaConf

from ..errors import UserError
from ..lazy import as_literal, plain, without_downloads
from ..methods import apply_methods
from ..model_zoo import get_config, get_config_file, run_config_file
from .migrations import migrate
from .overrides import apply_overrides, split_pairs
from .saving import FORMAT_VERSION, is_saved_config, restore_data_sets
from .shorthands import expand_backbone, expand_image_size, expand_masks
from .stock import adopt_config, unread_keys
from .trust import disarmed, foreign_parts, refusal
from .yacs import add_our_keys, as_yacs, from_yacs
from .yaml_files import merge_as_data, read_as_data, read_as_program

Keys = tuple[str, ...]
_EVERYTHING: Keys = ("",)
_FOR_PREDICTION: Keys = ("model", "dataloader.test.mapper", "data", "train")

# For each config file, the data sets that running it registered.
_REGISTERED: dict[Path, set[str]] = {}
_ANY_CONFIG = {
    "MODEL.WEIGHTS": "train.init_checkpoint",
    "OUTPUT_DIR": "train.output_dir",
    "MODEL.DEVICE": "train.device",
}


def load_config(
    source: str | Path,
    methods: str | Iterable[str] = "",
    overrides: Iterable[str] = (),
    trust: bool = False,
) -> DictConfig:
    """Loads a config, applies `methods`, then `overrides`.

    `source` is a packaged name, a run's config.yaml, or a LazyConfig or YACS file of Detectron2.
    `overrides` are "key=value" and, for a YACS file, pairs of "KEY", "VALUE".

    A run's config, which is one named config.yaml or saved by us, is data: without `trust` it is
    refused if it names foreign code. Any other file is a program, a YAML one too.
    """
    path = Path(source) if Path(source).is_file() else Path(get_config_file(str(source)))
    is_a_runs = _is_yaml(path) and (path.name.lower() == "config.yaml" or is_saved_config(path))
    cfg = _load(path, methods, overrides, None if trust or not is_a_runs else _EVERYTHING)
    restore_data_sets(cfg)
    return cfg


def load_run_config(
    path: str | Path,
    methods: str | Iterable[str] = "",
    overrides: Iterable[str] = (),
    trust: bool = False,
) -> DictConfig:
    """Loads a run's config.yaml, for using the model that it trained.

    Without `trust`, nothing foreign is imported or run, and the process is left as it is. Foreign
    parts that prediction needs are refused now, and any other only if it is ever built.
    """
    cfg = _load(Path(path), methods, overrides, None if trust else _FOR_PREDICTION)
    for key, value in without_downloads(cfg.model).items():  # the checkpoint has the weights
        OmegaConf.update(cfg.model, key, value)
    return cfg


def read_saved_config(path: Path) -> DictConfig:
    """What a run saved, in today's format, to be read and never built. Nothing is imported."""
    with _blaming(path):
        cfg = _migrated(read_as_data(path), path)
        for name in ("data", "train"):
            cfg[name] = OmegaConf.merge(get_config(f"common/{name}.py")[name], cfg.get(name, {}))
    cfg.pop("format_version", None)
    return cfg


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a config can be a program, so it can fail in any way
        cause = error if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        raise UserError(f"{path}: {cause}") from error


def _load(
    path: Path, methods: str | Iterable[str], overrides: Iterable[str], guarded: Keys | None
) -> DictConfig:
    """`guarded` are the keys in which foreign parts are refused. None trusts the file."""
    pairs, overrides = split_pairs(overrides)
    # These are applied as ours too, so that they count as typed.
    overrides = [
        *(f"{_ANY_CONFIG[k]}={v}" for k, v in pairs.items() if k in _ANY_CONFIG),
        *overrides,
    ]
    pairs = {key: value for key, value in pairs.items() if key not in _ANY_CONFIG}
    with _blaming(path):
        tree = read_as_data(path) if _is_yaml(path) else {}
        if tree.keys() & {"MODEL", "_BASE_"}:
            cfg = _read_yacs(path, pairs, guarded)
        elif pairs:
            raise UserError(
                f"{next(iter(pairs))} is a YACS key, but this LazyConfig takes key=value"
            )
        else:
            cfg = _read_lazy(path, tree, guarded)
        if unread := unread_keys(cfg):
            key, hint = next(iter(unread.items()))
            raise UserError(f"nothing reads the key {key}.{hint}")
    if cfg.pop("format_version", None) and any(
        x.startswith(("data.path=", "data.train_json=")) for x in overrides
    ):
        cfg.data.update(white_levels=None, val_images=None)  # they were fitted to other data
    apply_methods(cfg, methods)
    # The backbone comes first, so that other overrides can set its keys.
    backbone = [word for word in overrides if word.startswith("train.backbone=")]
    apply_overrides(cfg, backbone)
    expand_backbone(cfg)
    apply_overrides(cfg, [word for word in overrides if word not in backbone])
    expand_image_size(cfg)
    expand_masks(cfg)
    return cfg


def _is_yaml(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml")


def _read_lazy(path: Path, tree: dict, guarded: Keys | None) -> DictConfig:
    if guarded is not None:
        tree.pop("import_folders", None)
        cfg = _guard(_migrated(tree, path), guarded)
    else:
        cfg = _migrated(read_as_program(path), path) if _is_yaml(path) else _run(path)
        sys.path += [x for x in cfg.get("import_folders", ()) if x not in sys.path]
    if "yacs" in cfg:
        as_yacs(text=cfg.yacs.text)  # so that a fault in it is told with the file's name
    adopt_config(cfg)
    return cfg


def _migrated(tree: dict, path: Path) -> DictConfig:
    tree.pop("pretrained_weights", None)  # a record, which saving writes anew
    cfg = OmegaConf.create(tree, flags={"allow_objects": True})
    if version := cfg.get("format_version"):
        if version > FORMAT_VERSION:
            raise UserError(f"its format version is {version}, which needs a newer iou_d2")
        cfg.train.output_dir = as_literal(str(path.parent))  # wherever the run is now
        cfg.data.classes = None  # the checkpoint has them, and the data may have gained some
        migrate(cfg, version)
    return cfg


def _guard(cfg: DictConfig, guarded: Keys) -> DictConfig:
    cfg = disarmed(cfg)
    if guarded == _EVERYTHING:
        parts = foreign_parts(OmegaConf.to_container(cfg))
    else:
        sections = {key: plain(OmegaConf.select(cfg, key)) for key in guarded}
        parts = [x for x in foreign_parts(sections) if not x.startswith("train.hooks")]
    if parts:
        raise refusal(parts)
    return cfg


def _read_yacs(path: Path, pairs: dict[str, str], guarded: Keys | None) -> DictConfig:
    yacs = get_cfg()
    ours = add_our_keys(yacs)
    yacs.set_new_allowed(True)  # keys of projects, and of other Detectron2 versions
    if guarded is None:
        yacs.merge_from_file(str(path))
    else:
        merge_as_data(yacs, path)
    yacs.merge_from_list([x for pair in pairs.items() for x in pair])
    cfg = from_yacs(yacs)
    adopt_config(cfg)
    # The file's own solver already has what `add_methods` did to it.
    solver = {key: cfg.pop(key) for key in ("train", "optimizer", "lr_multiplier")}
    apply_methods(cfg, ours.METHODS)
    cfg.update(solver)
    apply_overrides(cfg, ours.OVERRIDES)
    return cfg if guarded is None else _guard(cfg, guarded)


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
