import pytest
import torch
import torchvision
from torch.testing import assert_close

from iou_d2.ops import guided_nms, nms, nms_leaders, soft_nms
from tests.support import oracles


def clustered(count, classes=3):
    corner = torch.randint(4, (count, 2)) * 30.0 + torch.rand(count, 2) * 15 - 50
    boxes = torch.cat([corner, corner + 20 + torch.rand(count, 2) * 15], 1)
    return boxes, torch.rand(count), torch.rand(count), torch.randint(classes, (count,))


@pytest.mark.parametrize("count", [0, 1, 17, 300])
def test_guided_nms_is_algorithm_1(backend, count):
    inputs = boxes, _, ious, classes = clustered(count)
    expected = oracles.guided_nms(*(x.tolist() for x in inputs), 0.5)
    keep, scores = guided_nms(*inputs, 0.5)
    assert list(zip(keep.tolist(), scores.tolist(), strict=True)) == [x[:2] for x in expected]
    leaders = {member: leader for leader, _, members in expected for member in members}
    assert dict(enumerate(nms_leaders(boxes, ious, classes, 0.5).tolist())) == leaders


def test_nms_matches_torchvision_class_by_class(backend):
    boxes, scores, _, classes = clustered(900)
    keep = nms(boxes, scores, classes, 0.6)
    assert (scores[keep].diff() <= 0).all()
    assert torch.equal(nms(boxes, scores, classes, 0.6, limit=7), keep[:7])
    for label in range(3):
        (members,) = torch.where(classes == label)
        expected = members[torchvision.ops.nms(boxes[members], scores[members], 0.6)]
        assert torch.equal(keep[classes[keep] == label], expected)


def test_guided_soft_nms(backend):
    boxes, scores, ious, classes = clustered(150, classes=1)
    expected = oracles.guided_soft_nms(boxes.tolist(), scores.tolist(), ious.tolist(), 0.5, 0.05)
    keep, decayed = soft_nms(boxes, scores, classes, 0.5, min_score=0.05, ious=ious)
    assert dict(zip(keep.tolist(), decayed.tolist(), strict=True)) == pytest.approx(expected, 1e-4)


def test_the_earlier_box_wins_a_tie(backend):
    boxes = torch.tensor([[0.0, 0, 9, 9], [50, 50, 59, 59]]).repeat(20, 1)
    scores, classes = torch.ones(40), torch.zeros(40, dtype=torch.int64)
    assert nms(boxes, scores, classes, 0.5).tolist() == [0, 1]
    assert guided_nms(boxes, scores, scores, classes, 0.5)[0].tolist() == [0, 1]
    assert soft_nms(boxes, scores, classes)[0].tolist() == [0, 1]


def test_boxes_without_area_or_with_nan_affect_no_other(backend):
    nan = float("nan")
    boxes = torch.tensor([[0, 0, 9, 9], [nan, 0, 9, 9], [3, 3, 3, 3], [3, 3, 3, 3]])
    scores, classes = torch.tensor([0.1, 0.4, 0.3, 0.2]), torch.zeros(4, dtype=torch.int64)
    assert nms(boxes, scores, classes, 0.5).tolist() == [1, 2, 3, 0]
    assert_close(soft_nms(boxes, scores, classes, decay="gaussian")[1], scores[[1, 2, 3, 0]])


@pytest.mark.parametrize("isa", ["baseline", "avx2"])
def test_older_instruction_sets(monkeypatch, isa):
    boxes, scores, _, classes = clustered(300)
    expected = nms(boxes, scores, classes, 0.5), soft_nms(boxes, scores, classes)
    monkeypatch.setenv("IOU_D2_CPU", isa)
    assert_close((nms(boxes, scores, classes, 0.5), soft_nms(boxes, scores, classes)), expected)


def test_mismatched_lengths_raise():
    boxes, scores, _, classes = clustered(5)
    with pytest.raises(RuntimeError, match="for each box"):
        nms(boxes, scores[:4], classes, 0.5)


def test_opcheck():
    boxes, scores, ious, classes = clustered(20)
    torch.library.opcheck(torch.ops.iou_d2.nms_leaders, (boxes, scores, classes, 0.5))
    settings = (0.5, True, 0.5, 0.0)
    torch.library.opcheck(torch.ops.iou_d2.soft_nms, (boxes, scores, ious, classes, *settings))
