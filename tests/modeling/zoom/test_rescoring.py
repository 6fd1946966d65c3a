import pytest
import torch
from detectron2.structures import Boxes, Instances

from iou_d2.modeling import Rescoring


def zoomed(boxes, ious=0.0, probs=0.0, reliability=0.0):
    ones = torch.ones(len(boxes))
    fields = {"pred_ious": ious, "class_probs": probs, "reliability": reliability}
    fields = {name: ones * torch.tensor(values) for name, values in fields.items()}
    return Instances((99, 99), pred_boxes=Boxes(torch.tensor(boxes)), **fields)


def new_score(score, *evidence):
    moved = zoomed([[0, 0, 9, 9]], *evidence)
    return Rescoring()(moved, torch.tensor([score]), torch.zeros(1).long())[1].item()


def test_a_score_follows_the_evidence_as_far_as_that_is_reliable():
    assert new_score(0.5, 0.3, 0.5, 1) < new_score(0.5, 0.3, 0.5, 0.5) < 0.5
    assert 0.5 < new_score(0.5, 0.9, 0.2, 1) < new_score(0.5, 0.9, 0.9, 1) < 1
    assert new_score(0.5, 0.9, 0.9, 0) == new_score(0.5, 0.1, 0, 0) == 0.5


def test_a_confident_detectors_order_outweighs_a_small_difference_in_iou():
    assert new_score(0.999, 0.8, 0.9, 1) > new_score(0.7, 0.82, 0.9, 1)


def test_rescoring_removes_duplicates_and_marks_down_neighbours():
    # Their IoUs with the first are 0.9, 0.7 and 0.4, and the last has another class.
    moved = zoomed([[0, 0, 10, y] for y in (10, 9, 7, 4, 10)])
    scores, classes = torch.tensor([0.9, 0.8, 0.7, 0.6, 0.5]), torch.tensor([0, 0, 0, 0, 1])
    rows, got = Rescoring()(moved, scores, classes)
    assert (rows.tolist(), got.tolist()) == ([0, 3, 4, 2], pytest.approx([0.9, 0.6, 0.5, 0.21]))
