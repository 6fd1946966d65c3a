"""The training step, on Detectron2's loop."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from detectron2.engine import TrainerBase, create_ddp_model
from detectron2.utils import comm
from omegaconf import DictConfig

from ..config import build
from ..config.nodes import plain
from ..data.loaders import derive_seed
from ..errors import UserError
from ..modeling.detector import Detector
from .hardware import autocast, mixed_dtype


class Trainer(TrainerBase):
    """Mixed precision on any device, with each step's randomness fixed by the seed and the step.

    Attributes:
        stop_requested: whether any process has had Ctrl-C or SIGTERM. A hook acts on it.
    """

    def __init__(self, model: Detector, cfg: DictConfig, batches: Iterator[list[dict]]) -> None:
        super().__init__()
        self.model = model.train()
        self.batches = batches
        self.seed: int = cfg.train.seed
        self.clip_grad_norm: float | None = cfg.train.clip_grad_norm
        self.optimizer = build(cfg, "optimizer", **{"params.model": model})
        self.dtype = mixed_dtype(cfg.train.amp, model.device, training=True)
        self.scaler = torch.GradScaler(model.device.type, enabled=self.dtype == torch.float16)
        on_cpu = {} if model.device.type == "cuda" else {"device_ids": None}
        self.parallel_model = create_ddp_model(model, **plain(cfg.train.ddp), **on_cpu)
        self.stop_requested = self._signalled = False

    def run_step(self) -> None:
        start = time.perf_counter()
        batch = next(self.batches)
        data_time = time.perf_counter() - start
        torch.manual_seed(derive_seed(self.seed, self.iter, comm.get_rank()))
        self.optimizer.zero_grad()
        with autocast(self.model.device, self.dtype):
            losses = self.parallel_model(batch)
        self.scaler.scale(sum(losses.values())).backward()
        self._record(losses, data_time)
        if self.clip_grad_norm:
            self.scaler.unscale_(self.optimizer)
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.clip_grad_norm)
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def _record(self, losses: dict[str, torch.Tensor], data_time: float) -> None:
        """One exchange tells every process of the losses, of divergence and of a signal."""
        flag = torch.tensor(float(self._signalled), device=self.model.device)
        shared = torch.stack([flag, *(x.detach().float() for x in losses.values())])
        if comm.get_world_size() > 1:
            torch.distributed.all_reduce(shared)
        signalled, *values = (shared / comm.get_world_size()).tolist()
        self.stop_requested = signalled > 0
        means = dict(zip(losses, values, strict=True))
        if diverged := [f"{name} is {x}" for name, x in means.items() if not math.isfinite(x)]:
            raise UserError(
                f"training diverged at step {self.iter + 1}: {', '.join(diverged)}. "
                "Lower optimizer.lr, or set train.clip_grad_norm."
            )
        self.storage.put_scalars(total_loss=sum(values), data_time=data_time, **means)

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
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Takes the optimiser's moments but not its settings, which stay the config's."""
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state["optimizer"]})
        for group in self.optimizer.param_groups:
            group["initial_lr"] = group["lr"]  # a scheduler that starts late looks for this
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        if state["loss_normalizer"] is not None:
            self.model.loss_normalizer = state["loss_normalizer"]
