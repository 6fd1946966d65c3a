import tracemalloc

import cv2
import numpy as np
import pytest
import torch

from iou_d2 import Predictor, Refiner
from iou_d2.config import build
from iou_d2.data import Scales
from iou_d2.inference.model import InferenceSettings, TrainedModel
from iou_d2.masks import CroppedMasks, Patch
from tests.support import runs
from tests.support.annotations import corners
from tests.support.models import detections_of, make_batch, tiny_config


def labels_of(content):
    return [x for x in content["annotations"] if x["image_id"] == 1]


def test_evaluation_scores_the_masks_as_pycocotools_does(zoom_run, shapes):
    theirs = runs.pycocotools_scores(shapes / "val.json", runs.results(zoom_run), "segm")
    assert runs.metrics(zoom_run)["segm/AP"] == pytest.approx(100 * theirs.stats[0])
    assert theirs.stats[0] > 0.3


@pytest.mark.parametrize("scale", [1, 12])
def test_a_refiner_turns_boxes_into_masks_at_any_size(refiner_run, image, content, scale):
    image, labels = cv2.resize(image, None, fx=scale, fy=scale), labels_of(content)
    boxes = scale * np.array([corners(x["bbox"]) for x in labels])
    masks = Refiner(refiner_run)(image, boxes, [x["category_id"] - 1 for x in labels]).pred_masks
    for patch, x in zip(masks.patches, labels, strict=True):
        true = Patch.of((scale * np.array(x["segmentation"])).tolist(), image.shape[:2])
        assert patch.iou(true) > 0.75


def test_objects_get_the_same_masks_in_tiles(zoom_run, image):
    model, large = Predictor(zoom_run).model, np.tile(image[..., ::-1], (4, 4, 1))
    inputs, unions = [{"image": torch.from_numpy(large).permute(2, 0, 1)}], []
    for tile in (999, 192):
        scales = Scales(size=384, max_object=48, largest_object=0.12, tile=tile)
        (output,) = TrainedModel(model, InferenceSettings(scales=scales, max_detections=300))(
            inputs
        )
        found = output["instances"]
        unions.append(Patch(0, 0, found[found.scores > 0.5].pred_masks.any(0).numpy()))
    assert unions[0].area > 16 * 100
    assert unions[0].iou(unions[1]) > 0.85


def test_memory_follows_the_objects_and_not_the_image(refiner_run):
    refiner, image = Refiner(refiner_run), np.zeros((4000, 4000, 3), np.uint8)
    corner = np.random.default_rng(0).uniform(0, 3950, (1000, 2))
    tracemalloc.start()
    with runs.LargestTensor() as largest:
        masks = refiner(image, np.hstack([corner, corner + 40]), [0] * 1000).pred_masks
    assert len([patch.to_rle((4000, 4000)) for patch in masks.patches]) == 1000
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak + largest.bytes < 2 * image.nbytes  # whole masks would take 16 GB


def test_zoom_replaces_the_masks_of_a_mask_rcnn():
    cfg, batch = tiny_config("mask_rcnn", "zoom,freeze"), make_batch()
    cfg.model.zoom.network.masks = True
    model = build(cfg, "model")
    assert model.train()(batch)["loss_zoom_mask"] > 0
    model.roi_heads.mask_head.register_forward_pre_hook(lambda *_: pytest.fail("it ran"))
    for found, inputs in zip(detections_of(model, batch), batch, strict=True):
        assert isinstance(found.pred_masks, CroppedMasks)
        assert found.pred_masks.shape == (len(found), inputs["height"], inputs["width"])


def test_an_object_without_a_mask_teaches_nothing_about_masks():
    cfg, batch = tiny_config(methods="zoom"), make_batch()
    cfg.model.zoom.network.masks = True
    zoom = build(cfg, "model").zoom
    for inputs in batch:
        inputs["instances"].gt_segmentations = np.full(len(inputs["instances"]), None)
    losses = zoom.losses(batch)
    assert losses["loss_zoom_mask"] == 0 < losses["loss_zoom_edges"]
