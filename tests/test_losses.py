"""The IoU branch's losses, OHEM and the optimiser, against their definitions."""

import oracles
import pytest
import torch
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.structures import Boxes, Instances
from models import make_batch, tiny_model
from torch import nn
from torch.testing import assert_close

from iou_d2.modeling import HighestLoss, Sampler
from iou_d2.modeling.sampling.matches import Matches, Samples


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


def test_ohem_in_the_papers_form():
    corners = torch.rand(60, 2) * 12
    boxes = torch.cat([corners, corners + 20 + 8 * torch.rand(60, 2)], 1)
    truth = torch.tensor([[5.0, 5, 30, 30]]).expand(60, 4)
    classes = torch.tensor([0, 1, 2, 2, 2]).repeat(12)
    matches = Matches(boxes, truth, classes, torch.rand(60), torch.zeros(60).long())
    transform = Box2BoxTransform((1.0, 1.0, 1.0, 1.0))
    samples = Samples(matches, torch.randn(60, 3), torch.randn(60, 4) / 4, transform)
    errors = (samples.deltas - transform.get_deltas(boxes, truth)).abs().sum(1)
    losses = -samples.logits.log_softmax(1)[range(60), classes] + errors * (classes < 2)
    hardest = []
    for k in losses.argsort(descending=True).tolist():
        if all(oracles.iou(boxes[k].tolist(), boxes[j].tolist()) <= 0.7 for j in hardest):
            hardest.append(k)
    assert hardest[:10] != losses.topk(10).indices.tolist()
    sampler = Sampler(priority=HighestLoss(quotas=False, box_loss=True, nms_thresh=0.7))
    rows, _ = sampler(
        matches, samples, num_classes=2, count=10, positive_fraction=0.1, positive_iou=0.5
    )
    assert sorted(rows.tolist()) == sorted(hardest[:10])
