import pytest
import torch

from iou_d2.modeling import Rescoring
from iou_d2.modeling.zoom.rescoring import Moved
from tests.support.models import tiny_model


def test_rescoring_follows_its_formula():
    boxes = torch.tensor([[0.0, 0, 9, 9], [0, 0, 9, 8], [20, 20, 30, 30], [40, 40, 50, 50]])
    ious, probs, trust = torch.tensor([[0.5, 0.9, 0.8, 0], [0.9, 0.9, 0.05, 0], [1, 1, 0.5, 0]])
    scores = torch.tensor([0.8, 0.6, 0.7, 0.3])
    rows, got = Rescoring()(
        Moved(boxes, ious, ious, probs, trust, trust > 0), scores, torch.zeros(4).long()
    )
    odds = [1.5 * 1.5**4 / 0.3, 0.7 / 0.3 * ((0.8 / 0.6) ** 4 * 0.5) ** 0.5]
    wanted = [odds[0] / (1 + odds[0]) * 0.9**0.1, odds[1] / (1 + odds[1]) * 0.8**0.05, 0.3]
    assert (rows.tolist(), got.tolist()) == ([1, 2, 3], pytest.approx(wanted))


def test_rescoring_removes_duplicates_and_marks_down_neighbours():
    # Their IoUs with the first are 0.9, 0.7 and 0.4, and the last has another class.
    boxes = torch.tensor([[0.0, 0, 10, y] for y in (10, 9, 7, 4, 10)])
    scores, classes = torch.tensor([0.9, 0.8, 0.7, 0.6, 0.5]), torch.tensor([0, 0, 0, 0, 1])
    unseen = Moved(boxes, *torch.zeros(4, 5), torch.zeros(5, dtype=torch.bool))
    rows, got = tiny_model(methods="zoom").zoom.rescoring(unseen, scores, classes)
    assert (rows.tolist(), got.tolist()) == ([0, 3, 4, 2], pytest.approx([0.9, 0.6, 0.5, 0.21]))
