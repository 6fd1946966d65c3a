"""The files of a run, and the rules that keep one run from damaging another."""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

import torch
from detectron2.utils import comm
from omegaconf import DictConfig
from torch import nn

from ..config.loading import is_saved_config
from ..data.dataset import Category
from ..errors import UserError
from ..files import replacing, write_text
from .weight_files import FORMAT_VERSION, Weights, read_weights
from .weights import wiring


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.config = self.path / "config.yaml"
        self.final = self.path / "model_final.pth"
        self.best = self.path / "model_best.pth"
        self.metrics = self.path / "metrics.json"
        self.results = self.path / "coco_instances_results.json"

    def periodic(self, steps_done: int) -> Path:
        return self.path / f"model_{steps_done - 1:07d}.pth"

    def periodic_checkpoints(self) -> list[Path]:
        """Oldest first."""
        return sorted(self.path.glob("model_" + "[0-9]" * 7 + ".pth"))

    def has_weights(self) -> bool:
        return any(self.path.glob("model_*.pth")) or any(self.path.glob("model_*.pkl"))

    def has_foreign_config(self) -> bool:
        return self.config.exists() and not is_saved_config(self.config)

    def holds_a_run(self) -> bool:
        """Whether a training, ours or not, has written here. An evaluation alone is no run."""
        signs = ("*.pth", "*.pkl", "events.out.tfevents*")
        return self.has_foreign_config() or any(any(self.path.glob(x)) for x in signs)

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
        return max(checkpoints, key=lambda x: (x.training or {})["steps_done"], default=None)

    def for_evaluation(self) -> "RunFolder":
        """This folder or, if it holds a run, the first free one of eval_1, eval_2, ... in it."""
        if not self.holds_a_run():
            return self
        return RunFolder(next(x for k in count(1) if not (x := self.path / f"eval_{k}").exists()))

    def rewind_metrics(self, steps_done: int) -> None:
        """Drops the lines of steps that will be run again, and any line cut short."""
        kept = []
        for line in self.metrics.read_text().splitlines() if self.metrics.exists() else []:
            with suppress(ValueError):
                if steps_done and json.loads(line)["iteration"] < steps_done:
                    kept.append(line + "\n")
        write_text(self.metrics, "".join(kept))

    @contextmanager
    def logging(self) -> Iterator[None]:
        """Copies the main process's messages to log.txt."""
        if not comm.is_main_process():
            yield
            return
        self.path.mkdir(parents=True, exist_ok=True)
        handler = logging.FileHandler(self.path / "log.txt", encoding="utf-8")
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
        logging.getLogger("iou_d2").addHandler(handler)
        try:
            yield
        finally:
            logging.getLogger("iou_d2").removeHandler(handler)
            with suppress(OSError):  # a full disk has its own message
                handler.close()


def save_checkpoint(
    path: Path,
    model: nn.Module,
    cfg: DictConfig,
    classes: Sequence[Category],
    **extras: Any,
) -> None:
    """Holds only tensors and built-in types. Detectron2 reads `model` from it as it is.

    `extras` are further fields of :class:`Weights`.
    """
    if not comm.is_main_process():
        return
    tensors = model.state_dict()
    tensors.update({name: x.cpu().contiguous() for name, x in tensors.items()})
    content = {
        "format_version": FORMAT_VERSION,
        "model": tensors,
        "classes": list(classes),
        "trained_with": wiring(cfg),
        **extras,
    }
    with replacing(path) as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:  # PyTorch's archive writer hides the cause behind its own
            raise error.__context__ or error from None
