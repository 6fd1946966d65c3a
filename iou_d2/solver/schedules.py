"""The learning rate over a run."""

from fvcore.common.param_scheduler import ParamScheduler


class Warmup(ParamScheduler):
    """A linear warm-up that lasts `warmup_iters` however long the run is, then `scheduler`."""

    def __init__(
        self, *, scheduler: ParamScheduler, warmup_iters: int, warmup_factor: float, max_iter: int
    ) -> None:
        self.scheduler = scheduler
        self.warmup_iters = warmup_iters
        self.warmup_factor = warmup_factor
        self.max_iter = max_iter

    def __call__(self, where: float) -> float:
        iteration = round(where * self.max_iter)
        if iteration >= self.warmup_iters:
            return self.scheduler(where)
        progress = iteration / self.warmup_iters
        return self.scheduler(0.0) * (progress + (1 - progress) * self.warmup_factor)
