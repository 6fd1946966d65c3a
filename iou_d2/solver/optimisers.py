"""AdamW, and Muon on top of it."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, optim

from ..engine.hardware import has_bfloat16

# Each round maps a singular value s to a s + b s^3 + c s^5. Together they take all from 0.005 to 1
# to about 1. They are the first four of Polar Express (Amsel et al. 2025), applied to s / 1.02 so
# that rounding errors cannot grow.
_ROUNDS = [
    (8.1247, -22.2350, 15.6695),
    (4.0266, -2.7778, 0.4934),
    (3.8713, -2.7411, 0.4998),
    (3.2533, -2.3450, 0.4619),
]
# The root mean square of a typical AdamW update, so that both take the same kind of rate.
_UPDATE_SIZE = 0.2


class AdamW(optim.AdamW):
    """Hands convolution weights to the fused step in their channels-last order.

    Otherwise PyTorch's CPU kernel copies each gradient first, which takes longer than the step.
    """

    def _init_group(self, group: dict[str, Any], *tensor_lists: list[Tensor]) -> bool:  # type: ignore[override]
        has_complex = super()._init_group(group, *tensor_lists)
        flips = [x.is_contiguous(memory_format=torch.channels_last) for x in tensor_lists[0]]
        for tensors in tensor_lists:
            tensors[:] = [
                x.permute(0, 2, 3, 1) if x.dim() == 4 and flip else x
                for x, flip in zip(tensors, flips, strict=False)
            ]
        return has_complex


class Muon(AdamW):
    """Muon (Jordan et al. 2024) for groups that are marked `orthogonal`, and AdamW for the rest.

    Muon moves a weight matrix about equally far along all the directions of its momentum, which
    decays by the first of `betas`. PyTorch's own takes neither convolutions nor other weights.
    """

    def __init__(self, *args: Any, **settings: Any) -> None:
        super().__init__(*args, **settings)
        # A gradient scaler must then unscale the gradients itself, and skip steps that overflow.
        self._step_supports_amp_scaling = False

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        groups = self.param_groups
        self.param_groups = [x for x in groups if not x.get("orthogonal")]
        try:
            loss = super().step(closure)
        finally:
            self.param_groups = groups
        alike = defaultdict(list)
        for group in groups:
            for weight in group["params"] if group.get("orthogonal") else ():
                if weight.grad is not None:
                    alike[weight.shape].append((weight, group))
        for members in alike.values():
            self._move(members)
        return loss

    @torch.no_grad()
    def _move(self, members: list[tuple[Any, dict[str, Any]]]) -> None:
        """Weights of one shape, each with its group."""
        ahead = []
        for weight, group in members:
            state, decay = self.state[weight], group["betas"][0]
            if not state:
                state.update(step=torch.zeros(()), exp_avg=torch.zeros_like(weight))
            momentum = state["exp_avg"].lerp_(weight.grad, 1 - decay)
            ahead.append(weight.grad.lerp(momentum, decay).movedim(1, -1))  # channels last
        updates = orthogonalised(torch.stack(ahead).flatten(2))
        size = _UPDATE_SIZE * max(updates.shape[1:]) ** 0.5
        for (weight, group), update in zip(members, updates, strict=True):
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.add_(update.view(ahead[0].shape).movedim(-1, 1), alpha=-group["lr"] * size)


def orthogonalised(matrices: Tensor) -> Tensor:
    """[N, A, B] -> roughly U V^T, for each one's singular value decomposition U S V^T."""
    x = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-12)
    x = x.to(torch.bfloat16 if has_bfloat16(x.device) else x.dtype)
    is_tall = x.shape[1] > x.shape[2]
    # Two rounds at a time on the smaller Gram matrix. More would be too inexact in bfloat16.
    for first, second in (_ROUNDS[:2], _ROUNDS[2:]):
        gram = x.mT @ x if is_tall else x @ x.mT
        factor = _polynomial(gram, *first)
        factor = factor @ _polynomial(factor @ gram @ factor, *second)
        x = x @ factor if is_tall else factor @ x
    return x.to(matrices.dtype)


def _polynomial(gram: Tensor, a: float, b: float, c: float) -> Tensor:
    result = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
    result.diagonal(0, 1, 2).add_(a)
    return result
