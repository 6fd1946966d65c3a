"""Mosaics of images in which each object is a rectangle of its own colour."""

from itertools import islice

import cv2
import numpy as np
import pytest
import torch
from detectron2.data import transforms as T
from detectron2.structures import BoxMode

from iou_d2.data import ImageMapper, Mosaic, TrainLoader, mapper
from iou_d2.errors import UserError


def painted(folder, count, side, size=(150, 200)):
    """Image k is black, but for one object of class k whose red value is 130 + k."""
    rng, records = np.random.default_rng(0), []
    for k in range(count):
        y, x = (int(rng.integers(n - side + 1)) for n in size)
        image = np.zeros((*size, 3), np.uint8)
        image[y : y + side, x : x + side] = 0, 255, 130 + k
        cv2.imwrite(name := str(folder / f"{k}.png"), image)
        box = {"bbox": [x, y, side, side], "bbox_mode": BoxMode.XYWH_ABS, "category_id": k}
        records.append(
            {"file_name": name, "height": size[0], "width": size[1], "annotations": [box]}
        )
    return records


def batches(records, count, edges=(90, 180), start=0, workers=0, **mosaic):
    steps = [T.ResizeShortestEdge(edges, 999, "range"), T.RandomFlip()]
    make = ImageMapper(
        True,
        augmentations=steps,
        image_format="RGB",
        keep_original=True,
        mosaic=Mosaic(size=128, **mosaic),
    )
    loader = TrainLoader(
        dataset=records, mapper=make, total_batch_size=2, start_iter=start, num_workers=workers
    )
    return [x for batch in islice(loader, count) for x in batch]


@pytest.mark.parametrize("side", [20, 60, 140])
def test_every_visible_object_has_a_box_that_fits_it(tmp_path, side):
    for sample in batches(painted(tmp_path, 6, side), 30, min_visibility=0):
        red, green, _ = sample["image"].numpy()
        unexplained, objects = green == 255, sample["instances"]
        for box, k in zip(objects.gt_boxes.tensor.tolist(), objects.gt_classes, strict=True):
            x1, y1, x2, y2 = map(round, box)
            assert (red[y1 + 2 : max(y2 - 2, 0), x1 + 2 : max(x2 - 2, 0)] == 130 + int(k)).all()
            unexplained[y1:y2, x1:x2] = False
        assert not unexplained.any()


@pytest.mark.parametrize(("side", "tiles"), [(20, 4), (110, 1)])
def test_small_objects_fill_four_tiles_and_a_large_one_is_shown_whole(tmp_path, side, tiles):
    for sample in batches(painted(tmp_path, 6, side), 10, edges=(150, 150), random_crop_prob=0):
        boxes = sample["instances"].gt_boxes.tensor
        assert (boxes[:, 2:] - boxes[:, :2]).tolist() == [[side, side]] * tiles
        assert sample["original_image"].shape == (3, 150, 200)
        assert sample["original_instances"].gt_boxes.area().tolist() == [side**2]


def test_a_rare_class_is_drawn_more_often_than_its_share(tmp_path):
    records = painted(tmp_path, 20, 20)
    for record in records[1:]:
        record["annotations"][0]["category_id"] = 1
    classes = torch.cat([x["instances"].gt_classes for x in batches(records, 150)])
    assert 0.065 < (classes == 0).float().mean() < 0.12


@pytest.mark.parametrize("workers", [0, 2])
def test_a_resumed_loader_makes_the_same_mosaics(tmp_path, workers):
    records = painted(tmp_path, 9, 30)
    wanted, got = (
        batches(records, 8, workers=workers)[10:],
        batches(records, 3, start=5, workers=workers),
    )
    assert all(torch.equal(a["image"], b["image"]) for a, b in zip(wanted, got, strict=True))


def test_the_other_tiles_are_seldom_read_again(tmp_path, monkeypatch):
    read, calls = mapper.read_image, []
    monkeypatch.setattr(mapper, "read_image", lambda *x: calls.append(x) or read(*x))
    assert len(batches(painted(tmp_path, 40, 20), 20)) == 40
    assert len(calls) < 50


def test_images_without_objects_and_thin_ones(tmp_path):
    records = [x | {"annotations": []} for x in painted(tmp_path, 2, 2, size=(2, 300))]
    for sample in batches(records, 3):
        assert (sample["image"].shape, len(sample["instances"])) == ((3, 128, 128), 0)


@pytest.mark.parametrize("settings", [{"use_instance_mask": True}, {"augmentations": []}])
def test_what_a_mosaic_cannot_do_is_refused(settings):
    usual = {"augmentations": [T.ResizeShortestEdge(64)], "image_format": "RGB"}
    with pytest.raises(UserError, match="mosaic to None"):
        ImageMapper(True, mosaic=Mosaic(), **usual | settings)
