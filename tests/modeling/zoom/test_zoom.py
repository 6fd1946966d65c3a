import numpy as np
import pytest
import torch
from detectron2.structures import Boxes, Instances
from torch.testing import assert_close

from iou_d2 import Predictor, Refiner
from iou_d2.cli.main import main
from iou_d2.data import Symmetries
from iou_d2.errors import UserError
from iou_d2.modeling import ZoomJitter
from iou_d2.modeling.zoom.samples import Samples
from tests.support import runs
from tests.support.annotations import corners
from tests.support.models import detections_of, make_batch, tiny_model


@pytest.fixture(scope="module")
def refiner(refiner_run):
    return Refiner(refiner_run)


def test_zoom_tightens_a_frozen_detector(base_run, zoom_run):
    before = runs.weights(base_run)
    assert_close({name: runs.weights(zoom_run)[name] for name in before}, before, rtol=0, atol=0)
    assert runs.metrics(zoom_run)["bbox/AP75"] > runs.metrics(base_run)["bbox/AP75"]


def test_every_interface_looks_at_the_full_size_image(zoom_run, image, shapes, tmp_path):
    predictor, seen = Predictor(zoom_run), []
    predictor.model.zoom.register_forward_pre_hook(lambda _, x: seen.append(x[0]))
    found = predictor(image)["instances"]
    assert_close(seen[0], torch.from_numpy(image[..., ::-1].copy()).permute(2, 0, 1))
    assert (
        main(["predict", str(zoom_run), str(shapes / "val_0001.png"), "--output", str(tmp_path)])
        == 0
    )
    for folder in (zoom_run, tmp_path):
        boxes = [corners(x["bbox"]) for x in runs.results(folder) if x["image_id"] == 1]
        assert_close(torch.tensor(boxes), found.pred_boxes.tensor)


def test_masks_are_made_for_the_zoomed_boxes():
    model, batch, seen = tiny_model("mask_rcnn", "zoom"), make_batch(), []
    model.zoom.class_counts += 1
    model.zoom.object_buckets += 1
    model.zoom.network.edge_maps.bias.data[4:] = 1
    model.roi_heads.mask_pooler.register_forward_pre_hook(
        lambda _, x: seen.append(x[1][0].tensor.clone())
    )
    zoomed = detections_of(model, batch)[0]
    model.zoom = None
    detections_of(model, batch)
    assert_close(2 * seen[0], zoomed.pred_boxes.tensor)
    assert (seen[0][:, None] - seen[1]).abs().amax(2).min() > 0.1


def test_a_turned_crop_gets_turned_edges_and_a_turned_mask():
    crops = torch.zeros(40, 3, 16, 16)
    crops[:, :, 5:9, 4:7] = 200  # in a crop from -0.3 to 1.3
    edges, classes = torch.tensor([[0.1, 0.2, 0.4, 0.6]] * 40), torch.zeros(40).long()
    xs, ys = torch.tensor([1, 4, 6, 9]), torch.tensor([5, 7, 8, 14])
    places = (torch.stack([xs, ys], 1).repeat(40, 1, 1) + 0.5) / 16
    pixels = crops[:, :, ys[:, None], xs]
    jitter = ZoomJitter(symmetries=Symmetries(quarter_turn=[]))
    turned = jitter.augmented(Samples(crops, edges, classes, places, pixels, pixels[:, :1] > 0))
    for crop, got, _, places, pixels, mask in zip(*turned, strict=True):
        inside = crop[0] > crop[0].mean() + 20
        rows, columns = inside.nonzero().T
        cells = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        assert_close(got, torch.stack(cells) / 10 - 0.3)
        xs, ys = (16 * places).long().T
        assert torch.equal(mask[0], inside[ys[:, None], xs])
        assert_close(pixels, crop[:, ys[:, None], xs])
    assert len(turned.edges.round(decimals=3).unique(dim=0)) == 8


def test_reliability_counts_objects_and_not_their_resized_repeats():
    zoom, corner = tiny_model(methods="zoom").zoom, 60 * torch.rand(70, 2)
    image, classes = torch.zeros(3, 99, 99, dtype=torch.uint8), (torch.arange(70) < 6).long()
    for scale in torch.linspace(0.7, 1.2, 8):
        boxes = Boxes(scale * torch.cat([corner, corner + 20], 1))
        target = Instances((99, 99), gt_boxes=boxes, gt_classes=classes)
        zoom.losses([{"file_name": "a.png", "image": image, "instances": target}])
    reliability = zoom.eval()(
        image, torch.tensor([[9.0, 9, 30, 30]] * 3), torch.arange(3)
    ).reliability
    assert reliability.tolist() == pytest.approx([1 - np.exp(-1), 1 - np.exp(-6 / 64), 0], abs=0.1)


def test_odd_boxes_have_defined_results(refiner, image):
    left = [[9, 9, 10, 10], [5, 5, 6.5, 60], [30, 30, 20, 20], [70, 70, 90, 90], [10, 10, 30, 30]]
    at_border = [[0, 0, 20, 20], [-30, 40, 100, 200], [1, 30, 63, 32.5]]
    result = refiner(image, left + at_border, ["ellipse"] * 4 + ["whale"] + ["triangle"] * 3)
    assert result.moved.tolist() == [False] * 5 + [True] * 3
    assert result.pred_boxes.tensor[:5].tolist() == left
    assert not result.pred_ious[:5].any()
    assert result.pred_boxes[5:].inside_box((65, 65)).all()
    assert result.pred_boxes[5:].nonempty().all()
    assert len(refiner(image, [], [])) == len(refiner(image, [], [], [])) == 0
    for boxes, classes in [([[0, 0, 9]], [0]), ([[0, 0, 9, np.nan]], [0]), ([[0, 0, 9, 9]], [3])]:
        with pytest.raises(UserError):
            refiner(image, boxes, classes)


def test_memory_does_not_follow_the_boxes_or_the_image(refiner_run):
    refiner = Refiner(refiner_run, overrides=["train.masks=False"])
    image = np.zeros((3000, 3000, 3), np.uint8)
    with runs.LargestTensor() as largest:
        refiner(image, [[0, 0, 3000, 3000]] + [[10, 10, 40, 40]] * 2000, [0] * 2001)
    assert largest.bytes < 2**22
