"""A trained detector, applied to images in memory."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import batched
from pathlib import Path
from typing import Any, overload

import numpy as np

from ..calibration import Promise, Rule, choose_rule
from ..devices import TEST_BATCH
from ..errors import UserError
from ..modeling import BoxRefiner
from .opening import open_run
from .refiner import ArrayInterface


class Predictor(ArrayInterface):
    """Called like Detectron2's `DefaultPredictor`, with the run's own resizing and colour order.

    It takes the arguments of :func:`open_run`. Threads can share it.
    """

    def __init__(self, run_dir: str | Path, **options: Any) -> None:
        super().__init__(open_run(run_dir, **options))
        if isinstance(self.model, BoxRefiner):
            raise UserError(f"{run_dir} has no detector, only a refiner: use `refine` or Refiner")

    @overload
    def __call__(self, images: np.ndarray) -> Any: ...
    @overload
    def __call__(self, images: Sequence[np.ndarray]) -> list[dict]: ...
    def __call__(self, images: np.ndarray | Sequence[np.ndarray]) -> dict | list[dict]:
        """An [H, W, 3] BGR image -> {"instances": Instances}. Several images -> a list of those."""
        if isinstance(images, np.ndarray) and images.ndim < 4:
            return self([images])[0]
        if not isinstance(images, np.ndarray | list | tuple):
            raise UserError(f"expected a BGR array or a list of them, not {type(images).__name__}")
        # Only images of one size share a pass: padding would change their results.
        by_size = defaultdict(list)
        for index, image in enumerate(images):
            by_size[np.shape(image)[:2]].append(index)
        outputs: dict[int, dict] = {}
        for indices in by_size.values():
            for batch in batched(indices, TEST_BATCH):
                inputs = [self.prepare(images[k]) for k in batch]
                outputs.update(zip(batch, self.run(inputs), strict=True))
        return [outputs[index] for index in range(len(outputs))]

    def rule_for(self, promise: Promise) -> Rule:
        """Which detections to accept to keep the promise, on images like the held-out ones."""
        run, settings = self.trained.run, self.trained.settings
        if settings.calibration is None or settings.calibration.options != run.options:
            cause = "for these methods and overrides" if settings.calibration else "yet"
            summary = f"Nothing is accepted, as the run is not calibrated {cause}: see `calibrate`."
            return Rule(summary=summary)
        held_out = settings.calibration.held_out
        boxes = held_out.boxes[held_out.boxes["score"] >= (settings.score_thresh or 0)]
        return choose_rule(held_out._replace(boxes=boxes), promise)

    def run(self, inputs: list[dict]) -> list[dict]:
        """The model's outputs for what :meth:`prepare` gave."""
        return self.trained(inputs)
