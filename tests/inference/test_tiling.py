"""Scales and tiles, around a stand-in that finds painted rectangles in whatever it is shown."""

from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch
from detectron2.structures import Boxes, Instances, pairwise_iou

from iou_d2.data import Scales
from iou_d2.inference.model import InferenceSettings, TrainedModel
from iou_d2.inference.tiling import tiles
from iou_d2.modeling.meta_arch.detector import Detector


class BlobDetector(Detector):
    """Like a real one, it is a little off each time, boxes parts of objects at the border, and
    knows only sizes that training showed."""

    device, zoom = torch.device("cpu"), None
    selection = SimpleNamespace(nms_thresh=0.5, topk=100)

    def __init__(self):
        super().__init__()
        self.largest_input = 0

    def inference(self, batched_inputs, do_postprocess):
        return [self.find(inputs["image"][0].contiguous().numpy()) for inputs in batched_inputs]

    def find(self, image):
        self.largest_input = max(self.largest_input, image.size)
        stats = cv2.connectedComponentsWithStats((image > 127).astype(np.uint8))[2][1:, :4]
        blobs = torch.from_numpy(stats[(stats[:, 2:].max(1) >= 8) & (stats[:, 2:].max(1) <= 72)])
        boxes = torch.cat([blobs[:, :2], blobs[:, :2] + blobs[:, 2:]], 1)
        boxes = boxes + 0.06 * (torch.rand(len(boxes), 4) - 0.5) * blobs[:, 2:].repeat(1, 2)
        classes, scores = torch.zeros(len(boxes), dtype=torch.long), torch.rand(len(boxes))
        return Instances(image.shape, pred_boxes=Boxes(boxes), scores=scores, pred_classes=classes)


def check_each_is_found_once(scales, size, boxes):
    image, detector = torch.zeros(3, *size, dtype=torch.uint8), BlobDetector()
    for x1, y1, x2, y2 in boxes:
        image[:, y1:y2, x1:x2] = 255
    (output,) = TrainedModel(detector, InferenceSettings(scales=scales))([{"image": image}])
    same = pairwise_iou(output["instances"].pred_boxes, Boxes(torch.tensor(boxes))) > 0.7
    assert same.sum(0).tolist() == [1] * len(boxes)
    assert len(output["instances"]) == len(boxes)
    assert detector.largest_input <= (scales.tile + 2) ** 2


@pytest.mark.parametrize("shift", range(0, 60, 7))
def test_objects_across_seams_are_neither_lost_nor_split_nor_doubled_nor_fused(shift):
    scales = Scales(size=700, max_object=60, largest_object=55 / 700, tile=256)
    # Two pixels apart, so that every seam cuts some of them.
    corners = [(x, y) for x in range(shift, 840, 57) for y in range(shift, 640, 25)]
    assert len(list(tiles(scales, 700, 900))) > 12
    check_each_is_found_once(scales, (700, 900), [[x, y, x + 55, y + 23] for x, y in corners])


def test_objects_of_every_size_are_found_once():
    scales = Scales(size=2400, levels=[1, 1 / 4, 1 / 16], max_object=60, tile=512)
    sides, boxes, x = [10, 30, 45, 58, 60, 62, 100, 170, 235, 245, 400], [], 7
    for side in sides:
        boxes.append([x, 300, x + side, 300 + side])
        x += side + 64
    check_each_is_found_once(scales, (2400, 2400), [*boxes, [800, 1200, 1900, 2300]])


def test_with_the_same_pixel_size_a_larger_image_is_not_shrunk():
    settings = {"size": 128, "typical_side": 256, "max_object": 60, "tile": 256}
    boxes = [[x, x, x + 30, x + 30] for x in range(5, 2000, 190)]
    scales = Scales(**settings, largest_object=30 / 256, same_pixel_size=True)
    check_each_is_found_once(scales, (2048, 2048), boxes)
    assert Scales(**settings).factors(2048, 2048) == [128 / 2048]
