"""Shortens the start and the exit of a process that does nothing but predict."""

import atexit
import gc
import sys
from importlib import import_module
from types import SimpleNamespace

from ..compat import standing_in


def _is_compile_supported(device_type: str) -> bool:
    return import_module("torch._dynamo.utils").is_compile_supported(device_type)


def import_for_prediction() -> None:
    """Leaves out PyTorch's compiler, and keeps the garbage collector off the imported modules."""
    gc.disable()
    compiler = vars(import_module("torch.compiler"))
    # torchvision imports the whole compiler for one function, which only a training calls.
    utils = SimpleNamespace(is_compile_supported=_is_compile_supported)
    with standing_in({"torch._dynamo": SimpleNamespace(), "torch._dynamo.utils": utils}):
        import_module("torchvision")
    # timm imports it for optional attention backends, which it does without if they are missing.
    missing = ["torch.nn.attention.flex_attention", "torch.nn.attention.varlen"]
    disable = compiler["disable"]  # timm calls it on those backends and on NaFlex
    compiler["disable"] = lambda function: function
    try:
        with standing_in(dict.fromkeys(missing)):
            import_module("timm")
    finally:
        compiler["disable"] = disable
    import_module("iou_d2.inference.predictor")
    _freeze_objects()
    gc.enable()
    atexit.register(_freeze_objects)


def _freeze_objects() -> None:
    if "triton" not in sys.modules:  # it would report its objects as leaked
        gc.freeze()
