import torch
from detectron2.modeling.box_regression import Box2BoxTransform

from iou_d2.modeling import HighestLoss, Sampler
from iou_d2.modeling.sampling.matches import Matches, Samples
from tests.support import oracles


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
    sampler = Sampler(priority=HighestLoss())
    rows, _ = sampler(
        matches, samples, num_classes=2, count=10, positive_fraction=0.1, positive_iou=0.5
    )
    assert sorted(rows.tolist()) == sorted(hardest[:10])
