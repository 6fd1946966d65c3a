"""The trained run that the benchmarks of whole interfaces use."""

import logging
import warnings
from argparse import Namespace
from pathlib import Path

import numpy as np
import torch

from iou_d2 import Predictor
from iou_d2.cli.main import main
from iou_d2.data.images import read_image
from iou_d2.data.shapes import generate
from iou_d2.engine.assembly import read_data

from .stock import stock_model

SMALL = "small/faster_rcnn_R_18_FPN.py"
WITHOUT_ZOOM = ["model.zoom=None", "model.freeze_detector=False"]


def trained_run(args: Namespace) -> Path:
    warnings.simplefilter("ignore")
    run = args.run or Path("output/bench/run")
    if not args.run and not (run / "model_final.pth").exists():
        for seed, (split, count) in enumerate({"train": 400, "val": 60}.items()):
            generate(run.with_name("data"), split, count, seed=seed)
        settings = [f"data.path={run.with_name('data')}", f"train.output_dir={run}"]
        main(
            ["train", "--config-file", SMALL, "--methods", "zoom", *settings, "train.max_iter=300"]
        )
    logging.disable()
    return run


def validation_images(predictor: Predictor, count: int) -> list[np.ndarray]:
    """Spread over the whole split."""
    records = read_data(predictor.cfg, "val").val.records
    return [read_image(x["file_name"]) for x in records[:: max(1, len(records) // count)][:count]]


def stock_twin(predictor: Predictor) -> torch.nn.Module:
    model = stock_model(predictor.cfg)
    model.load_state_dict(predictor.model.state_dict(), strict=False)
    return model.eval()


def stock_predict(model: torch.nn.Module, predictor: Predictor, image: np.ndarray) -> dict:
    """What `DefaultPredictor` does, which itself takes only YACS configs."""
    with torch.no_grad():
        return model([predictor.prepare(image)])[0]
