"""The device and the precision that a config's `train` section asks for."""

import torch
from omegaconf import DictConfig

from .errors import UserError

# Images in one pass at test. So many fit any GPU that could train the model.
TEST_BATCH = 8

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
        if device.type != "cuda":
            torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        raise UserError(
            f"train.device must be auto, cpu, cuda or the like, not {name!r}"
        ) from error
    if device.type != "cuda":
        return device
    if not torch.cuda.is_available():
        raise UserError(f"train.device is {name}, but PyTorch sees no GPU. Set train.device=auto.")
    return device if device.index is not None else torch.device("cuda", torch.cuda.current_device())


def has_bfloat16(device: torch.device) -> bool:
    """Whether it is in the hardware. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def mixed_dtype(amp: DictConfig, device: torch.device, *, training: bool) -> torch.dtype | None:
    """The dtype for autocast, or None for float32."""
    key = "enabled" if training else "inference"
    # None is auto, in a form that Detectron2's own script takes for off.
    setting = "auto" if amp[key] is None else amp[key]
    if setting not in (True, False, "auto") or amp.dtype not in (*_DTYPES, "auto"):
        raise UserError(
            f"train.amp.{key} must be True, False or auto, and train.amp.dtype bfloat16, float16 "
            "or auto"
        )
    on_gpu = device.type == "cuda"
    if not setting or (setting == "auto" and not (on_gpu or has_bfloat16(device))):
        return None
    natural = torch.float16 if on_gpu and not has_bfloat16(device) else torch.bfloat16
    return _DTYPES.get(amp.dtype, natural)


def autocast(device: torch.device, dtype: torch.dtype | None) -> torch.autocast:
    return torch.autocast(device.type, dtype, enabled=dtype is not None)
