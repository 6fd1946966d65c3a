"""Muon for hidden matrices, with AdamW for the other weights.

PyTorch's Muon takes neither convolutions nor other weights. timm's always multiplies in bfloat16,
which makes its step thirty times slower than this one on a CPU that lacks that type.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim.adamw import adamw

from ..devices import has_bfloat16

# Each round maps a singular value s to a s + b s^3 + c s^5. Together they take all from 0.005 to 1
# to between 0.44 and 1.56. They are the first four of Polar Express (Amsel et al. 2025), applied to
# s / 1.02 so that rounding errors cannot grow.
_ROUNDS = [
    (8.1247, -22.2350, 15.6695),
    (4.0266, -2.7778, 0.4934),
    (3.8713, -2.7411, 0.4998),
    (3.2533, -2.3450, 0.4619),
]
# The root mean square of a typical AdamW update, so that both take the same kind of rate.
_UPDATE_SIZE = 0.2


class Muon(optim.Optimizer):
    """Muon (Jordan et al. 2024) for groups that are marked `orthogonal`, and AdamW for the rest.

    Muon moves a weight matrix about equally far along all the directions of its momentum, which
    decays by the first of `betas`. The settings are those of `torch.optim.AdamW`.
    """

    def __init__(
        self,
        params: Iterable,
        lr: float = 1e-3,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        fused: bool | None = None,
    ) -> None:
        settings = {"lr": lr, "betas": tuple(betas), "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, settings | {"fused": fused})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        by_shape = defaultdict(list)
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if group.get("orthogonal"):
                for weight in weights:
                    by_shape[weight.shape].append((weight, group))
            else:
                self._move_by_adamw(weights, group)
        for members in by_shape.values():
            self._move_matrices(members)
        return loss

    def _state_of(self, weight: Tensor, *moments: str) -> dict[str, Tensor]:
        if not (state := self.state[weight]):
            state["step"] = torch.zeros(
                (), device=weight.device if self.defaults["fused"] else "cpu"
            )
            state.update({name: torch.zeros_like(weight) for name in moments})
        return state

    def _move_by_adamw(self, weights: list[Any], group: dict[str, Any]) -> None:
        states = [self._state_of(weight, "exp_avg", "exp_avg_sq") for weight in weights]
        adamw(
            weights,
            [weight.grad for weight in weights],
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [],
            [state["step"] for state in states],
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            amsgrad=False,
            maximize=False,
            **{key: group[key] for key in ("lr", "eps", "weight_decay", "fused")},
        )

    def _move_matrices(self, members: list[tuple[Any, dict[str, Any]]]) -> None:
        """Weights of one shape, each with its group."""
        ahead = []
        for weight, group in members:
            decay = group["betas"][0]
            momentum = self._state_of(weight, "exp_avg")["exp_avg"].lerp_(weight.grad, 1 - decay)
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
