"""Opens a run folder: its config, weights and classes."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from ..checkpoint.files import read_weights
from ..config import fitting
from ..config.loading import load_run_config
from ..data.dataset import class_names
from ..data.images import to_bgr
from ..engine import builders
from ..engine.run_folder import RunFolder
from ..errors import UserError
from ..lazy import as_literal, plain


class TrainedRun:
    """
    Args:
        run_dir: a folder with config.yaml and weights. It may have moved, and needs no data.
        checkpoint: a file in it. The default is model_final.pth.
        methods, overrides: as for train_net.py, such as "soft_nms" and ["train.device=cpu"].
        classes: names in the model's order, for a checkpoint that Detectron2 wrote.
        trust: lets the config run any code that it names, such as its owner's classes.

    Attributes:
        class_names, category_ids: what each value of `pred_classes` was in the training data.
    """

    def __init__(
        self,
        run_dir: str | Path,
        *,
        checkpoint: str | None = None,
        methods: str = "",
        overrides: Iterable[str] = (),
        classes: Sequence[str] | None = None,
        trust: bool = False,
    ) -> None:
        self.folder = folder = RunFolder(run_dir)
        if not folder.config.is_file():
            raise UserError(f"{run_dir} is not a run folder: it has no {folder.config.name}")
        self.cfg = cfg = load_run_config(
            folder.config, methods, ["train.device=auto", *overrides], trust
        )
        if classes:
            cfg.data.classes = [as_literal(str(x)) for x in classes]
        self.weights = read_weights(str(folder.path / checkpoint if checkpoint else folder.final))
        train = None
        if not self.weights.classes:
            with suppress(UserError):
                train = builders.read_data(cfg, "train").train
        self.categories = builders.classes_of(cfg, self.weights, [train])
        self.has_ids = bool(self.weights.classes or train)
        self.class_names = class_names(self.categories)
        self.category_ids = [category["id"] for category in self.categories]
        self.white_levels = plain(cfg.data.white_levels)
        fitting.apply_shorthands(cfg)
        fitting.set_classes(cfg, self.categories)

    def as_bgr(self, image: Any) -> np.ndarray:
        """Takes what OpenCV reads unchanged too: grey, with alpha, 16-bit or float."""
        is_array = isinstance(image, np.ndarray)
        if not (
            is_array and image.size and image.ndim > 1 and image.shape[2:] in [(), (1,), (3,), (4,)]
        ):
            found = image.shape if is_array else type(image).__name__
            raise UserError(f"an image must be an [H, W, 3] BGR array, not {found}")
        return to_bgr(image, self.white_levels, "the image")
