import pytest
import torch

from iou_d2.modeling import ZoomJitter


def test_lessons_favour_rare_classes_by_the_square_root():
    boxes, classes = (
        torch.tensor([[10.0, 10, 30, 30], [50, 50, 70, 70], [5, 5, 6, 90]]),
        torch.arange(3),
    )
    lessons = ZoomJitter(boxes_per_image=4000, negative_fraction=0)
    (lesson,) = lessons([(99, 99)], [boxes], [classes], torch.tensor([900.0, 100, 1]))
    assert (lesson.classes.bincount(minlength=3) / 4000).tolist() == pytest.approx(
        [0.25, 0.75, 0], abs=0.03
    )
