"""Lets an unmodified Detectron2 run on today's Python, PyTorch and setuptools.

Importing `iou_d2` installs the finder below, which does nothing until Detectron2 is imported. A
few of its modules then get what they lack for as long as they take to load, so PyTorch stays as
it was found.
"""

import multiprocessing
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

from .errors import UserError

# Where Detectron2 enters its compiled module. A gradient's kernel is only reached through these.
_DEFORMABLE_FUNCTIONS = ["deform_conv_forward", "modulated_deform_conv_forward"]
_ROTATED_OPERATORS = {
    "box_iou_rotated": "(Tensor first, Tensor second) -> Tensor",
    "nms_rotated": "(Tensor boxes, Tensor scores, float threshold) -> Tensor",
    "roi_align_rotated_forward": (
        "(Tensor input, Tensor rois, float scale, int height, int width, int ratio) -> Tensor"
    ),
}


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
def standing_in(modules: dict[str, Any]) -> Iterator[None]:
    """For a while, importing one of these names gives its value, unless it is already loaded."""
    absent = modules.keys() - sys.modules.keys()
    sys.modules.update({name: modules[name] for name in absent})
    try:
        yield
    finally:
        for name in absent:
            del sys.modules[name]


def _with_pkg_resources() -> AbstractContextManager:
    """The model zoo asks it for the path of a config file, and for nothing else."""

    def resource_filename(package: str, name: str) -> str:
        return str(Path(sys.modules[package].__path__[0], name))

    return standing_in({"pkg_resources": SimpleNamespace(resource_filename=resource_filename)})


@contextmanager
def _with_compiled_module() -> Iterator[None]:
    """It may be absent, or built for another PyTorch. Most models never call it."""
    try:
        import_module("detectron2._C")
    except ImportError as error:
        stand_in = _refusing_module(cause=str(error))
        sys.modules["detectron2._C"] = vars(sys.modules["detectron2"])["_C"] = stand_in
    yield


def _refusing_module(cause: str) -> ModuleType:
    """Has the compiled module's operators, each of which says what is missing."""
    from torch import library

    def refuse(feature: str, *_: object) -> NoReturn:
        raise UserError(
            f"{feature} need Detectron2's compiled module, which cannot be loaded: {cause}. "
            "Build Detectron2 from its source against this PyTorch."
        )

    functions: dict[str, Callable] = {
        # For the table of versions that `default_setup` logs.
        "get_compiler_version": lambda: f"none: {cause}",
        "get_cuda_version": lambda: "none",
        "has_cuda": lambda: False,
    }
    for name in _DEFORMABLE_FUNCTIONS:
        functions[name] = partial(refuse, "deformable convolutions")
    for name, schema in _ROTATED_OPERATORS.items():
        functions[name] = partial(refuse, "rotated boxes")
        library.define(f"detectron2::{name}", schema)
        library.impl(f"detectron2::{name}", "CompositeImplicitAutograd", functions[name])
    module = ModuleType("detectron2._C")
    vars(module).update(functions)
    return module


@contextmanager
def _with_a_scorer() -> Iterator[None]:
    """Without the compiled scorer, `COCOEvaluator` gets the same numbers from pycocotools."""
    yield
    scorers = vars(sys.modules["detectron2.evaluation.fast_eval_api"])
    if not hasattr(scorers["_C"], "COCOevalEvaluateImages"):
        scorers["COCOeval_opt"] = scorers["COCOeval"]


@contextmanager
def _without_notices() -> Iterator[None]:
    """PyTorch addresses them to Detectron2's maintainers, and a user can do nothing about them."""
    warnings.filterwarnings("ignore", "torch.meshgrid")
    warnings.filterwarnings("ignore", "TypedStorage is deprecated", module="detectron2")
    yield


_NEEDS: dict[str, Callable[[], AbstractContextManager]] = {
    "fvcore.nn.focal_loss": _with_jit_script,
    "detectron2.modeling.box_regression": _with_jit_script,
    "detectron2.model_zoo.model_zoo": _with_pkg_resources,
    "detectron2.layers": _with_compiled_module,
    "detectron2.evaluation.fast_eval_api": _with_a_scorer,
    "detectron2.modeling.anchor_generator": _without_notices,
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
    # A notebook's workers have no main script to import this package before Detectron2.
    if "forkserver" in multiprocessing.get_all_start_methods():
        multiprocessing.set_forkserver_preload([__package__, "__main__"])
