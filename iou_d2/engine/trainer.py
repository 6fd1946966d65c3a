"""The training step, on Detectron2's loop."""

import math
import signal
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from detectron2.engine import TrainerBase, create_ddp_model
from detectron2.utils import comm
from torch import nn

from ..data.loaders import derive_seed
from ..devices import autocast
from ..errors import UserError
from .averaging import WeightAverage

# A total loss has exploded if it is above this, and a hundred times what it began as.
_EXPLODED = 1e4


class Trainer(TrainerBase):
    """Mixed precision on any device, with each step's randomness fixed by the seed and the step.

    Attributes:
        stop_requested: whether any process has had Ctrl-C or SIGTERM. A hook acts on it.
    """

    def __init__(
        self,
        model: nn.Module,
        data_loader: Iterable[list[dict]],
        optimizer: torch.optim.Optimizer,
        *,
        seed: int = 0,
        dtype: torch.dtype | None = None,
        clip_grad_norm: float | None = None,
        average: WeightAverage | None = None,
        ddp: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.model, self.data_loader, self.optimizer = model.train(), data_loader, optimizer
        self.seed, self.dtype = seed, dtype
        self.clip_grad_norm, self.average = clip_grad_norm, average
        self.device = next(model.parameters()).device
        self.scaler = torch.GradScaler(self.device.type, enabled=dtype == torch.float16)
        options = dict(ddp or {})
        if "broadcast_buffers" in options:  # Detectron2's key, which PyTorch has renamed
            options["forward_sync_buffers"] = options.pop("broadcast_buffers")
        if self.device.type != "cuda":
            options["device_ids"] = None
        self.parallel_model = create_ddp_model(model, **options)
        self.stop_requested = self._signalled = False
        self._batches: Iterator[list[dict]] = iter(())
        self._first_loss: float | None = None

    def after_train(self) -> None:
        super().after_train()
        self._batches = iter(())  # ends the loader's workers

    def run_step(self) -> None:
        start = time.perf_counter()
        if (batch := next(self._batches, None)) is None:  # a user's loader may end with its epoch
            self._batches = iter(self.data_loader)
            batch = next(self._batches)
        data_time = time.perf_counter() - start
        torch.manual_seed(derive_seed(self.seed, self.iter, comm.get_rank()))
        self.optimizer.zero_grad()
        try:
            with autocast(self.device, self.dtype):
                losses = self.parallel_model(batch)
        except FloatingPointError as error:  # from Detectron2's own RPN
            raise self._diverged("its boxes are not finite") from error
        total: Any = sum(losses.values())
        self.scaler.scale(total).backward()
        for hook in self._hooks:
            getattr(hook, "after_backward", lambda: None)()
        self._record(losses, data_time)
        if self.clip_grad_norm:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.model.parameters(), self.clip_grad_norm, foreach=True)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        if self.average:
            self.average.update(self.iter + 1)

    def _record(self, losses: dict[str, torch.Tensor], data_time: float) -> None:
        """One exchange tells every process of the losses, of divergence and of a signal."""
        flag = torch.full((), float(self._signalled), device=self.device)
        shared = torch.stack([flag, *(loss.detach().float() for loss in losses.values())])
        if comm.get_world_size() > 1:
            torch.distributed.all_reduce(shared)
        signalled, *values = (shared / comm.get_world_size()).tolist()
        self.stop_requested = signalled > 0
        means = dict(zip(losses, values, strict=True))
        self._first_loss = self._first_loss or sum(values)
        limit = max(_EXPLODED, 100 * self._first_loss)
        bad = {name: loss for name, loss in means.items() if not -math.inf < loss < limit}
        if bad:
            raise self._diverged(", ".join(f"{name} is {loss:.3g}" for name, loss in bad.items()))
        self.storage.put_scalars(total_loss=sum(values), data_time=data_time, **means)

    def _diverged(self, sign: str) -> UserError:
        return UserError(
            f"training diverged at step {self.iter + 1}: {sign}. The rate is likely too high: "
            "lower optimizer.lr, or set train.clip_grad_norm."
        )

    @contextmanager
    def deferring_signals(self) -> Iterator[None]:
        """Ctrl-C and SIGTERM wait for the end of the step. A second Ctrl-C does not."""

        def defer(*_: object) -> None:
            self._signalled = True
            if comm.get_world_size() == 1:
                signal.signal(signal.SIGINT, signal.default_int_handler)

        in_main_thread = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if in_main_thread else ()
        before = {number: signal.signal(number, defer) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def state_dict(self) -> dict[str, Any]:
        return {
            "optimizer": self.optimizer.state_dict()["state"],
            "scaler": self.scaler.state_dict(),
            "loss_normalizer": getattr(self.model, "loss_normalizer", None),
            "hooks": super().state_dict().get("hooks", {}),
            "unaveraged": self.average.latest() if self.average else None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Takes the optimiser's moments but not its settings, which stay the config's."""
        super().load_state_dict({"iteration": state["steps_done"], "hooks": state.get("hooks", {})})
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state["optimizer"]})
        for group in self.optimizer.param_groups:
            group["initial_lr"] = group["lr"]  # a scheduler that starts late looks for this
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        if state["loss_normalizer"] is not None:
            self.model.loss_normalizer = state["loss_normalizer"]
        if state.get("unaveraged"):
            self.model.load_state_dict(state["unaveraged"], strict=False)
