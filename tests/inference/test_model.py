from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from torch.testing import assert_close

from iou_d2 import Predictor
from iou_d2.data import Scales
from iou_d2.data.formats.coco import read_coco
from iou_d2.evaluation.scoring import score
from iou_d2.inference.model import InferenceSettings, TrainedModel
from tests.support import runs
from tests.support.models import (
    detections_of,
    fields,
    make_batch,
    save_run,
    tiny_config,
    tiny_model,
)

SEES_EVERYTHING = {
    "model.test_topk_candidates": 1000,
    "model.max_detections_per_image": 100,
    "model.head.prior_prob": 0.9,
}


def test_limits_follow_dense_data(train, content, shapes, tmp_path):
    grid = [[3 * (k % 20), 4 * (k // 20), 2.5, 3] for k in range(300)]
    content.update(
        images=content["images"][:1],
        annotations=[{"image_id": 1, "category_id": 1, "bbox": x} for x in grid],
    )
    dense = runs.write(tmp_path / "dense.json", content)
    perfect = [[{"bbox": x, "category_id": 0, "score": 0.9} for x in grid]]
    assert score(read_coco(dense, shapes), perfect).summary()["AP"] == pytest.approx(100)
    assert train(tmp_path / "run", f"data.val_json={dense}", f"data.image_root={shapes}") == 0
    assert len(runs.results(tmp_path / "run")) >= 300


def test_a_predictor_makes_room_for_an_image_denser_than_its_data(tmp_path):
    run, image = (
        save_run(tiny_config("retinanet"), tmp_path / "run", SEES_EVERYTHING),
        np.zeros((64, 64, 3), np.uint8),
    )
    assert len(Predictor(run)(image)["instances"]) > 100
    assert (
        len(Predictor(run, overrides=["model.max_detections_per_image=100"])(image)["instances"])
        <= 100
    )


def test_a_model_that_is_sure_of_nothing_gets_no_more_room(tmp_path):
    predictor = Predictor(save_run(tiny_config("retinanet"), tmp_path / "run", SEES_EVERYTHING))
    predictor.model.head.cls_score.weight.data.zero_()
    predictor.model.head.cls_score.bias.data.zero_()
    assert len(predictor(np.zeros((64, 64, 3), np.uint8))["instances"]) in range(90, 101)


def test_threads_that_share_a_predictor_get_what_one_gets(tmp_path):
    predictor = Predictor(save_run(tiny_config("retinanet"), tmp_path / "run", SEES_EVERYTHING))
    image = np.zeros((64, 64, 3), np.uint8)
    alone = len(predictor(image)["instances"])
    with ThreadPoolExecutor(4) as pool:
        counts = {len(output["instances"]) for output in pool.map(predictor, [image] * 12)}
    assert counts == {alone}
    assert alone > predictor.model.max_detections_per_image == 100


@pytest.mark.parametrize("kind", ["faster_rcnn", "mask_rcnn", "retinanet"])
def test_it_gives_what_the_model_itself_gives(kind):
    model, batch = tiny_model(kind, "iou_net").eval(), make_batch()
    got = TrainedModel(model, InferenceSettings())(batch)
    for ours, wanted in zip(got, detections_of(model, batch), strict=True):
        assert len(wanted)
        assert_close(fields(ours["instances"]), fields(wanted))


def test_with_scales_an_images_result_does_not_depend_on_its_batch():
    scales = Scales(size=96, levels=[1, 0.5], max_object=30, tile=64)
    trained = TrainedModel(tiny_model().eval(), InferenceSettings(scales=scales))
    batch = [*make_batch(), *make_batch()]
    for inputs, together in zip(batch, trained(batch), strict=True):
        (alone,) = trained([inputs])
        assert len(alone["instances"]) == len(together["instances"]) > 0
        assert_close(alone["instances"].scores, together["instances"].scores)
