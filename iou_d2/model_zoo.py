"""The configs that come with the package, by name, as in `detectron2.model_zoo`."""

from copy import deepcopy
from functools import cache
from pathlib import Path

from detectron2.config import LazyConfig
from detectron2.utils.file_io import PathManager
from omegaconf import DictConfig

from .errors import UserError, nearest

_PACKAGE = Path(__file__).parent
# Inside an installed package, and beside the package in a checkout.
_CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def list_configs() -> list[str]:
    names = (path.relative_to(_CONFIGS).as_posix() for path in _CONFIGS.rglob("*.py"))
    return sorted(name for name in names if not name.startswith("common/"))


def get_config_file(name: str) -> str:
    """The path of a config such as "faster_rcnn_R_50_FPN_1x.py" or "common/train.py"."""
    path = _CONFIGS / name.removeprefix("configs/")
    if not path.is_file():
        raise UserError(f"{name} is no file and no packaged config.{nearest(name, list_configs())}")
    return str(path)


def get_config(name: str) -> DictConfig:
    return deepcopy(_packaged(get_config_file(name)))


@cache
def _packaged(path: str) -> DictConfig:
    return run_config_file(path)


def run_config_file(path: str) -> DictConfig:
    # With telemetry on, iopath 0.1.9 prints a traceback when the first file is opened.
    PathManager.set_logging(False)
    return LazyConfig.load(path)
