"""The default recipe: its training beside the small config's, and its predictions."""

from argparse import Namespace
from functools import partial
from pathlib import Path

import cv2
from detectron2.utils.events import EventStorage

from iou_d2 import Predictor, load_config
from iou_d2.engine.builders import build_model
from iou_d2.engine.setup import set_up_training
from iou_d2.engine.trainer import Trainer
from iou_d2.engine.training import build_trainer

from .harness import marked, show, speed_up, time_side_by_side
from .trained import SMALL, default_run, validation_images

# The default may train for this many times as long as the small config.
_BUDGET = 1.5
_STEPS = 4


def _steps(trainer: Trainer) -> None:
    for _ in range(_STEPS):
        trainer.iter += 1
        trainer.run_step()


def _training(run: Path) -> None:
    rows = []
    for precision in ("auto", False):
        trainers, lengths = [], []
        for name in (SMALL, "auto.py"):
            cfg = load_config(name, "", [f"train.amp.enabled={precision}", "train.device=cpu"])
            cfg.data = load_config(run / "config.yaml").data
            weights, classes, splits, _ = set_up_training(cfg)
            model = build_model(cfg, weights, classes, "backbone")
            trainers.append(build_trainer(cfg, model, splits.train, 0))
            lengths.append(cfg.train.max_iter)
        with EventStorage() as storage:
            for trainer in trainers:
                trainer.storage = storage
            small, default = time_side_by_side(*(partial(_steps, x) for x in trainers))
        ratio = default * lengths[1] / (small * lengths[0])
        whole = marked(f"{ratio:.2f}x", f"{_BUDGET}x", ratio > _BUDGET)
        rows.append([trainers[0].dtype or "float32", small / _STEPS, default / _STEPS, whole])
    show("A training step", ["precision", "small ms", "default ms", "the whole training"], rows)


def _predicting(run: Path) -> None:
    predictors = [Predictor(run, accelerate=False), Predictor(run)]
    own, rows = validation_images(predictors[0], 16), []
    large = [cv2.resize(x, None, fx=(k := 4000 / max(x.shape)), fy=k) for x in own[::2]]
    for name, images in {"the run's own": own, "enlarged to 4,000 px": large}.items():
        calls = [partial(lambda f, xs: [f(x) for x in xs], f, images) for f in predictors]
        times = [ms / len(images) for ms in time_side_by_side(*calls, rounds=3)]
        rows.append([name, *times, speed_up(*times)])
    show("Predicting", ["images", "stock layers ms", "ours ms", "speed-up"], rows)


def run(args: Namespace) -> None:
    for measure in (_training, _predicting):
        measure(default_run(args))
