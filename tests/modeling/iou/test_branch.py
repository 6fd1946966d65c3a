import pytest
import torch
from detectron2.structures import Boxes, Instances
from torch import nn
from torch.testing import assert_close

from tests.support import oracles
from tests.support.models import losses_of, make_batch, tiny_model


@pytest.mark.parametrize("kind", ["faster_rcnn", "retinanet"])
def test_training_a_frozen_detector_changes_only_the_branch(kind):
    model, batch = tiny_model(kind, "iou_head,freeze"), make_batch()
    before = {name: x.clone() for name, x in model.state_dict().items()}
    sum(losses_of(model, batch).values()).backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    changed = {name for name, x in model.state_dict().items() if not torch.equal(x, before[name])}
    assert changed == {name for name in before if "iou_branch" in name}


class Answers(nn.Module):
    """A head that gives fixed outputs."""

    def __init__(self, ious, offsets):
        super().__init__()
        self.outputs = ious, offsets

    def forward(self, pooled, classes):
        return self.outputs


class FixedJitter:
    def __init__(self, boxes, owners, min_iou):
        self.drawn, self.min_iou = (torch.tensor(boxes), torch.tensor(owners)), min_iou

    def __call__(self, *_):
        return self.drawn


@pytest.fixture
def lesson():
    """The last box is drawn from object 0, but fits object 2, which has the same class, better."""
    objects = [[10.0, 10, 50, 30], [12.0, 8, 48, 34], [16.0, 12, 58, 32]]
    boxes = [[12.0, 11, 47, 33], [10.0, 10, 50, 30], [15.0, 12, 57, 31]]
    model = tiny_model(methods="iou_net_plus")
    target = Instances((96, 128), gt_boxes=Boxes(objects), gt_classes=torch.tensor([0, 1, 0]))
    return model.roi_heads.iou_branch, model.features(make_batch()[:1])[1], target, boxes, objects


@pytest.mark.parametrize("min_iou", [0.3, 0.5])
def test_the_iou_and_edge_losses_follow_their_formulas(lesson, min_iou):
    branch, features, target, boxes, objects = lesson
    said_ious, said_offsets = torch.tensor([0.9, -0.4, 0.55]), torch.randn(3, 4)
    branch.jitter = FixedJitter(boxes, [0, 1, 0], min_iou)
    branch.head, branch.loss_weight = Answers(said_ious, said_offsets), 2.0
    iou_loss = edge_loss = 0
    for box, truth, iou, offsets in zip(boxes, objects, said_ious, said_offsets, strict=True):
        # min_iou maps to -1, and 1 to 1.
        error = abs(iou - (2 * (oracles.iou(box, truth) - min_iou) / (1 - min_iou) - 1))
        iou_loss += 5 * error**2 if error < 0.1 else error - 0.05
        for k in range(4):
            side = box[2 + k % 2] - box[k % 2]
            edge_loss += abs(offsets[k] - 10 * (truth[k] - box[k]) / side) / 4
    assert_close(
        branch.losses(features, [target]),
        {"loss_iou": 2 * iou_loss / 3, "loss_edges": 2 * edge_loss / 3},
    )


def test_outputs_without_loss_decode_to_the_true_ious_and_boxes(lesson):
    branch, features, target, boxes, objects = lesson
    ious, offsets = torch.zeros(3, requires_grad=True), torch.zeros(3, 4, requires_grad=True)
    branch.jitter, branch.head = FixedJitter(boxes, [0, 1, 0], 0.5), Answers(ious, offsets)
    optimizer = torch.optim.Adam([ious, offsets])
    for step in range(250):
        optimizer.param_groups[0]["lr"] = 0.3 * 0.97**step
        optimizer.zero_grad()
        sum(branch.losses(features, [target]).values()).backward()
        optimizer.step()
    rois = torch.tensor([[0, *x] for x in boxes])
    maps = [features[x] for x in branch.in_features]
    got_ious, got_boxes = branch(maps, rois, torch.zeros(3).long(), torch.tensor([0, 1, 0]))
    assert got_ious.tolist() == pytest.approx(list(map(oracles.iou, boxes, objects)), abs=0.003)
    assert_close(got_boxes, torch.tensor(objects), atol=0.02, rtol=0)
