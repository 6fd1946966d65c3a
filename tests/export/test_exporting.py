"""Whole models, run in both runtimes on other sizes and counts than they were captured with.

Capturing is slow, so a few models share the methods between them, and each is captured once.
"""

import json
import logging
import re
import shutil
import warnings
from pathlib import Path
from unittest.mock import patch

import cv2
import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from omegaconf import OmegaConf

from iou_d2 import Predictor, Refiner
from iou_d2.cli.main import main
from iou_d2.export import exporting
from iou_d2.modeling.boxes import class_iou
from tests.support.models import save_run, tiny_config
from tests.support.runs import ROOT
from tests.support.runtimes import RUNTIMES, objections, open_model


def export(run, path, *arguments):
    # With the handlers that pytest gives this logger, PyTorch would record every step.
    logging.getLogger("torch.__trace").handlers.clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert main(["export", str(run), "--output", str(path), *map(str, arguments)]) == 0
    assert not [str(warning.message) for warning in caught]
    onnx.checker.check_model(path, full_check=True)
    return path.read_bytes()


def metadata(content):
    return {
        item.key: json.loads(item.value) for item in onnx.load_from_string(content).metadata_props
    }


def with_weight(content, ending, value):
    """The model with a constant in its one tensor whose name ends so."""
    model = onnx.load_from_string(content)
    (tensor,) = [each for each in model.graph.initializer if each.name.endswith(ending)]
    tensor.CopyFrom(onnx.numpy_helper.from_array(np.full(tensor.dims, value, "f"), tensor.name))
    return model.SerializeToString()


def rgb(bgr):
    return np.ascontiguousarray(bgr[..., ::-1])


def pictures(shapes, side=75):
    """Their shorter side needs no resizing, whose rounding would let NMS pick other boxes."""
    image = cv2.imread(str(shapes / "val_0002.png"))
    wide = cv2.resize(np.hstack([image, image[::-1]]), (side + 52, side))
    return [cv2.resize(image, (side, side + 26)), wide, wide[:, : side + 2]]


def assert_same(got, wanted):
    assert got["classes"].tolist() == wanted.pred_classes.tolist()
    assert got["scores"] == pytest.approx(wanted.scores.numpy(), abs=2e-3)
    assert got["boxes"] == pytest.approx(wanted.pred_boxes.tensor.numpy(), abs=0.1)
    assert ("ious" in got) == wanted.has("pred_ious")
    if "ious" in got:
        assert got["ious"] == pytest.approx(wanted.pred_ious.numpy(), abs=2e-3)
    assert_same_masks(got, wanted)


def assert_same_masks(got, wanted):
    masks = got.get("masks")
    if "mask_windows" in got:
        masks, start = np.zeros((len(got["boxes"]), *wanted.image_size), bool), 0
        for mask, (x1, y1, x2, y2) in zip(masks, got["mask_windows"], strict=True):
            window = mask[y1:y2, x1:x2]
            window.flat = got["mask_pixels"][start : start + window.size]
            start += window.size
        assert start == len(got["mask_pixels"])
    assert (masks is not None) == wanted.has("pred_masks")
    if masks is not None:
        assert masks.shape == wanted.pred_masks.shape
        assert (masks ^ wanted.pred_masks.numpy()).sum() <= 0.01 * masks.sum()


def assert_empty(got):
    assert {len(values) for values in got.values()} == {0}


@pytest.mark.parametrize(
    ("kind", "methods", "settings", "loops"),
    [
        (
            "mask_rcnn",
            "cascade,integral,bfp,soft_nms",
            {"model.input_format": "BGR", "model.roi_heads.test_stage": 2},
            {"Loop"},
        ),
        ("retinanet", "edge_head,iou_nms,vote,refine", {"model.refiner.steps": 1}, set()),
    ],
)
def test_the_methods(shapes, tmp_path, kind, methods, settings, loops):
    run = save_run(tiny_config(kind, methods), tmp_path / "run", settings)
    content, predictor = export(run, tmp_path / "a.onnx"), Predictor(run)
    assert objections(content) == loops
    if kind == "retinanet":
        finding_nothing = with_weight(content, "cls_score.bias", -100)
    else:  # every proposal is moved off the image
        finding_nothing = with_weight(content, "anchor_deltas.bias", 1000)
    for runtime in RUNTIMES:
        model = open_model(content, runtime)
        for image in pictures(shapes):
            wanted = predictor(image)["instances"]
            assert len(wanted)
            assert_same(model(image=rgb(image)), wanted)
        assert_empty(open_model(finding_nothing, runtime)(image=rgb(image)))


SCALES = {
    "size": 96,
    "levels": [1.0, 0.6],
    "max_object": 36,
    "typical_side": 96,
    "largest_object": 0.5,
}


@pytest.fixture(scope="module")
def scaled_run(zoom_run, calibrated, tmp_path_factory):
    """A trained run with zoom that looks at two levels, at a fixed pixel size."""
    run = shutil.copytree(calibrated(zoom_run), tmp_path_factory.mktemp("scaled") / "run")
    cfg = OmegaConf.load(run / "config.yaml")
    cfg.train.scales = {"_target_": "iou_d2.data.Scales", "same_pixel_size": True, **SCALES}
    # This tiny RPN gives all background one score, and runtimes break that tie differently.
    cfg.model.proposal_generator.post_nms_topk = [60, 3]
    OmegaConf.save(cfg, run / "config.yaml")
    return run


@pytest.fixture(scope="module")
def export_scaled(scaled_run, tmp_path_factory):
    """Runs the command on that run, whose model is captured only the first time."""
    captured, capture = [], exporting.capture

    def capture_once(*arguments):
        if not captured:
            captured.append(ir.to_proto(capture(*arguments)))
        return ir.from_proto(captured[0])

    def run(*arguments):
        path = tmp_path_factory.mktemp("export") / "a.onnx"
        with patch.object(exporting, "capture", capture_once):
            return export(scaled_run, path, "--score-thresh", 0.3, *arguments)

    return run


