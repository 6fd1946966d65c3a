import pytest
import torch

from iou_d2.config import load_config
from iou_d2.errors import UserError
from iou_d2.planning import Hardware, apply_plan, make_plan, measure
from tests.support.annotations import dataset_of

TRIANGLE, RECTANGLE = [[0, 0, 50, 0, 50, 50]], [[0, 0, 50, 0, 50, 50, 0, 50]]


def planned(polygon, images, *overrides):
    """Of 40 images, so many have the polygon."""
    data, cfg = dataset_of([(0, 0, 0, 50, 50)], 40), load_config("auto.py", "", overrides)
    for record in data.records[:images]:
        record["annotations"] = [record["annotations"][0] | {"segmentation": polygon}]
    apply_plan(cfg, plan := make_plan(cfg, measure(data), Hardware(torch.device("cpu"))))
    return cfg, "\n".join(choice.reason for choice in plan)


@pytest.mark.parametrize(
    ("polygon", "overrides", "learns", "said"),
    [
        (TRIANGLE, [], True, "learns masks from all 40"),
        (TRIANGLE, ["train.masks=False"], False, "train.masks is off"),
        (RECTANGLE, [], False, ""),
    ],
)
def test_masks_are_learnt_if_they_say_more_than_the_boxes(polygon, overrides, learns, said):
    cfg, reasons = planned(polygon, 40, *overrides)
    assert cfg.model.zoom.network.masks == learns
    assert said in reasons


def test_a_few_images_with_masks_are_a_third_of_an_epoch():
    cfg, reasons = planned(TRIANGLE, 4)
    assert "4 of the 40 objects" in reasons
    repeated = 4 * cfg.dataloader.train.mask_repeats
    assert 1 / 3 <= repeated / (repeated + 36) < 0.4


def test_masks_cannot_be_asked_of_boxes():
    with pytest.raises(UserError, match="the labels have none"):
        planned(TRIANGLE, 0, "train.masks=True")
