"""Exported models, run by ONNX Runtime on other sizes and counts than they were traced with."""

import json
import subprocess
import sys

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from iou_d2 import Predictor, Refiner
from iou_d2.cli.main import main
from iou_d2.export import exporting
from iou_d2.export.tracing import trace
from iou_d2.ops import prroi_pool
from tests.support.methods import EVERYTHING
from tests.support.models import save_run, tiny_config


def exported(run, path, *arguments):
    assert main(["export", str(run), "--output", str(path), *map(str, arguments)]) == 0
    model = onnx.load(path)
    assert {x.domain for x in model.graph.node} == {""}
    session = onnxruntime.InferenceSession(path)
    names = [x.name for x in session.get_outputs()]

    def run_session(bgr, **more):
        feed = {"image": np.ascontiguousarray(bgr[..., ::-1]), **more}
        return dict(zip(names, session.run(None, feed), strict=True))

    return run_session


def pictures(shapes, side=75):
    """Their shorter side needs no resizing, whose rounding would let NMS pick other boxes."""
    image = cv2.imread(str(shapes / "val_0002.png"))
    wide = cv2.resize(np.hstack([image, image[::-1]]), (side + 52, side))
    return [cv2.resize(image, (side, side + 26)), wide, wide[:, : side + 2]]


def assert_same(got, wanted):
    assert len(got["scores"]) == len(wanted)
    assert got["classes"].tolist() == wanted.pred_classes.tolist()
    assert got["scores"] == pytest.approx(wanted.scores.numpy(), abs=2e-3)
    assert got["boxes"] == pytest.approx(wanted.pred_boxes.tensor.numpy(), abs=0.1)
    assert ("ious" in got) == wanted.has("pred_ious")
    if "ious" in got:
        assert got["ious"] == pytest.approx(wanted.pred_ious.numpy(), abs=2e-3)
    assert ("masks" in got) == wanted.has("pred_masks")
    if "masks" in got:
        assert got["masks"].shape == wanted.pred_masks.shape
        assert (got["masks"] != wanted.pred_masks.numpy()).sum() <= 0.01 * got["masks"].sum()


@pytest.mark.parametrize(
    ("kind", "methods", "settings"),
    [
        ("mask_rcnn", "cascade,bfp", {"model.input_format": "BGR"}),
        ("mask_rcnn", EVERYTHING["mask_rcnn"], {}),
        ("faster_rcnn", "iou_net", {"train.backbone": "test_convnext"}),
        ("retinanet", "soft_nms", {"model.suppression.decay": "gaussian"}),
        ("retinanet", "bfp,iou_net,iou_net_plus,zoom", {}),
    ],
)
def test_every_method_exports(shapes, tmp_path, kind, methods, settings):
    run = save_run(tiny_config(kind, methods), tmp_path / "run", settings)
    session, predictor = exported(run, tmp_path / "a.onnx"), Predictor(run)
    for image in pictures(shapes):
        wanted = predictor(image)["instances"]
        assert len(wanted)
        assert_same(session(image), wanted)


@pytest.mark.parametrize("kind", ["mask_rcnn", "retinanet"])
def test_a_model_that_detects_nothing(shapes, tmp_path, kind):
    key = (
        "roi_heads.box_predictors.0.test_score_thresh"
        if kind == "mask_rcnn"
        else "test_score_thresh"
    )
    run = save_run(tiny_config(kind, EVERYTHING[kind]), tmp_path / "run", {f"model.{key}": 1.0})
    image = pictures(shapes)[0]
    assert_same(exported(run, tmp_path / "a.onnx")(image), Predictor(run)(image)["instances"])


def test_a_trained_run_needs_only_onnx_runtime(zoom_run, shapes, tmp_path):
    # This tiny RPN gives all background one score, and the two sides break that tie differently.
    few = "model.proposal_generator.post_nms_topk=[60,3]"
    session = exported(zoom_run, tmp_path / "a.onnx", "--score-thresh", 0.3, "--set", few)
    predictor, counts = Predictor(zoom_run, score_thresh=0.3, overrides=[few]), set()
    for image in [*pictures(shapes, 96), np.full((96, 99, 3), 100, np.uint8)]:
        assert_same(got := session(image), predictor(image)["instances"])
        counts.add(len(got["scores"]))
    assert 0 in counts
    assert len(counts) > 1
    for size in [(403, 301), (41, 50), (900, 70)]:
        image = cv2.resize(pictures(shapes)[0], size)
        got, wanted = session(image), predictor(image)["instances"]
        assert got["scores"][:2] == pytest.approx(wanted.scores[:2].numpy(), abs=0.02)
        assert got["boxes"][:1] == pytest.approx(wanted.pred_boxes.tensor[:1].numpy(), abs=1)
    script = (
        "import sys, onnxruntime; sys.modules['torch'] = sys.modules['iou_d2'] = None;"
        "print(onnxruntime.InferenceSession(sys.argv[1]).get_modelmeta().custom_metadata_map['class_names'])"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path / "a.onnx"])
    assert json.loads(printed) == ["ellipse", "rectangle", "triangle"]


