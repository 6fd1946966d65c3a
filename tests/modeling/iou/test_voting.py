import torch
from detectron2.structures import Boxes, Instances
from torch.testing import assert_close

from iou_d2.modeling import BoxVoting
from tests.support import oracles


def test_voting_follows_its_formula():
    corner = torch.randint(2, (40, 1)) * 50 + 4 * torch.rand(40, 2)
    boxes = torch.cat([corner, corner + 20 + 4 * torch.rand(40, 2)], 1)
    voters = Instances((99, 99), pred_boxes=Boxes(boxes), pred_classes=torch.randint(2, (40,)))
    voters.scores, voters.pred_ious = torch.rand(2, 40)
    result = BoxVoting(duplicate_iou=1.0)(voters, torch.tensor([0.9, 0.01]))
    for k, score in enumerate([0.9, 0.01]):
        peers = [j for j in range(40) if voters.pred_classes[j] == voters.pred_classes[k]]
        weights = [oracles.iou(boxes[k], boxes[j]) ** 8 * voters.scores[j] for j in peers]
        box, quality = (
            sum(w * x[j] for w, j in zip(weights, peers, strict=True)) / sum(weights)
            for x in (boxes, voters.pred_ious)
        )
        assert_close((result.pred_boxes.tensor[k], result.scores[k]), (box, score * quality**0.5))
