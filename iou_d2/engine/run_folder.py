"""The files of a run, and the rules that keep one job from damaging another's."""

import json
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

from detectron2.utils import comm

from ..checkpoint.files import Weights, read_weights
from ..config.saving import is_saved_config
from ..config.yaml_files import read_as_data
from ..errors import UserError
from ..files import write_text
from ..outputs import owning

logger = logging.getLogger(__name__)


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.config = self.path / "config.yaml"
        self.plan = self.path / "plan.json"
        self.sides = self.path / "split.json"
        self.final = self.path / "model_final.pth"
        self.best = self.path / "model_best.pth"
        self.metrics = self.path / "metrics.json"
        self.results = self.path / "coco_instances_results.json"

    def periodic(self, steps_done: int) -> Path:
        return self.path / f"model_{steps_done - 1:07d}.pth"

    def periodic_checkpoints(self) -> list[Path]:
        """Oldest first."""
        return sorted(self.path.glob("model_" + "[0-9]" * 7 + ".pth"))

    def weight_files(self) -> list[Path]:
        return sorted([*self.path.glob("model_*.pth"), *self.path.glob("model_*.pkl")])

    def taken(self) -> list[Path]:
        """What is here under the names that a training or an evaluation writes."""
        return [
            *self.weight_files(),
            *(
                path
                for path in (self.results, self.metrics, self.config, self.sides)
                if path.exists()
            ),
        ]

    def latest(self) -> Weights | None:
        """The checkpoint with the most training. Every one that has its name is whole."""
        paths = [*self.periodic_checkpoints()[-1:], *filter(Path.exists, [self.final])]
        checkpoints = [read_weights(str(path)) for path in paths]
        for checkpoint in checkpoints:
            if checkpoint.training is None:
                raise UserError(
                    f"{checkpoint.source} was not written by iou_d2 and cannot be resumed. Give it "
                    "as train.init_checkpoint, with another train.output_dir."
                )
        return max(
            checkpoints,
            key=lambda checkpoint: (checkpoint.training or {})["steps_done"],
            default=None,
        )

    def resume_point(self, resume: bool) -> Weights | None:
        """Raises unless a training may write here."""
        if resume and (latest := self.latest()) and not self._has_foreign_config():
            logger.info(f"Resuming from {latest.source}")
            return latest
        taken = self.taken()
        # A training that died before its first checkpoint leaves nothing of worth.
        if taken and not (
            self._is_training() and set(taken) <= {self.config, self.metrics, self.sides}
        ):
            ours = self.weight_files() and not resume and not self._has_foreign_config()
            raise UserError(
                f"{self.path} already holds a run or results ({taken[0].name}). "
                f"{'Continue it with --resume, or choose' if ours else 'Choose'} another "
                "train.output_dir."
            )
        if resume:
            logger.warning(f"There is no checkpoint to resume in {self.path}: starting from step 1")
        return None

    def _is_training(self) -> bool:
        return is_saved_config(self.config) and not read_as_data(self.config).get("evaluated")

    def _has_foreign_config(self) -> bool:
        return self.config.exists() and not is_saved_config(self.config)

    def for_evaluation(self) -> "RunFolder":
        """This folder or, if a job has used it, the first free one of eval_1, eval_2, ... in it."""
        if not self.taken():
            return self
        paths = (self.path / f"eval_{k}" for k in count(1))
        return RunFolder(next(path for path in paths if not path.exists()))

    def rewind_metrics(self, steps_done: int) -> None:
        """Drops the lines of steps that will be run again, and any line cut short."""
        lines = (json.dumps(row) + "\n" for row in self.history() if row["iteration"] < steps_done)
        write_text(self.metrics, "".join(lines))

    def history(self) -> list[dict]:
        if not self.metrics.exists():
            return []
        rows = []
        for line in self.metrics.read_bytes().splitlines():
            with suppress(ValueError, TypeError):
                if "iteration" in (row := json.loads(line)):
                    rows.append(row)
        return rows

    @contextmanager
    def owned(self) -> Iterator[None]:
        """Keeps other jobs out, and copies the main process's messages to log.txt."""
        with ExitStack() as stack:
            if comm.is_main_process():
                stack.enter_context(owning(self.path))
                stack.callback(self._stop_logging)
            yield

    def start_logging(self) -> None:
        """Once the folder is known to be ours to write in."""
        if comm.is_main_process():
            self._log = logging.FileHandler(
                self.path / "log.txt", encoding="utf-8", errors="backslashreplace"
            )
            self._log.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
            logging.getLogger("iou_d2").addHandler(self._log)

    def _stop_logging(self) -> None:
        if handler := vars(self).pop("_log", None):
            logging.getLogger("iou_d2").removeHandler(handler)
            with suppress(OSError):  # a full disk has its own message
                handler.close()
