"""Drawn figures whose symmetries are known, seen through their pixels alone."""

import cv2
import numpy as np
import pytest
import torch
from detectron2.structures import BoxMode

from iou_d2.config import build, load_config
from iou_d2.data.dataset import Dataset
from iou_d2.errors import UserError
from iou_d2.planning import Hardware, apply_plan, make_plan, measure
from iou_d2.planning.symmetry_probe import probe

# Three rows of three cells. The names say nothing of the shapes.
RIGHT, LEFT, UP, DOWN = "110 011 110", "011 110 011", "010 111 101", "101 111 010"
RING, CROSS, ELL, JAY = "111 101 111", "010 111 010", "100 100 111", "001 001 011"


def drawn(folder, figures):
    rng, records = np.random.default_rng(0), []
    for k in range(40):
        image, objects = rng.integers(60, size=(40, 40 * len(figures)), dtype=np.uint8), []
        for label, figure in enumerate(figures):
            cells = np.array([list(row) for row in figure.split()]) == "1"
            x, y = 40 * label + rng.integers(6, 11), rng.integers(6, 11)
            image[y : y + 24, x : x + 24][cells.repeat(8, 0).repeat(8, 1)] = rng.integers(150, 255)
            box = {"bbox": [x, y, 24, 24], "bbox_mode": BoxMode.XYWH_ABS, "iscrowd": 0}
            objects.append(box | {"category_id": label})
        cv2.imwrite(name := str(folder / f"{k}.png"), image)
        size = {"height": image.shape[0], "width": image.shape[1]}
        records.append({"file_name": name, "annotations": objects, **size})
    return Dataset("", records, [{"id": k, "name": f"c{k}"} for k in range(len(figures))])


def chosen(dataset, *overrides):
    cfg = load_config("auto.py", "", overrides)
    effects = probe(dataset, lambda crops: crops[:, :, 14:-14, 14:-14], "RGB")
    apply_plan(
        cfg, make_plan(cfg, measure(dataset, effects=effects), Hardware(torch.device("cpu")))
    )
    symmetries = build(cfg, "dataloader.train.mapper.augmentations.1.symmetries")
    assert build(cfg, "model.zoom.lessons").symmetries == symmetries
    return [None if pairs is None else dict(pairs) for pairs in vars(symmetries).values()]


@pytest.mark.parametrize(
    ("figures", "wanted"),
    [
        ([RING, CROSS], [{}, {}, {}]),
        ([RIGHT, RING, LEFT], [{0: 2, 2: 0}, {}, None]),
        ([UP, RING], [{}, None, None]),
        ([RIGHT, UP, LEFT, DOWN], [{0: 2, 2: 0}, {1: 3, 3: 1}, {0: 1, 1: 2, 2: 3, 3: 0}]),
        ([ELL, JAY, RING], [None, None, None]),
        ([RIGHT], [None, {}, None]),
    ],
)
def test_pairs_are_swapped_and_only_free_transforms_are_used(tmp_path, figures, wanted):
    assert chosen(drawn(tmp_path, figures)) == wanted


def test_one_key_overrides_the_choice_and_pairs_are_still_swapped(tmp_path):
    data = drawn(tmp_path, [RIGHT, RING, LEFT])
    assert chosen(data, "train.symmetries=[]") == [None] * 3
    assert chosen(data, "train.symmetries=[mirror]") == [{0: 2, 2: 0}, None, None]
    with pytest.raises(UserError, match="quarter_turn"):
        chosen(data, "train.symmetries=[flip]")
