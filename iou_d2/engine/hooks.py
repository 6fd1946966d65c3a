"""What happens between training steps: progress, evaluation and checkpoints."""

import logging
import math
import time
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

from detectron2.engine import HookBase
from detectron2.utils import comm
from detectron2.utils.events import EventWriter, get_event_storage
from omegaconf import DictConfig
from torch import distributed

from ..data.dataset import Category, Dataset
from ..errors import UserError
from .evaluation import evaluate
from .run_folder import RunFolder, save_checkpoint
from .weight_files import read_weights

logger = logging.getLogger(__name__)


class ProgressLine(EventWriter):
    """The step, the time left and the losses."""

    def __init__(self, start_iter: int, max_iter: int) -> None:
        self.start_iter = self.shown = start_iter
        self.max_iter = max_iter
        self.start = time.perf_counter()

    def write(self) -> None:
        storage = get_event_storage()
        steps_done, last = storage.latest().get("total_loss", (0, -1))[1] + 1, self.shown
        self.shown = max(steps_done, last)
        if steps_done <= last:
            return
        pace = (time.perf_counter() - self.start) / (steps_done - self.start_iter)
        left = timedelta(seconds=round(pace * (self.max_iter - steps_done)))
        losses = "  ".join(
            f"{name.removeprefix('loss_')} {history.median(20):.3f}"
            for name, history in storage.histories().items()
            if name.startswith("loss_")
        )
        logger.info(f"step {steps_done}/{self.max_iter}  {left} left  {losses}")


class Milestones(HookBase):
    """Saves and evaluates periodically and at the end, and saves when asked to stop.

    Attributes:
        metrics: the latest evaluation.
    """

    def __init__(
        self,
        cfg: DictConfig,
        folder: RunFolder,
        classes: Sequence[Category],
        val: Dataset | None,
        resumed: dict[str, Any],
    ) -> None:
        self.cfg, self.folder, self.classes, self.val = cfg, folder, classes, val
        has_best = resumed and folder.best.exists()
        self.best_ap = read_weights(str(folder.best)).ap if has_best else -math.inf
        self.seconds: float = resumed.get("seconds", 0.0)
        self.metrics: dict[str, float] = {}

    def before_train(self) -> None:
        if self.trainer.iter == self.trainer.max_iter:  # it may have stopped while evaluating
            self.evaluate()

    def before_step(self) -> None:
        self.step_start = time.perf_counter()

    def after_step(self) -> None:
        self.seconds += time.perf_counter() - self.step_start
        steps_done, train = self.trainer.iter + 1, self.cfg.train
        if steps_done == train.max_iter:
            # Saved first, so that a fault in the evaluation costs no training.
            self._save(self.folder.final, steps_done)
            self.evaluate()
            return
        if train.eval_period and steps_done % train.eval_period == 0:
            self.evaluate()
        period = train.checkpointer.period
        if self.trainer.stop_requested or (period and steps_done % period == 0):
            self._save(self.folder.periodic(steps_done), steps_done)
            self._prune()
        if self.trainer.stop_requested:
            logger.info(f"Saved after step {steps_done}. Continue with --resume.")
            raise KeyboardInterrupt

    def evaluate(self) -> None:
        if self.val is None:
            return
        if comm.get_world_size() > 1:  # each process has batch norm statistics of its own
            for buffer in self.trainer.model.buffers():
                distributed.broadcast(buffer, src=0)
        self.metrics = evaluate(self.trainer.model, self.cfg, self.val, self.folder.results)
        if self.metrics:
            self.trainer.storage.put_scalars(
                **self.metrics, train_seconds=self.seconds, smoothing_hint=False
            )
            if self.metrics["bbox/AP"] > self.best_ap:
                self.best_ap = self.metrics["bbox/AP"]
                save_checkpoint(
                    self.folder.best, self.trainer.model, self.cfg, self.classes, ap=self.best_ap
                )
        comm.synchronize()

    def _save(self, path: Path, steps_done: int) -> None:
        for name, parameter in self.trainer.model.named_parameters():
            if not parameter.isfinite().all():
                raise UserError(f"training diverged at step {steps_done}: {name} is not finite")
        progress = {"steps_done": steps_done, "seconds": self.seconds}
        save_checkpoint(
            path,
            self.trainer.model,
            self.cfg,
            self.classes,
            training=self.trainer.state_dict() | progress,
        )

    def _prune(self) -> None:
        keep = self.cfg.train.checkpointer.max_to_keep
        if keep and comm.is_main_process():
            for path in self.folder.periodic_checkpoints()[:-keep]:
                path.unlink()
