import pytest
import torch

from iou_d2.modeling import BoxJitter
from tests.support import oracles


@pytest.mark.parametrize("min_iou", [0.3, 0.5])
@pytest.mark.parametrize(
    "box",
    [[80, 40, 120, 70], [50, 50, 50.4, 50.7], [0, 0, 30, 20], [0, 0, 200, 100], [1, 60, 199, 62]],
    ids=["central", "tiny", "corner", "whole image", "thin"],
)
def test_jittered_ious_are_uniform(box, min_iou):
    jitter = BoxJitter(boxes_per_image=4000, min_iou=min_iou)
    boxes, _ = jitter(torch.tensor([box]).float(), torch.tensor([0]), (100, 200))
    assert (boxes >= 0).all()
    assert (boxes[:, 2:] <= torch.tensor([200, 100])).all()
    ious = torch.tensor([oracles.iou(x, box) for x in boxes.tolist()])
    # The Kolmogorov-Smirnov distance, whose 99.9% point for this many is 0.031.
    quantiles = (ious.sort().values - min_iou) / (1 - min_iou)
    assert (quantiles - torch.linspace(0, 1, 4000)).abs().max() < 0.031


def test_each_class_gets_the_same_share_of_the_jitter():
    objects, classes = torch.tensor([[10.0, 10, 20, 20]] * 10), torch.tensor([0] * 9 + [1])
    _, owners = BoxJitter(boxes_per_image=2000)(objects, classes, (50, 50))
    assert classes[owners].float().mean() == pytest.approx(0.5, abs=0.04)
