"""Lets an unmodified Detectron2 be imported on today's PyTorch and setuptools.

Importing `iou_d2` installs the finder below, which does nothing until Detectron2 is imported. A
few of its modules then get what they lack for as long as they take to load, so PyTorch stays as
it was found.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any


@contextmanager
def _with_jit_script() -> Iterator[None]:
    """It is only used as a decorator, and what it decorates also runs as plain Python."""
    from torch import jit

    if hasattr(jit, "script"):
        yield
        return
    vars(jit)["script"] = lambda decorated: decorated
    try:
        yield
    finally:
        del vars(jit)["script"]


@contextmanager
def _with_pkg_resources() -> Iterator[None]:
    """The model zoo asks it for the path of a config file, and for nothing else."""

    def resource_filename(package: str, name: str) -> str:
        return str(Path(sys.modules[package].__path__[0], name))

    if "pkg_resources" in sys.modules:
        yield
        return
    stand_in: Any = SimpleNamespace(resource_filename=resource_filename)
    sys.modules["pkg_resources"] = stand_in
    try:
        yield
    finally:
        del sys.modules["pkg_resources"]


_NEEDS: dict[str, Callable[[], AbstractContextManager]] = {
    "fvcore.nn.focal_loss": _with_jit_script,
    "detectron2.modeling.box_regression": _with_jit_script,
    "detectron2.model_zoo.model_zoo": _with_pkg_resources,
}


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        with _NEEDS[self.name]():
            super().exec_module(module)


class _Finder:
    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _NEEDS:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec and spec.origin:
            spec.loader = _Loader(name, spec.origin)
        return spec


def install() -> None:
    sys.meta_path.insert(0, _Finder)
