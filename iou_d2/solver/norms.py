"""Batch norms' statistics, measured anew for the trained weights."""

from detectron2.engine import HookBase
from detectron2.utils.events import EventStorage
from fvcore.nn.precise_bn import get_bn_modules, update_bn_stats


class PreciseNorms(HookBase):
    """Detectron2's precise batch norm, on the trainer's own model and batches."""

    def __init__(self, *, period: int, batches: int) -> None:
        self.period, self.batches = period, batches

    def after_step(self) -> None:
        done, model = self.trainer.iter + 1, self.trainer.model
        due = done == self.trainer.max_iter or (self.period and done % self.period == 0)
        if due and get_bn_modules(model):
            with EventStorage():  # takes what these passes log
                update_bn_stats(model, iter(self.trainer.data_loader), self.batches)
