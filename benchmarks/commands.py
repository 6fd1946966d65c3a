"""Each command as a program, on few and on many of a trained run's own images."""

import subprocess
import sys
import tempfile
import time
import warnings
from argparse import Namespace
from pathlib import Path

from detectron2.data.detection_utils import read_image
from detectron2.evaluation.coco_evaluation import instances_to_coco_json

from iou_d2 import Predictor, load_config
from iou_d2.data.dataset import Dataset
from iou_d2.engine.builders import read_data
from iou_d2.files import write_json

from .harness import in_new_process, marked, resident, show
from .trained import WITHOUT_ZOOM, stock_copy, stock_predict, trained_run

COUNTS = (4, 60)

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


def _stock_loop(run: Path, files: list[str]) -> tuple[float, float]:
    warnings.simplefilter("ignore")
    predictor = Predictor(run, overrides=WITHOUT_ZOOM)
    stock, start = stock_copy(predictor), time.perf_counter()
    for file in files:
        output = stock_predict(stock, predictor, read_image(file, "BGR").copy())
        instances_to_coco_json(output["instances"], 0)
    return time.perf_counter() - start, resident("VmHWM")


def _measure(run: Path, data: Dataset, folder: Path) -> dict[str, list[float]]:
    files, labels = [x["file_name"] for x in data.records], folder / "labels.json"
    objects = [
        {"image_id": k, "bbox": x["bbox"], "category_id": data.categories[x["category_id"]]["id"]}
        for k, record in enumerate(data.records)
        for x in record["annotations"]
    ]
    images = [{"id": k, "file_name": x} for k, x in enumerate(files)]
    write_json(labels, {"images": images, "annotations": objects, "categories": data.categories})
    val = ["data.path=", f"data.val_json={labels}"]
    evaluated = [f"train.output_dir={folder / 'evaluated'}", *val]
    commands = {
        "predict": [run, *files, "--output", folder / "predicted"],
        "train --eval-only": ["--config-file", run / "config.yaml", *evaluated],
        "refine": [run, labels, "--output", folder / "refined.json"],
        "report": [run, "--output", folder / "report.html", *(f"--set={x}" for x in val)],
        "audit train.max_iter=2": [labels, "--output", folder / "audit"],
    }
    times = {"stock loop, once loaded": in_new_process(_stock_loop, run, files)}
    for name, arguments in commands.items():
        word, *options = name.split()
        times[f"`{name}`"] = _command(word, *arguments, *options)
    return times


def run(args: Namespace) -> None:
    run = trained_run(args)
    val, times = read_data(load_config(run / "config.yaml"), "val").val, []
    for count in COUNTS:
        with tempfile.TemporaryDirectory() as folder:
            times.append(_measure(run, val.with_records(val.records[:count]), Path(folder)))
    (few, many), further = times, min(COUNTS[1], len(val)) - COUNTS[0]
    rows = [
        [x, few[x][0], 1000 * (many[x][0] - few[x][0]) / further, round(many[x][1])] for x in few
    ]
    seconds, _ = _command("--help")
    rows.append([marked("`--help`", "1 s", seconds > 1), seconds, None, None])
    show("Commands", ["", f"s for {COUNTS[0]} images", "ms for each further", "peak MiB"], rows)
