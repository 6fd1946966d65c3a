"""The recommended route, on generated images: a folder in, and a detector and its report out."""

import logging
from pathlib import Path

from tabulate import tabulate

from ..analysis.report import report_on_training
from ..config import load_config
from ..data.shapes import generate
from ..engine.training import run_training
from ..evaluation.evaluator import HEADLINE
from ..files import first_free, read_json

logger = logging.getLogger(__name__)


def run_demo(output: Path, steps: int, images: int, overrides: list[str]) -> None:
    data, run = first_free(output / "data"), first_free(output / "run")
    logger.info(f"Generating images in {data}")
    generate(data, "train", images, seed=0)
    generate(data, "val", max(1, images // 8), seed=1)
    settings = [
        f"data.path={data}",
        f"train.output_dir={run}",
        f"train.max_iter={steps}",
        *overrides,
    ]
    logger.info(f"iou-d2 train {' '.join(settings)}")
    run_training(cfg := load_config("auto.py", "", ["train.log_period=20", *settings]))
    report_on_training(cfg)
    metrics = read_json(run / "report.json")["metrics"]
    rows = [
        [name, *(values[key] for key in HEADLINE)] for name, values in reversed(metrics.items())
    ]
    logger.info(f"\n{tabulate(rows, ['', *HEADLINE], floatfmt='.1f')}")
