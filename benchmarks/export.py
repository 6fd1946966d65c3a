"""Our ONNX export beside Detectron2's own, in ONNX Runtime, and the AP that each keeps."""

import io
import sys
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType

import cv2
import numpy as np
import onnxruntime
import torch
from detectron2.structures import Boxes, Instances

from iou_d2 import Predictor, load_config
from iou_d2.acceleration import use_our_poolers
from iou_d2.data.images import read_image
from iou_d2.engine import builders
from iou_d2.evaluation.evaluator import to_results
from iou_d2.evaluation.scoring import score
from iou_d2.export.exporting import export
from iou_d2.export.graphs import DetectorGraph
from iou_d2.export.quantising import to_int8
from iou_d2.export.tracing import trace

from . import detector, inputs
from .harness import show, speed_up, time_side_by_side
from .trained import WITHOUT_ZOOM, default_run, stock_twin, trained_run, validation_images

Detect = Callable[[np.ndarray], Instances]


def _session(content: bytes) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # An idle session's threads would otherwise spin while the next one is timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(content, options)


def _instances(size: tuple[int, ...], *columns: np.ndarray) -> Instances:
    boxes, scores, classes = map(torch.from_numpy, columns)
    return Instances(size[:2], pred_boxes=Boxes(boxes), scores=scores, pred_classes=classes)


def _ours(predictor: Predictor, int8: bool) -> Detect:
    session = _session(export(predictor, [], int8))
    names = ["boxes", "scores", "classes"]

    def detect(bgr: np.ndarray) -> Instances:
        feed = {"image": cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB)}
        return _instances(bgr.shape, *session.run(names, feed))

    return detect


def _stock(predictor: Predictor, example: np.ndarray) -> Detect:
    """As Detectron2's export script traces it, which leaves both resizings to the caller."""
    # In Detectron2 0.6 this module needs Caffe2, which tracing does not.
    sys.modules.setdefault("detectron2.export.api", ModuleType("api"))
    from detectron2.export import TracingAdapter

    def infer(model: torch.nn.Module, inputs: list[dict]) -> list[dict]:
        return [{"instances": model.inference(inputs, do_postprocess=False)[0]}]

    def resized(image: np.ndarray) -> torch.Tensor:
        return predictor.prepare(image)["image"].float()

    adapter = TracingAdapter(stock_twin(predictor), [{"image": resized(example)}], infer)
    names = {"input_names": ["image"], "dynamic_axes": {"image": {1: "height", 2: "width"}}}
    file, traced = io.BytesIO(), adapter.flattened_inputs
    with torch.no_grad():
        torch.onnx.export(adapter, traced, file, opset_version=16, dynamo=False, **names)
    session = _session(file.getvalue())

    def detect(image: np.ndarray) -> Instances:
        boxes, classes, scores, size = session.run(None, {"image": resized(image).numpy()})
        scale = np.tile(np.divide(image.shape[:2], size)[::-1], 2).astype(np.float32)
        return _instances(image.shape, boxes * scale, scores, classes)

    return detect


def _table(title: str, models: dict[str, Detect], pytorch: Predictor) -> None:
    """An int8 row follows its float32 one, and should be twice as fast."""
    images = validation_images(pytorch, 16)
    models["`Predictor`, in PyTorch"] = lambda x: pytorch(x)["instances"]
    calls = [partial(lambda f: [f(x) for x in images], f) for f in models.values()]
    times = [ms / len(images) for ms in time_side_by_side(*calls, rounds=3)]
    val = builders.read_data(pytorch.cfg, "val").val
    val, rows = builders.as_configured(pytorch.cfg, "val", val, pytorch.categories), []
    for k, (name, detect) in enumerate(models.items()):
        results = [to_results(detect(read_image(x["file_name"]))) for x in val.records]
        gain = speed_up(times[k - 1], times[k], 2) if name.endswith("int8") else None
        rows.append([name, times[k], gain, score(val, results).summary()["AP"]])
    show(title, ["", "ms an image", "over float32", "AP"], rows)


def _both_precisions(name: str, run: Path, overrides: list[str]) -> dict[str, Detect]:
    predictor = partial(Predictor, run, overrides=overrides, accelerate=False)
    return {name + ", int8" * int8: _ours(predictor(), int8) for int8 in (False, True)}


def _resnet_50() -> None:
    """Steered as in `detector`. Random weights have no detections for `export` to check."""
    cfg = load_config("faster_rcnn_R_50_FPN_1x.py", "", ["train.device=cpu"])
    predictor = detector.random_predictor(cfg, accelerate=False)
    use_our_poolers(predictor.model)
    with torch.no_grad():
        detector.steer(predictor.model, inputs.objects(12) * 0.9, torch.randint(80, (12,)))
    photo = torch.randint(256, (*detector.PHOTO, 3), dtype=torch.uint8)
    model = trace(DetectorGraph(predictor.model, predictor.mapper, None), (photo,))
    feed = {"image": photo.numpy()}
    sessions = [_session(x.SerializeToString()) for x in (model, to_int8(model, [feed]))]
    times = time_side_by_side(*(partial(x.run, None, feed) for x in sessions), rounds=3)
    show("R50-FPN", ["float32 ms", "int8 ms", "speed-up"], [[*times, speed_up(*times, 2)]])


def run(args: Namespace) -> None:
    run = trained_run(args)
    bare = Predictor(run, overrides=WITHOUT_ZOOM)
    models = {
        "Detectron2's export, no method": _stock(bare, validation_images(bare, 1)[0]),
        **_both_precisions("ours, no method", run, WITHOUT_ZOOM),
        **_both_precisions("ours with zoom", run, []),
    }
    _table("The small model in ONNX Runtime", models, Predictor(run))
    run = default_run(args)
    _table("The default recipe", _both_precisions("ours", run, []), Predictor(run))
    _resnet_50()
