"""Exported models in ONNX Runtime and OpenVINO, from an image to its boxes, and the AP of each."""

import os
import sys
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch
from detectron2.structures import Boxes, Instances

from iou_d2 import Predictor, load_config
from iou_d2.data.images import read_image
from iou_d2.engine import builders
from iou_d2.evaluation.evaluator import to_results
from iou_d2.evaluation.scoring import score
from iou_d2.export.capturing import capture
from iou_d2.export.exporting import as_input, export, graph_of
from iou_d2.export.quantising import hidden_weights, to_int8

from . import detector, inputs
from .harness import show, speed_up, time_side_by_side
from .trained import default_run, trained_run, validation_images

# Both runtimes would otherwise report their use to their makers.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None

import onnxruntime  # noqa: E402
import openvino  # noqa: E402

Detect = Callable[[np.ndarray], Instances]
OUTPUTS = ["boxes", "scores", "classes"]


def _onnx_runtime(content: bytes) -> Callable[[dict], list[np.ndarray]]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # An idle session's threads would otherwise spin while the next one is timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return partial(onnxruntime.InferenceSession(content, options).run, OUTPUTS)


def _openvino(content: bytes) -> Callable[[dict], list[np.ndarray]]:
    core = openvino.Core()
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    model = core.compile_model(core.read_model(content), "CPU", settings)

    def run(feed: dict) -> list[np.ndarray]:
        results = model(feed)
        return [results[name] for name in OUTPUTS]

    return run


RUNTIMES = {"ONNX Runtime": _onnx_runtime, "OpenVINO": _openvino}


def _detect(model: Callable[[dict], list[np.ndarray]], bgr: np.ndarray) -> Instances:
    boxes, scores, classes = map(torch.from_numpy, model({"image": as_input(bgr, None)}))
    return Instances(bgr.shape[:2], pred_boxes=Boxes(boxes), scores=scores, pred_classes=classes)


def _table(title: str, run: Path) -> None:
    plain, pytorch = Predictor(run, accelerate=False), Predictor(run)
    files = {"float32": export(plain), "int8": export(plain, int8=True)}
    models: dict[str, Detect] = {
        f"{runtime}, {precision}": partial(_detect, opened(content))
        for runtime, opened in RUNTIMES.items()
        for precision, content in files.items()
    }
    models["`Predictor`, in PyTorch"] = lambda image: pytorch(image)["instances"]
    images = validation_images(pytorch, 16)

    def on_all_images(detect: Detect) -> list[Instances]:
        return [detect(image) for image in images]

    calls = [partial(on_all_images, detect) for detect in models.values()]
    times = [ms / len(images) for ms in time_side_by_side(*calls, rounds=3)]
    val = builders.read_data(pytorch.cfg, "val").val
    val, rows = builders.as_configured(pytorch.cfg, "val", val, pytorch.categories), []
    for k, (name, detect) in enumerate(models.items()):
        results = [to_results(detect(read_image(record["file_name"]))) for record in val.records]
        gain = speed_up(times[k - 1], times[k], 1.8) if name.endswith("int8") else None
        rows.append([name, times[k], gain, score(val, results).summary()["AP"]])
    show(title, ["", "ms an image", "over float32", "AP"], rows)


def _resnet_50() -> None:
    """Steered as in `detector`. Random weights have no detections for `export` to check."""
    cfg = load_config("faster_rcnn_R_50_FPN_1x.py", "", ["train.device=cpu"])
    graph = graph_of(detector.random_predictor(cfg, accelerate=False))
    with torch.no_grad():
        detector.steer(graph.trained.model, inputs.objects(12) * 0.9, torch.randint(80, (12,)))
    feed = {"image": torch.randint(256, (*detector.PHOTO, 3), dtype=torch.uint8).numpy()}
    model = capture(graph, graph.example, graph.axes)
    files = [ir.to_proto(model).SerializeToString()]
    to_int8(model, hidden_weights(graph), [feed])
    files.append(ir.to_proto(model).SerializeToString())
    rows = []
    for runtime, opened in RUNTIMES.items():
        times = time_side_by_side(*(partial(opened(content), feed) for content in files), rounds=3)
        rows.append([runtime, *times, speed_up(*times, 1.8)])
    show("R50-FPN", ["", "float32 ms", "int8 ms", "speed-up"], rows)


def run(args: Namespace) -> None:
    _table("The default recipe", default_run(args))
    _table("The small model with zoom", trained_run(args))
    _resnet_50()