@pytest.fixture(scope="module")
def scaled_export(export_scaled):
    return export_scaled()


def share_found(got, wanted, least_iou):
    boxes, classes = torch.as_tensor(got[0]).float(), torch.as_tensor(got[1])
    overlaps = class_iou(wanted.pred_boxes.tensor, wanted.pred_classes, boxes, classes)
    return (overlaps.amax(1) > least_iou).float().mean()


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_trained_run_with_levels_and_zoom(scaled_run, scaled_export, shapes, runtime):
    predictor, counts = Predictor(scaled_run, score_thresh=0.3), set()
    model = open_model(scaled_export, runtime)
    for image in [*pictures(shapes, 96), np.full((96, 99, 3), 100, np.uint8)]:
        assert_same(got := model(image=rgb(image)), predictor(image)["instances"])
        counts.add(len(got["scores"]))
    assert "mask_pixels" in got
    assert predictor.trained.settings.calibration.with_score
    assert 0 in counts
    assert len(counts) > 1
    assert not objections(scaled_export)
    assert metadata(scaled_export)["scales"].items() >= SCALES.items()


def test_the_manuals_examples(scaled_run, scaled_export, shapes, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    cv2.imwrite("a.jpg", pictures(shapes, 96)[1])
    Path("model.onnx").write_bytes(scaled_export)
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/export.md").read_text(), re.S)
    names = {}
    exec("\n".join(examples[:4]), names)
    wanted = Predictor(scaled_run, score_thresh=0.3)(cv2.imread("a.jpg"))["instances"]
    assert capsys.readouterr().out.startswith(("ellipse", "rectangle", "triangle"))
    assert names["boxes"] == pytest.approx(wanted.pred_boxes.tensor.numpy(), abs=0.1)
    areas = [patch.area for patch in wanted.pred_masks.patches]
    assert [mask.sum() for mask in names["masks"]] == pytest.approx(areas, abs=3)

    # A detector that is never wrong shows that the tiles give each object once, and whole.
    objects = [[3, 5, 20, 30], [75, 70, 123, 118], [150, 90, 198, 99], [90, 180, 100, 228]]
    painted = np.zeros((230, 250), np.uint8)
    for x1, y1, x2, y2 in objects:
        painted[y1:y2, x1:x2] = 1

    def perfect(_, feed):
        assert feed["image"].size < painted.size
        boxes = cv2.connectedComponentsWithStats(feed["image"])[2][1:, :4]
        boxes[:, 2:] += boxes[:, :2]
        return boxes, np.ones(len(boxes)), np.zeros(len(boxes))

    monkeypatch.setattr(names["session"], "run", perfect)
    boxes, *_ = names["detect_in_tiles"](names["session"], painted, side=96)
    assert sorted(boxes.tolist()) == sorted(objects)


def test_int8(scaled_run, export_scaled, shapes):
    content = export_scaled("--int8")
    assert not objections(content)
    tensors = map(onnx.numpy_helper.to_array, onnx.load_from_string(content).graph.initializer)
    weights = [tensor for tensor in tensors if tensor.dtype == np.int8 and tensor.ndim > 1]
    assert {weight.ndim for weight in weights} == {2, 4}
    # Without VNNI, a processor adds two products of a byte and a weight in 16 bits.
    assert 2 * 255 * max(int(np.abs(weight).max()) for weight in weights) < 2**15
    image = pictures(shapes, 96)[0]
    best = Predictor(scaled_run)(image)["instances"][:1]
    for runtime in RUNTIMES:
        got = open_model(content, runtime)(image=rgb(image))
        assert share_found((got["boxes"], got["classes"]), best, 0.85) == 1


def test_an_export_that_differs_is_not_written(
    scaled_run, scaled_export, tmp_path, monkeypatch, capsys
):
    other = onnx.load_from_string(with_weight(scaled_export, "bbox_pred.bias", 5))
    monkeypatch.setattr(exporting, "capture", lambda *_: ir.from_proto(other))
    arguments = ["--output", str(tmp_path / "a.onnx"), "--score-thresh", "0.3"]
    assert main(["export", str(scaled_run), *arguments]) == 1
    assert "of PyTorch's boxes" in capsys.readouterr().err
    assert not (tmp_path / "a.onnx").exists()


def test_a_refiner_of_deep_images(refiner_run, shapes, tmp_path):
    deep = "data.white_levels={'uint16': 4096}"
    content = export(refiner_run, tmp_path / "a.onnx", "--set", deep)
    refiner = Refiner(refiner_run, overrides=[deep])
    assert metadata(content)["white_level"] == 4096
    assert not objections(content)
    boxes = np.float32([[5, 6, 30, 28], [-9, 20, 25, 400], [3, 3, 4, 30], [8, 8, 20, 20]])
    classes = np.array([0, 2, 1, -1])
    for runtime in RUNTIMES:
        model = open_model(content, runtime)
        for image, count in zip(pictures(shapes), (4, 1, 0), strict=True):
            image = image.astype(np.uint16) * 3  # too dark to show its own depth
            given = {"given_boxes": boxes[:count], "classes": classes[:count]}
            got = model(image=rgb(image).astype(np.float32), **given)
            wanted = refiner(image, *given.values())
            assert got["boxes"] == pytest.approx(wanted.pred_boxes.tensor.numpy(), abs=0.01)
            assert got["given_ious"] == pytest.approx(wanted.given_ious.numpy(), abs=1e-3)
            assert_same_masks(got, wanted)
