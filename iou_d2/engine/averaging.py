"""An exponential moving average of a model's weights."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn


class WeightAverage:
    """Of the weights that train. The decay starts low, so that the start is soon forgotten."""

    def __init__(self, model: nn.Module, decay: float) -> None:
        self.decay = decay
        self.weights = {
            k: weight.detach() for k, weight in model.named_parameters() if weight.requires_grad
        }
        self.means = [weight.clone() for weight in self.weights.values()]

    def update(self, steps_done: int) -> None:
        decay = min(self.decay, steps_done / (steps_done + 10))
        get_ema_multi_avg_fn(decay)(self.means, list(self.weights.values()), steps_done)

    def latest(self) -> dict[str, Tensor]:
        return {name: weight.to("cpu", copy=True) for name, weight in self.weights.items()}

    @contextmanager
    def applied(self) -> Iterator[None]:
        """The model has the averages meanwhile."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    @torch.no_grad()
    def _swap(self) -> None:
        for weight, mean in zip(self.weights.values(), self.means, strict=True):
            held = weight.clone()
            weight.copy_(mean)
            mean.copy_(held)
