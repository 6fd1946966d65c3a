"""The device and the precision that a config's `train` section asks for."""

import ctypes
import platform

import torch
from detectron2.utils import comm
from omegaconf import DictConfig

from ..errors import UserError

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise UserError(
            f"train.device must be auto, cpu, cuda or the like, not {name!r}"
        ) from error
    if device.type != "cuda":
        return device
    if not torch.cuda.is_available():
        raise UserError(f"train.device is {name}, but PyTorch sees no GPU. Set train.device=auto.")
    return device if device.index is not None else torch.device("cuda", comm.get_local_rank())


def has_bfloat16(device: torch.device) -> bool:
    """Whether it is in the hardware. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def mixed_dtype(amp: DictConfig, device: torch.device, *, training: bool) -> torch.dtype | None:
    """The dtype for autocast, or None for float32."""
    key = "enabled" if training else "inference"
    if amp[key] not in (True, False, "auto") or amp.dtype not in (*_DTYPES, "auto"):
        raise UserError(
            f"train.amp.{key} must be True, False or auto, and train.amp.dtype bfloat16, float16 "
            "or auto"
        )
    on_gpu = device.type == "cuda"
    if not amp[key] or (amp[key] == "auto" and not (on_gpu or has_bfloat16(device))):
        return None
    natural = torch.float16 if on_gpu and not has_bfloat16(device) else torch.bfloat16
    return _DTYPES.get(amp.dtype, natural)


def autocast(device: torch.device, dtype: torch.dtype | None) -> torch.autocast:
    return torch.autocast(device.type, dtype, enabled=dtype is not None)


def keep_freed_memory() -> None:
    """Stops glibc from unmapping each large tensor, only to fault it in again at the next layer."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(mmap_max, 0)
        mallopt(trim_threshold, 2**31 - 1)
