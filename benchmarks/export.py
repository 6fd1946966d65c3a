"""Our ONNX export beside Detectron2's own, in ONNX Runtime, and the AP that each keeps."""

import io
import sys
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from types import ModuleType

import numpy as np
import onnxruntime
import torch
from detectron2.structures import Boxes, Instances

from iou_d2 import Predictor
from iou_d2.data.images import read_image
from iou_d2.engine import assembly
from iou_d2.evaluation.evaluator import to_results
from iou_d2.evaluation.scoring import score
from iou_d2.export.exporting import export

from .harness import show, speed_up, time_side_by_side
from .trained import WITHOUT_ZOOM, stock_twin, trained_run, validation_images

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
    return lambda x: _instances(x.shape, *session.run(names, {"image": x[..., ::-1].copy()}))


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


def run(args: Namespace) -> None:
    run = trained_run(args)
    bare, zoomed = (partial(Predictor, run, overrides=x) for x in (WITHOUT_ZOOM, []))
    pytorch = zoomed()
    images = validation_images(pytorch, 16)
    models = {
        "Detectron2's export, no method": _stock(bare(), images[0]),
        "ours, no method": _ours(bare(accelerate=False), False),
        "ours, no method, int8": _ours(bare(accelerate=False), True),
        "ours with zoom": _ours(zoomed(accelerate=False), False),
        "ours with zoom, int8": _ours(zoomed(accelerate=False), True),
        "`Predictor` with zoom": lambda x: pytorch(x)["instances"],
    }
    calls = [partial(lambda f: [f(x) for x in images], f) for f in models.values()]
    times = [ms / len(images) for ms in time_side_by_side(*calls, rounds=3)]
    val = assembly.read_data(pytorch.cfg, "val").val
    val, rows = assembly.as_configured(pytorch.cfg, "val", val, pytorch.categories), []
    for (name, detect), ms in zip(models.items(), times, strict=True):
        results = [to_results(detect(read_image(x["file_name"]))) for x in val.records]
        target = 2 * times[0] / times[1] if name == "ours, no method, int8" else None
        rows.append([name, ms, speed_up(times[0], ms, target), score(val, results).summary()["AP"]])
    show("Exports in ONNX Runtime", ["", "ms an image", "speed-up", "AP"], rows)
