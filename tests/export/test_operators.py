"""The steps that have a form of their own in an export, on inputs that whole models rarely give."""

import logging

import cv2
import numpy as np
import onnx_ir as ir
import pytest
import torch
from detectron2.data import transforms as T
from PIL import Image

from iou_d2.data.images import to_bgr
from iou_d2.export.capturing import capture
from iou_d2.export.pixels import resized, shortest_edge_size, to_eight_bits
from iou_d2.ops import nms, prroi_pool
from tests.support.runtimes import RUNTIMES, open_model

BOXES = [[3, 4, 50, 33.3], [-20, -9, 200, 90], [9, 9, 9.2, 9.3], [300, 5, 320, 9], [70, 50, 99, 70]]
BOXES += [[-50, -50, -40, -40], [8, 8, 2, 20], [0, 0, np.nan, 5]]


class Operators(torch.nn.Module):
    def forward(self, image, boxes, scores):
        crops = prroi_pool(image.float().permute(2, 0, 1)[None], [boxes], (5, 7), 0.5)
        return {"crops": crops, "kept": nms(boxes, scores, torch.zeros_like(scores).long(), 0.5, 3)}


@pytest.fixture(scope="module")
def content():
    logging.getLogger("torch.__trace").handlers.clear()  # or PyTorch would record every step
    example = {
        "image": torch.zeros(90, 110, 3),
        "boxes": torch.zeros(5, 4),
        "scores": torch.zeros(5),
    }
    axes = {name: {0: "count"} for name in ("boxes", "scores", "crops")}
    axes |= {"image": {0: "height", 1: "width"}, "kept": {0: "kept"}}
    return ir.to_proto(capture(Operators(), example, axes)).SerializeToString()


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_crops_of_any_box_are_exact(content, runtime):
    image, boxes = torch.randint(256, (30, 41, 3)).float(), torch.tensor(BOXES)
    wanted = prroi_pool(image.double().permute(2, 0, 1)[None], [boxes], (5, 7), 0.5).numpy()
    model = open_model(content, runtime)
    for count in (len(boxes), 1, 0):
        got = model(image=image.numpy(), boxes=boxes[:count].numpy(), scores=np.ones(count, "f"))
        assert got["crops"] == pytest.approx(wanted[:count], abs=0.01)


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_the_earlier_box_wins_a_tie_at_any_score(content, runtime):
    boxes = np.float32([[0, 0, 9, 9], [50, 50, 59, 59]] * 20)
    feed = {"image": np.zeros((4, 4, 3), "f"), "boxes": boxes, "scores": np.full(40, -3, "f")}
    assert open_model(content, runtime)(**feed)["kept"].tolist() == [0, 1]


def test_opencv_keeps_boxes_with_negative_scores(content):
    net = cv2.dnn.readNetFromONNX(np.frombuffer(content, np.uint8))
    net.setInput(np.zeros((40, 40, 3), "f"), "image")
    net.setInput(np.float32([[0, 0, 9, 9], [50, 50, 59, 59], [0, 0, 9, 8]]), "boxes")
    net.setInput(np.float32([-4, 2, -3]), "scores")
    assert net.forward("kept").ravel().tolist() == [1, 2]


@pytest.mark.parametrize("size", [(403, 301), (41, 50), (900, 70), (96, 120), (1, 1), (2000, 1500)])
def test_resizing_is_pillows(size):
    pixels = torch.randint(256, (*size, 3), dtype=torch.uint8)
    new_size = shortest_edge_size(torch.tensor(size), 96, 200)
    resize = T.ResizeShortestEdge(96, 200, interp=Image.Resampling.BILINEAR)
    wanted = resize.get_transform(pixels.numpy()).apply_image(pixels.numpy())
    errors = np.abs(resized(pixels.float(), new_size).permute(1, 2, 0).numpy() - wanted)
    assert errors.max() <= 1
    # Pillow rounds after each pass, and shortens a very tall image first.
    assert errors.mean() < (0.2 if size == (900, 70) else 0.02)


@pytest.mark.parametrize(
    ("dtype", "brightest", "level"),
    [("uint16", 900, 4096), ("uint16", 4096, 4096), ("float32", 0.7, 1), ("float32", 300, 1)],
)
def test_deep_images_are_scaled_as_for_training(dtype, brightest, level):
    pixels = np.linspace(0, brightest, 600).astype(dtype).reshape(10, 20, 3)
    got = to_eight_bits(torch.from_numpy(pixels.astype("f")), level)
    assert np.array_equal(got, to_bgr(pixels, {dtype: level}, ""))
