"""A strict stand-in for a GPU, on a machine that has none.

Tensors say `cuda:0`, get CUDA's autocast rules, compute on the CPU, refuse what CUDA refuses, and
count the host's waits. The waits are modelled: this cannot test cuDNN, NCCL or CUDA kernels.
Importing it patches the process, so it needs one of its own.
"""

import ctypes
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.cpp_extension import include_paths, library_paths

CUDA, aten = torch.device("cuda", 0), torch.ops.aten
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# Waits inside CUDA's own kernels, which need a value or a size on the host.
WAITS = {
    "_local_scalar_dense": 1,
    "nonzero": 1,
    "masked_select": 1,
    "equal": 1,
    "_unique2": 1,
    "unique_consecutive": 1,
    "nms": 1,
    "bincount": 2,
}
POOLING = ("pool", "_pool_feature_grad", "_pool_box_grad")
log = SimpleNamespace(waits=Counter(), launches=Counter(), kernels=False)


def note(counter, op, count=1):
    frame = sys._getframe()
    while frame and not any(x in frame.f_code.co_filename for x in ("iou_d2/", "detectron2/")):
        frame = frame.f_back
    place = frame and f"{'/'.join(frame.f_code.co_filename.split('/')[-2:])}:{frame.f_lineno}"
    counter[f"{place or 'backward'} {op}"] += count


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        self = cls._make_wrapper_subclass(
            cls, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device=CUDA
        )
        self.host = host
        return self

    def __repr__(self):
        return f"OnDevice({self.host})"

    def __reduce_ex__(self, protocol):
        return self.host.__reduce_ex__(protocol)

    def tolist(self):
        return self.detach().cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return run(func, args, kwargs or {})


def run(func, args, kwargs):
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    inside, asked = any(isinstance(x, OnDevice) for x in tensors), kwargs.get("device")
    on_device = inside if asked is None else torch.device(asked).type == "cuda"
    if not (inside or on_device):
        return func(*args, **kwargs)
    op, name = func.overloadpacket, func.overloadpacket.__name__
    strangers = [x for x in tensors if not isinstance(x, OnDevice) and x.dim()]
    if op is aten.copy_ or op is aten._to_copy:
        crossing = inside != on_device or len({isinstance(x, OnDevice) for x in tensors}) > 1
        if crossing and tensors[0].numel() and not kwargs.get("non_blocking"):
            note(log.waits, "copy")
    elif op in INDEXING and isinstance(args[0], OnDevice):
        if len(args) > 2 and not isinstance(args[2], OnDevice) and args[2].dim():
            raise RuntimeError(f"{func}: the values are on the CPU")
        masks = [x for x in args[1] if x is not None and x.dtype == torch.bool]
        fill = len(args) > 2 and len(masks) == 1 and not isinstance(args[2], OnDevice)
        if not fill and (masks or any(not isinstance(x, OnDevice) for x in tensors)):
            note(log.waits, name)
    elif inside and strangers and not name.endswith("_like") and not name.startswith("new_"):
        raise RuntimeError(f"{func}: expected all tensors to be on the same device")
    elif func.namespace == "iou_d2" and not (log.kernels and name in POOLING):
        raise RuntimeError(f"{func} is not for this device")
    if name in WAITS and tensors[0].numel():
        note(log.waits, name, WAITS[name])
    if not func.is_view and name not in ("empty", "new_empty", "_unsafe_view"):
        note(log.launches, name)
    host_args, host_kwargs = tree_map_only(OnDevice, lambda x: x.host, (args, kwargs))
    with torch._C._DisableAutocast():
        result = func(*host_args, **host_kwargs | ({"device": "cpu"} if asked else {}))
    if not on_device:
        return result
    result = tree_map_only(torch.Tensor, OnDevice, result)
    return return_and_correct_aliasing(func, args, kwargs, result) if inside else result


class Factories(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return run(func, args, kwargs or {})


class Literals(TorchFunctionMode):
    """PyTorch builds tensors from Python values below the reach of a dispatch mode."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.nn.functional.scaled_dot_product_attention:  # it would ask for cuDNN
            return aten._scaled_dot_product_attention_math(*args, **kwargs)[0]
        if func is torch.Tensor.new_tensor:
            like = {"dtype": args[0].dtype, "device": args[0].device}
            func, args, kwargs = torch.tensor, args[1:], like | kwargs
        if func in (torch.tensor, torch.as_tensor) and not isinstance(args[0], torch.Tensor):
            return func(*args, **kwargs | {"device": "cpu"}).to(kwargs.get("device") or "cpu")
        if func in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and args[0].is_cuda:
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            args = (
                args[0],
                tuple(torch.tensor(x) if isinstance(x, list) else x for x in index),
                *args[2:],
            )
        return func(*args, **kwargs)


_BACKEND = """
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/FakeGuardImpl.h>
C10_REGISTER_GUARD_IMPL(CUDA, c10::impl::FakeGuardImpl<c10::DeviceType::CUDA>)
struct Hooks : at::CUDAHooksInterface {  // autograd asks which accelerator is built
  bool isBuilt() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return false; }
  void init() const override {}
};
static auto* hooks = new ((void*)&at::detail::getCUDAHooks()) Hooks;
"""
with tempfile.TemporaryDirectory() as _folder:
    _flags = [f"-I{x}" for x in include_paths()] + [f"-L{x}" for x in library_paths()]
    _command = [
        "c++",
        "-std=c++20",
        "-shared",
        "-fPIC",
        "-xc++",
        "-",
        *_flags,
        "-lc10",
        "-ltorch_cpu",
    ]
    subprocess.run([*_command, "-o", f"{_folder}/fake.so"], input=_BACKEND.encode(), check=True)
    ctypes.CDLL(f"{_folder}/fake.so")
torch.__future__.set_swap_module_params_on_conversion(True)


@contextmanager
def simulated_cuda(kernels=False):
    """With `kernels`, the CPU's pooling kernels stand in for CUDA's. Otherwise there are none."""
    log.kernels = kernels
    log.waits.clear(), log.launches.clear()
    answers = {
        "is_available": True,
        "is_bf16_supported": True,
        "current_device": 0,
        "device_count": 1,
        "_lazy_init": None,
        "is_current_stream_capturing": False,
        "max_memory_allocated": 0,
    }
    cuda = {name: lambda *_, x=x, **__: x for name, x in answers.items()}
    with (
        patch.multiple(torch.cuda, **cuda),
        patch.object(torch.Tensor, "pin_memory", torch.Tensor.clone),
        torch.autograd.set_multithreading_enabled(False),
        Literals(),
        Factories(),
    ):
        yield log
