"""The trained runs that the benchmarks of whole interfaces use."""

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
from iou_d2.engine.builders import read_data

from .stock import stock_model

SMALL = "small/faster_rcnn_R_18_FPN.py"
WITHOUT_ZOOM = ["model.zoom=None", "model.freeze_detector=False"]


def trained_run(args: Namespace) -> Path:
    return _given_or_trained(args.run, "run", "--config-file", SMALL, "--methods", "zoom")


def default_run(args: Namespace) -> Path:
    return _given_or_trained(args.default_run, "default", "train.report=False")


def _given_or_trained(given: Path | None, name: str, *arguments: str) -> Path:
    warnings.simplefilter("ignore")
    run, data = given or Path("output/bench", name), Path("output/bench/data")
    if not given and not (run / "model_final.pth").exists():
        for seed, (split, count) in enumerate({"train": 400, "val": 60}.items()):
            if not (data / f"{split}.json").exists():
                generate(data, split, count, seed=seed)
        settings = [f"data.path={data}", f"train.output_dir={run}", "train.max_iter=300"]
        main(["train", *arguments, *settings])
    logging.disable()
    return run


def validation_images(predictor: Predictor, count: int) -> list[np.ndarray]:
    """Spread over the whole split."""
    records = read_data(predictor.cfg, "val").val.records
    return [read_image(x["file_name"]) for x in records[:: max(1, len(records) // count)][:count]]


def stock_copy(predictor: Predictor) -> torch.nn.Module:
    model = stock_model(predictor.cfg)
    model.load_state_dict(predictor.model.state_dict(), strict=False)
    return model.eval()


def stock_predict(model: torch.nn.Module, predictor: Predictor, image: np.ndarray) -> dict:
    """What `DefaultPredictor` does, which itself takes only YACS configs."""
    with torch.no_grad():
        return model([predictor.prepare(image)])[0]
