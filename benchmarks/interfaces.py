"""The commands, `Predictor`, data and each method's training step, on a trained run's own data."""

import logging
import subprocess
import sys
import tempfile
import time
import warnings
from argparse import Namespace
from functools import partial
from pathlib import Path

import torch
from detectron2.data import DatasetMapper, build_detection_train_loader
from detectron2.data.detection_utils import read_image as stock_read_image
from detectron2.engine import SimpleTrainer
from detectron2.evaluation.coco_evaluation import instances_to_coco_json
from detectron2.utils.events import EventStorage
from iou_d2.data.coco import check_coco
from iou_d2.engine.weights import build_model
from iou_d2.method_table import BUNDLES, METHODS

from iou_d2 import Predictor
from iou_d2.config import apply_methods, build, load_config
from iou_d2.data.images import read_image
from iou_d2.data.sources import image_root, load_split
from iou_d2.engine import training_data
from iou_d2.engine.trainer import Trainer
from iou_d2.files import write_json

from .harness import in_new_process, peak_memory, resident, show, speed_up, time_side_by_side
from .stock import stock_model

IMAGES = 60


def _stock_twin(predictor: Predictor) -> torch.nn.Module:
    model = stock_model(predictor.cfg)
    model.load_state_dict(predictor.model.state_dict(), strict=False)
    return model.eval()


def _stock_predict(model: torch.nn.Module, predictor: Predictor, image: object) -> dict:
    """What `DefaultPredictor` does, which itself takes only YACS configs."""
    with torch.no_grad():
        return model([predictor.prepare(image)])[0]


def _in_memory(run: Path) -> None:
    predictor = Predictor(run)
    cfg, stock = predictor.cfg, _stock_twin(predictor)
    images = [read_image(x["file_name"]) for x in load_split(cfg, "val").records[:8]]

    def one_by_one() -> list[dict]:
        return [_stock_predict(stock, predictor, x) for x in images]

    train = load_split(cfg, "train")
    mapper = build(cfg, "dataloader.train.mapper", _target_=DatasetMapper)
    stock_batches = iter(
        build_detection_train_loader(train.records, mapper=mapper, total_batch_size=4)
    )
    pairs = {
        "`Predictor`, 8 calls": (one_by_one, lambda: [predictor(x) for x in images]),
        "`Predictor`, a batch of 8": (one_by_one, partial(predictor, images)),
        "loading a training batch": (
            partial(next, stock_batches),
            partial(next, training_data.batches(cfg, train, 0)),
        ),
    }
    rows = []
    for label, calls in pairs.items():
        times = time_side_by_side(*calls, rounds=3)
        rows.append([label, *times, speed_up(*times)])
    show("In memory", ["", "stock ms", "ours ms", "speed-up"], rows)

    record, rows = train.records[0], []
    for count in (5000, 50000):
        content = {
            "images": [{"id": k, "file_name": record["file_name"]} for k in range(count)],
            "annotations": [
                {"id": k, "image_id": k // 7, "category_id": 1, "bbox": [1, 2, 3, 4]}
                for k in range(7 * count)
            ],
            "categories": [{"id": 1, "name": "thing"}],
        }
        start, memory = time.perf_counter(), peak_memory(partial(check_coco, content, "", Path()))
        rows.append([count, 7 * count, time.perf_counter() - start, round(memory)])
    show("Checking a data set", ["images", "boxes", "s", "MiB"], rows)


def _stock_loop(run: Path, files: list[str]) -> tuple[float, float]:
    warnings.simplefilter("ignore")
    predictor = Predictor(run)
    stock, start = _stock_twin(predictor), time.perf_counter()
    for file in files:
        output = _stock_predict(stock, predictor, stock_read_image(file, "BGR").copy())
        instances_to_coco_json(output["instances"], 0)
    return time.perf_counter() - start, resident("VmHWM")


# A child's peak memory starts from its parent's, so a small program stands between.
_LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""


def _command(*arguments: object) -> list[float]:
    """Seconds and peak MiB."""
    command = [Path(sys.executable).with_name("iou-d2"), *map(str, arguments)]
    output = subprocess.check_output([sys.executable, "-c", _LAUNCHER, *command])
    return [float(number) for number in output.split()]


def _commands(run: Path, folder: Path) -> None:
    cfg = load_config(run / "config.yaml")
    val, root = load_split(cfg, "val"), image_root(cfg, "val")
    times: dict[str, list] = {}
    for count in (1, IMAGES):
        records, subset = val.records[:count], folder / f"{count}.json"
        files = [x["file_name"] for x in records]
        objects = [
            {
                "image_id": record["image_id"],
                "bbox": x["bbox"],
                "category_id": val.categories[x["category_id"]]["id"],
            }
            for record in records
            for x in record["annotations"]
        ]
        images = [{"id": x["image_id"], "file_name": x["name"]} for x in records]
        write_json(subset, {"images": images, "annotations": objects, "categories": val.categories})
        data = [f"data.val_json={subset}", f"data.val_image_root={root}"]
        commands = {
            "predict": [run, *files, "--output", folder / "predicted"],
            "train --eval-only": [
                "--config-file",
                run / "config.yaml",
                f"train.output_dir={folder / 'evaluated'}",
                *data,
            ],
            "refine": [run, subset, "--image-root", root, "--output", folder / "refined.json"],
            "report": [run, "--output", folder / "report.html", *(f"--set={x}" for x in data)],
        }
        times.setdefault("stock loop, once loaded", []).append(
            in_new_process(_stock_loop, run, files)
        )
        for name, arguments in commands.items():
            times.setdefault(f"`{name}`", []).append(_command(*name.split(), *arguments))
    rows = [
        [name, one[0], 1000 * (many[0] - one[0]) / (len(files) - 1), round(many[1])]
        for name, (one, many) in times.items()
    ]
    seconds, _ = _command("--help")
    rows.append(["`--help`" + " (misses 1 s)" * (seconds > 1), seconds, None, None])
    show("Commands", ["", "s for one image", "ms for each further", "peak MiB"], rows)


def _training_steps(run: Path) -> None:
    predictor = Predictor(run)
    train, weights = load_split(predictor.cfg, "train"), predictor.model.state_dict()
    batch = next(training_data.batches(predictor.cfg, train, 0))
    names = [
        "stock",
        "",
        *(x for x in METHODS if not METHODS[x].test_only and x != "freeze"),
        *BUNDLES,
    ]
    trainers = []
    for name in names:
        cfg = load_config(
            "small/faster_rcnn_R_18_FPN.py", overrides=["train.amp.enabled=False", "optimizer.lr=0"]
        )
        apply_methods(cfg.model, "" if name == "stock" else name)
        model = build_model(cfg, train.categories)
        model = stock_model(cfg) if name == "stock" else model
        state = model.state_dict()
        model.load_state_dict(
            {k: v for k, v in weights.items() if k in state and "iou_branch" not in k}, strict=False
        )
        optimizer, batches = (
            build(cfg, "optimizer", **{"params.model": model}),
            iter(lambda: batch, None),
        )
        trainers.append(
            SimpleTrainer(model, batches, optimizer)
            if name == "stock"
            else Trainer(model, cfg, batches)
        )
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
    if not (args.run / "model_final.pth").exists():
        raise SystemExit(
            f"{args.run} holds no trained run. Give one with --run, or `make demo` first."
        )
    warnings.simplefilter("ignore")
    logging.disable()
    _in_memory(args.run)
    with tempfile.TemporaryDirectory() as folder:
        _commands(args.run, Path(folder))
    _training_steps(args.run)
