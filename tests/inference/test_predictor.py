import cv2
import numpy as np
import pytest
import torch
from torch.testing import assert_close

from iou_d2 import Predictor
from iou_d2.errors import UserError
from tests.support import runs
from tests.support.annotations import corners
from tests.support.models import detections_of, fields, make_batch, tiny_model


@pytest.fixture(scope="module")
def predictor(iou_run):
    return Predictor(iou_run)


def test_it_repeats_the_evaluation(predictor, iou_run, image):
    instances = predictor(image)["instances"]
    expected = [x for x in runs.results(iou_run) if x["image_id"] == 1]
    assert_close(instances.pred_boxes.tensor, torch.tensor([corners(x["bbox"]) for x in expected]))
    assert instances.pred_ious.tolist() == [x["pred_iou"] for x in expected]
    assert [predictor.category_ids[k] for k in instances.pred_classes] == [
        x["category_id"] for x in expected
    ]


def test_a_batch_equals_single_calls(predictor, image):
    images = [image, image[:40], image[:, ::-1]]
    for together, alone in zip(predictor(images), map(predictor, images), strict=True):
        assert_close(
            fields(together["instances"]), fields(alone["instances"]), rtol=1e-3, atol=1e-2
        )
    assert predictor([]) == []


def test_inference_mode(predictor, iou_run, image):
    with torch.inference_mode():
        got = Predictor(iou_run)(image)["instances"]
    assert_close(fields(got), fields(predictor(image)["instances"]))


def test_arrays_as_opencv_reads_them_unchanged(predictor, image):
    grey = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)
    pairs = [
        (grey, np.dstack([grey] * 3)),
        (np.dstack([image, grey]), image),
        (image * np.uint16(257), image),
        (image / 255, image),
    ]
    for odd, plain in pairs:
        assert_close(fields(predictor(odd)["instances"]), fields(predictor(plain)["instances"]))
    for wrong in (None, "a.png", image - 300.0, image.transpose(2, 0, 1)):
        with pytest.raises(UserError):
            predictor(wrong)


@pytest.mark.parametrize("methods", ["vote", "soft_nms", "zoom"])
def test_no_score_is_below_the_threshold(methods):
    model = tiny_model(methods=methods)
    (
        model.roi_heads.box_predictor.test_score_thresh,
        model.roi_heads.box_predictor.test_topk_per_image,
    ) = 0.22, 100
    if model.zoom:
        model.zoom.class_counts += 1
        model.zoom.object_buckets += 1
        model.zoom.network.iou_head[-1].bias.data += 0.35
    scores = torch.cat([x.scores for x in detections_of(model, make_batch())])
    assert len(scores)
    assert scores.min() > 0.22
