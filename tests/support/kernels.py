"""Seeing which compiled kernels run."""

import torch

ISAS = ["baseline", "avx2", "avx512"]


def kernels_run(call):
    with torch.autograd.profiler.profile() as profile:
        result = call()
    return result, {x.name for x in profile.function_events if x.name.startswith("iou_d2::")}
