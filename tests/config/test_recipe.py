import pytest
import torch

from iou_d2.config import load_config, recipe
from tests.support.annotations import dataset_of


@pytest.mark.parametrize(
    ("object_side", "image_side", "count", "size", "steps"),
    [
        (50, 1000, 60, 480, 900),  # 24 px at 480
        (10, 1000, 10, 640, 400),
        (600, 1000, 5000, 320, 1700),
        (10, 128, 60, 192, 900),
    ],
)
def test_the_recipe_fits_the_data(object_side, image_side, count, size, steps):
    objects = [(0, 0, 0, object_side, object_side)] * (10 if object_side < 100 else 2)
    cfg = load_config("auto.py")
    recipe.choose(cfg, dataset_of(objects, count, image_side), torch.device("cpu"))
    assert (cfg.train.image_size, cfg.train.max_iter) == (size, steps)


def test_the_recipe_keeps_what_was_typed():
    cfg = load_config("auto.py", "", ["train.max_iter=7", "dataloader.train.total_batch_size=3"])
    recipe.choose(cfg, dataset_of([(0, 0, 0, 9, 9)]), torch.device("cuda"))
    assert (cfg.train.max_iter, cfg.dataloader.train.total_batch_size) == (7, 3)
    assert cfg.dataloader.train.mapper.mosaic.size == 640
