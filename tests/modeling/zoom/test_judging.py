import cv2
import numpy as np
import pytest
import torch

from iou_d2 import Refiner
from iou_d2.data.mapper import as_planes
from iou_d2.modeling.boxes import widened
from iou_d2.modeling.zoom.judging import judge
from tests.support import runs
from tests.support.annotations import corners


@torch.no_grad()
def test_labels_have_more_support_than_loose_boxes_and_a_mirror_changes_nothing(
    refiner_run, shapes
):
    zoom, content = Refiner(refiner_run).model.zoom, runs.read(shapes / "val.json")
    ids, ratios = [x["id"] for x in content["categories"]], []
    for entry in content["images"]:
        objects = [x for x in content["annotations"] if x["image_id"] == entry["id"]]
        boxes = torch.tensor([corners(x["bbox"]) for x in objects], dtype=torch.float32)
        classes = torch.tensor([ids.index(x["category_id"]) for x in objects])
        image = as_planes(cv2.imread(str(shapes / entry["file_name"])), "RGB")
        support = judge(zoom, image, boxes, classes).support
        mirrored = torch.tensor([64, 0, 64, 0]) + boxes[:, [2, 1, 0, 3]] * torch.tensor(
            [-1, 1, -1, 1]
        )
        assert judge(zoom, image.flip(2), mirrored, classes).support == pytest.approx(
            support, abs=1e-3
        )
        ratios += (support / judge(zoom, image, widened(boxes, 0.15), classes).support).tolist()
    assert np.median(ratios) > 1.5
