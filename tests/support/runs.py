"""Reading what the commands wrote, and starting them as programs."""

import contextlib
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch.utils._python_dispatch import TorchDispatchMode

ROOT = Path(__file__).parents[2]


def read(path):
    return json.loads(Path(path).read_bytes())


def write(path, content):
    path.write_text(json.dumps(content))
    return path


def history(folder):
    return [json.loads(x) for x in (folder / "metrics.json").read_text().splitlines()]


def metrics(folder):
    """The last evaluation."""
    lines = history(folder)
    return [{k: v for k, v in x.items() if "/AP" in k} for x in lines if "bbox/AP" in x][-1]


def results(folder):
    return read(folder / "coco_instances_results.json")


def weights(folder, name="model_final.pth"):
    return torch.load(folder / name, weights_only=True)["model"]


def contents(folder):
    return {path: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def pycocotools_scores(annotations, detections, task="bbox"):
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(str(annotations))
        evaluator = COCOeval(truth, truth.loadRes(json.loads(json.dumps(detections))), task)
        evaluator.evaluate()
        evaluator.accumulate()
        evaluator.summarize()
    return evaluator


def start(*arguments, **options):
    """Python in the checkout, able to import the tests' own modules."""
    path = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=ROOT,
        env=os.environ
        | {
            "PYTHONPATH": path,
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        },
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        **options,
    )


class LargestTensor(TorchDispatchMode):
    """The size of the largest tensor that an operator makes."""

    bytes = 0

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        result = operator(*arguments, **(keywords or {}))
        if (
            isinstance(result, torch.Tensor)
            and not operator.is_view
            and "lift" not in str(operator)
        ):
            self.bytes = max(self.bytes, result.numel() * result.element_size())
        return result
