"""What happens between training steps: progress, evaluation and checkpoints."""

import logging
import math
import time
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

from detectron2.engine import HookBase
from detectron2.evaluation import inference_context
from detectron2.utils import comm
from detectron2.utils.events import EventWriter, get_event_storage
from torch import distributed

from ..checkpoint.files import Weights, read_weights, write_weights
from ..errors import UserError
from ..inference.model import InferenceSettings, TrainedModel
from .calibrating import calibrate_final
from .run_folder import RunFolder
from .validation import Validation

logger = logging.getLogger(__name__)

# The first of these that an evaluation has decides which checkpoint is best.
_MERITS = ("bbox/AP", "recovery/IoU_refined")


class StoppedEarly(Exception):
    """Leaves Detectron2's loop, once the run is complete."""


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


class EvalAndCheckpoint(HookBase):
    """Saves and evaluates periodically and at the end, and saves when asked to stop.

    Args:
        label: what every checkpoint holds besides its tensors.
        resumed: the checkpoint that the run continues from, without its tensors.
        probe_step: a further step after which to evaluate.
        patience: the run ends, with its best weights, after so many evaluations without a gain.

    Attributes:
        metrics: the evaluation of the final weights, or else the latest.
    """

    def __init__(
        self,
        folder: RunFolder,
        label: Weights,
        validation: Validation | None,
        resumed: Weights | None,
        *,
        settings: InferenceSettings,
        eval_period: int,
        period: int,
        max_to_keep: int | None = None,
        patience: int | None = None,
        probe_step: int | None = None,
    ) -> None:
        self.folder, self.label, self.validation = folder, label, validation
        self.settings = settings
        self.eval_period, self.period, self.patience = eval_period, period, patience
        self.max_to_keep, self.probe_step = max_to_keep, probe_step
        progress = resumed.training if resumed and resumed.training else {}
        self.seconds: float = progress.get("seconds", 0.0)
        self.stale: int = progress.get("stale_evaluations", 0)
        self.metrics: dict[str, float] = {}
        # Only what this run wrote is ever deleted.
        self.periodic = [folder.path / name for name in progress.get("periodic", ())]
        self.best, self.best_is_comparable = -math.inf, not folder.best.exists()
        if validation and folder.best.exists():
            earlier = read_weights(str(folder.best))
            self.best_is_comparable = earlier.scored_on in ("", validation.fingerprint)
            self.best = earlier.ap if self.best_is_comparable else self.best

    def before_train(self) -> None:
        if self.trainer.iter == self.trainer.max_iter:  # it may have stopped while evaluating
            self._evaluate_final()

    def before_step(self) -> None:
        self.step_start = time.perf_counter()

    def after_step(self) -> None:
        self.seconds += time.perf_counter() - self.step_start
        steps_done = self.trainer.iter + 1
        if steps_done == self.trainer.max_iter:
            self._finish(steps_done)
            return
        if steps_done == self.probe_step or (
            self.eval_period and steps_done % self.eval_period == 0
        ):
            self.evaluate(f"the weights after step {steps_done}")
            if self.patience and comm.all_gather(self.stale)[0] >= self.patience:
                logger.info(f"Stopping early, with the weights of {self.folder.best.name}")
                self.trainer.average = None
                self.trainer.model.load_state_dict(read_weights(str(self.folder.best)).tensors)
                self._finish(steps_done)
                raise StoppedEarly
        if self.trainer.stop_requested or (self.period and steps_done % self.period == 0):
            self.periodic.append(self.folder.periodic(steps_done))
            outdated = self.periodic[: -self.max_to_keep] if self.max_to_keep else []
            del self.periodic[: len(outdated)]
            self._save(self.periodic[-1], steps_done)
            if comm.is_main_process():
                for path in outdated:
                    path.unlink(missing_ok=True)
        if self.trainer.stop_requested:
            logger.info(f"Saved after step {steps_done}.")
            raise KeyboardInterrupt

    def _finish(self, steps_done: int) -> None:
        # Saved first, so that a fault in the evaluation costs no training.
        self._save(self.folder.final, steps_done)
        self._evaluate_final()

    def _evaluate_final(self) -> None:
        self.evaluate(str(self.folder.final))
        if self.validation and comm.is_main_process():
            calibrate_final(self.folder, self.validation)

    def _averaged(self) -> AbstractContextManager:
        return self.trainer.average.applied() if self.trainer.average else nullcontext()

    def evaluate(self, name: str) -> None:
        if self.validation is None:
            return
        if comm.get_world_size() > 1:  # each process has batch norm statistics of its own
            for buffer in self.trainer.model.buffers():
                distributed.broadcast(buffer, src=0)
        with self._averaged(), inference_context(self.trainer.model):
            trained = TrainedModel(self.trainer.model, self.settings)
            self.metrics = self.validation(trained, name, self.folder)
            merit = next((self.metrics[key] for key in _MERITS if key in self.metrics), None)
            self.stale = 0 if merit is None or merit > self.best else self.stale + 1
            if merit is not None and merit > self.best:
                state, data = self.trainer.model.state_dict(), self.validation.fingerprint
                best = replace(self.label, tensors=state, ap=merit, scored_on=data)
                write_weights(self.folder.best, best, keep_earlier=not self.best_is_comparable)
                self.best, self.best_is_comparable = merit, True
        if self.metrics:
            self.trainer.storage.put_scalars(
                **self.metrics, train_seconds=self.seconds, smoothing_hint=False
            )
        comm.synchronize()

    def _save(self, path: Path, steps_done: int) -> None:
        for name, parameter in self.trainer.model.named_parameters():
            if not parameter.isfinite().all():
                raise UserError(f"training diverged at step {steps_done}: {name} is not finite")
        if not comm.is_main_process():
            return
        training = self.trainer.state_dict() | {
            "steps_done": steps_done,
            "seconds": self.seconds,
            "stale_evaluations": self.stale,
            "periodic": [periodic.name for periodic in self.periodic],
        }
        with self._averaged():
            weights = replace(
                self.label, tensors=self.trainer.model.state_dict(), training=training
            )
            write_weights(path, weights, keep_earlier=True)