def test_a_refiner_takes_boxes_and_classes(refiner_run, shapes, tmp_path):
    session, refiner = exported(refiner_run, tmp_path / "a.onnx"), Refiner(refiner_run)
    boxes = np.float32([[5, 6, 30, 28], [-9, 20, 25, 400], [3, 3, 4, 30], [8, 8, 20, 20]])
    classes = np.array([0, 2, 1, -1])
    for image, count in zip(pictures(shapes), (4, 1, 0), strict=True):
        got = session(image, given_boxes=boxes[:count], classes=classes[:count])
        wanted = refiner(image, boxes[:count], classes[:count])
        assert got["boxes"] == pytest.approx(wanted.pred_boxes.tensor.numpy(), abs=0.01)
        assert got["given_ious"] == pytest.approx(wanted.given_ious.numpy(), abs=1e-3)


def test_int8_stays_close(base_run, shapes, tmp_path):
    session, image = exported(base_run, tmp_path / "a.onnx", "--int8"), pictures(shapes)[0]
    weights = onnx.load(tmp_path / "a.onnx").graph.initializer
    assert sum(x.data_type == onnx.TensorProto.INT8 and len(x.dims) == 4 for x in weights) > 10
    best = Predictor(base_run)(image)["instances"][0]
    assert np.abs(session(image)["boxes"] - best.pred_boxes.tensor.numpy()).max(1).min() < 4


def test_int8_rounds_only_the_matrix_products_of_a_convnext(shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(exporting, "_check", lambda *_: None)  # random weights' scores all tie
    run = save_run(tiny_config(), tmp_path / "run", {"train.backbone": "convnext_atto"})
    images = tmp_path / "images"
    images.mkdir()
    cv2.imwrite(str(images / "a.png"), pictures(shapes)[0])
    exported(run, tmp_path / "a.onnx", "--int8", "--images", images)
    graph = onnx.load(tmp_path / "a.onnx").graph
    weights = {x.name for x in graph.initializer if x.data_type == onnx.TensorProto.INT8}
    rounded = {x.output[0] for x in graph.node if weights & set(x.input[:1])}
    users = [x.op_type for x in graph.node if "bottom_up" in x.name and rounded & set(x.input)]
    assert users == ["MatMul"] * 24


class Gelu(torch.nn.GELU):
    inputs, outputs = ("image",), ("values",)


@pytest.mark.parametrize(("for_int8", "error"), [(False, 2e-6), (True, 5e-4)])
def test_only_int8_approximates_gelu(for_int8, error):
    x = torch.linspace(-12, 12, 2000).view(40, 50)
    model = trace(Gelu(), (x,), for_int8)
    assert ("Tanh" in {node.op_type for node in model.graph.node}) == for_int8
    (got,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"image": x.numpy()})
    assert got == pytest.approx(Gelu()(x.double()).numpy(), abs=error)


class Crops(torch.nn.Module):
    inputs, outputs = ("image", "rois"), ("crops",)

    def forward(self, image, rois):
        return prroi_pool(image.permute(2, 0, 1)[None], rois, (5, 7), 0.5)


def test_crops_of_any_box_are_exact():
    image = torch.randint(256, (30, 41, 3), dtype=torch.uint8)
    boxes = [[3, 4, 50, 33.3], [-20, -9, 200, 90], [9, 9, 9.01, 9.3], [300, 5, 320, 9]]
    boxes += [[-50, -50, -40, -40], [8, 8, 2, 20], [0, 0, np.nan, 5]]
    rois = torch.tensor([[0, *x] for x in boxes])
    model = trace(Crops(), (image[:9, :9], rois[:2]))
    session = onnxruntime.InferenceSession(model.SerializeToString())
    wanted = Crops()(image.double(), rois).numpy()
    for count in (7, 1, 0):
        (got,) = session.run(None, {"image": image.numpy(), "rois": rois[:count].numpy()})
        assert got == pytest.approx(wanted[:count], abs=1e-3)


def test_an_export_that_differs_is_not_written(base_run, tmp_path, monkeypatch, capsys):
    def tracing_other_weights(graph, *arguments):
        model = trace(graph, *arguments)
        with torch.no_grad():
            graph.model.roi_heads.box_predictor.bbox_pred.bias += 2
        return model

    monkeypatch.setattr(exporting, "trace", tracing_other_weights)
    assert main(["export", str(base_run), "--output", str(tmp_path / "a.onnx")]) == 1
    assert "of PyTorch's boxes" in capsys.readouterr().err
    assert not (tmp_path / "a.onnx").exists()
