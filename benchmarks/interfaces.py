"""`Predictor`, the loader and each method's training step, on a trained run's own data."""

from argparse import Namespace
from functools import partial
from itertools import repeat
from pathlib import Path

from detectron2.data import DatasetMapper, build_detection_train_loader
from detectron2.engine import SimpleTrainer
from detectron2.utils.events import EventStorage
from omegaconf import DictConfig

from iou_d2 import Predictor
from iou_d2.acceleration import accelerate
from iou_d2.config import build, load_config
from iou_d2.engine.trainer import Trainer
from iou_d2.lazy import without_downloads
from iou_d2.methods import METHODS
from iou_d2.planning import apply_plan, classes_choice

from .harness import marked, show, speed_up, time_side_by_side
from .stock import stock_model
from .trained import SMALL, WITHOUT_ZOOM, stock_copy, stock_predict, trained_run, validation_images


def _predicting(run: Path) -> None:
    zoomed, bare = Predictor(run), Predictor(run, overrides=WITHOUT_ZOOM)
    images = validation_images(bare, 16)
    callers = {
        "stock": partial(stock_predict, stock_copy(bare), bare),
        "`Predictor`, no method": bare,
        "`Predictor` with zoom": zoomed,
    }
    calls = {name: partial(lambda f: [f(x) for x in images], f) for name, f in callers.items()}
    calls["`Predictor` with zoom, given a list"] = partial(zoomed, images)
    times = [ms / len(images) for ms in time_side_by_side(*calls.values(), rounds=3)]
    rows = [[name, ms, speed_up(times[0], ms)] for name, ms in zip(calls, times, strict=True)]
    added = times[2] / times[1] - 1
    title = marked(f"Predicting. Zoom adds {added:.0%}", "50%", added > 0.5)
    show(title, ["", "ms an image", "speed-up"], rows)


def _config(methods: str, predictor: Predictor) -> DictConfig:
    cfg = load_config(SMALL, methods, ["optimizer.lr=0"])
    cfg.data = predictor.cfg.data
    apply_plan(cfg, [classes_choice(cfg, predictor.categories)])
    return cfg


def _loading(run: Path) -> None:
    cfg = _config("", Predictor(run))
    mapper = DatasetMapper(
        is_train=True,
        augmentations=build(cfg, "dataloader.train.mapper.augmentations"),
        image_format=cfg.model.input_format,
    )
    records = build(cfg, "dataloader.train.dataset").records
    loaders = [
        build_detection_train_loader(records, mapper=mapper, total_batch_size=4),
        build(cfg, "dataloader.train"),
    ]
    times = time_side_by_side(*(partial(next, iter(x)) for x in loaders))
    show("Loading a batch", ["stock ms", "ours ms", "speed-up"], [[*times, speed_up(*times)]])


def _training_steps(run: Path) -> None:
    predictor = Predictor(run)
    weights = predictor.model.state_dict()
    batch = next(iter(build(_config("zoom", predictor), "dataloader.train")))
    names = ["stock", "", *(k for k, x in METHODS.items() if not x.test_only and k != "freeze")]
    trainers = []
    for name in names:
        cfg = _config("" if name == "stock" else name, predictor)
        if name == "stock":
            model, trainer = stock_model(cfg), SimpleTrainer
        else:
            model = accelerate(build(cfg, "model", **without_downloads(cfg.model)))
            trainer = Trainer
        model.load_state_dict(weights, strict=False)
        optimizer = build(cfg, "optimizer", **{"params.model": model})
        trainers.append(trainer(model, repeat(batch), optimizer))
    with EventStorage() as storage:
        for trainer in trainers:
            trainer.storage = storage
        times = time_side_by_side(*(x.run_step for x in trainers), rounds=3)
    rows = [
        [name or "no method", round(ms), speed_up(times[0], ms)]
        for name, ms in zip(names, times, strict=True)
    ]
    show("A float32 training step of the small config", ["methods", "ms", "speed-up"], rows)


def run(args: Namespace) -> None:
    for measure in (_predicting, _loading, _training_steps):
        measure(trained_run(args))
