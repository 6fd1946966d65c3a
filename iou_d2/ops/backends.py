"""Whether a compiled kernel or its plain PyTorch reference serves a tensor."""

import logging
import os
from functools import cache

import torch
from torch import Tensor

from .library import HAS_EXTENSION, kernels
from .reference_pooling import EXACT, reference_pool_pyramid

logger = logging.getLogger(__name__)

# "1" uses the CUDA kernels unchecked, and "0" none. Otherwise PrRoIPool's is used once proven.
CUDA_KERNELS = os.environ.get("IOU_D2_CUDA_KERNELS", "")


def has_kernels(tensor: Tensor) -> bool:
    """For pooling. An export holds only standard operators, so that it runs anywhere."""
    return may_use_kernels() and (tensor.is_cpu or (tensor.is_cuda and CUDA_KERNELS == "1"))


def may_use_kernels() -> bool:
    return HAS_EXTENSION and not torch.compiler.is_exporting()


def has_prroi_kernels(tensor: Tensor) -> bool:
    undecided = may_use_kernels() and tensor.is_cuda and CUDA_KERNELS not in ("0", "1")
    if not undecided:
        return has_kernels(tensor)
    if torch.compiler.is_compiling():  # as a decorator, this would import the compiler at start-up
        return torch.compiler.disable(prroi_kernels_work)(tensor.device)
    return prroi_kernels_work(tensor.device)


@cache
def prroi_kernels_work(device: torch.device) -> bool:
    """Compares the output and both gradients with the reference's, once for each device."""
    try:
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast(device.type, enabled=False),
        ):
            for dtype, layout, tolerance in [
                (torch.float32, torch.contiguous_format, 1e-4),
                (torch.float32, torch.channels_last, 1e-4),
                (torch.float16, torch.channels_last, 1e-2),
                (torch.bfloat16, torch.channels_last, 5e-2),
            ]:
                _compare_on_a_hard_case(device, dtype, layout, tolerance)
    except RuntimeError as error:
        cause = str(error).splitlines()[0].partition(". ")[0]
        logger.warning(f"PrRoIPool uses plain PyTorch on {device}, not its kernels: {cause}")
        return False
    return True


def _compare_on_a_hard_case(
    device: torch.device, dtype: torch.dtype, layout: torch.memory_format, tolerance: float
) -> None:
    rng = torch.Generator().manual_seed(0)

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=rng, device="cpu").to(device, dtype)

    boxes = [
        [0, 2.3, 4.1, 30.7, 21.9],  # ordinary
        [1, -9.0, -7.5, 80.0, 60.0],  # past every border
        [0, 10.2, 3.0, 10.3, 33.0],  # thin
        [1, 20.0, 20.0, 12.0, 25.0],  # inverted
        [1, 300.0, 300.0, 340.0, 320.0],  # off the map
        [0, 5.5, 6.5, 28.0, 19.0],  # overlaps the first
    ]
    maps = [noise(2, 70, *size).contiguous(memory_format=layout) for size in [(19, 23), (9, 11)]]
    leaves = [leaf.requires_grad_() for leaf in [*maps, torch.tensor(boxes, device=device)]]
    levels, grad = torch.tensor([0, 1, 0, 1, 0, 0], device=device), noise(len(boxes), 70, 7, 5)
    results = []
    for pool in (kernels.pool, reference_pool_pyramid):
        output = pool(leaves[:2], leaves[2], levels, [0.5, 0.25], 7, 5, EXACT, True)
        results.append([output, *torch.autograd.grad(output, leaves, grad)])
    names = ["output", "feature gradient", "feature gradient", "box gradient"]
    for name, got, wanted in zip(names, *results, strict=True):
        if not (got - wanted).abs().max() <= tolerance * wanted.abs().max():
            raise RuntimeError(f"their {name} differs in {dtype}")
