import oracles
import pytest
import torch
from detectron2.structures import Boxes, Instances
from models import detections_of, fields, losses_of, make_batch, tiny_model
from torch.testing import assert_close

from iou_d2.modeling import BoxJitter, BoxVoting, GradientAscent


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


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_ascent_is_algorithm_2(mode):
    peaks = torch.tensor([10.0, 10, 30, 40]) + torch.randn(60, 4)
    widths, start = 10 ** (4 * torch.rand(60)), peaks + 0.7 * torch.randn(60, 4)

    def objective(boxes, rows):
        return (-((boxes - peaks[rows]) ** 2).sum(-1) / widths[rows]).exp()

    def with_gradient(boxes, rows, _):
        value = objective(boxes, rows)
        return value, -2 * (boxes - peaks[rows]) * (value / widths[rows])[:, None]

    with mode():
        boxes, ious = GradientAscent()(with_gradient, start.clone())
    expected = [
        oracles.ascend(lambda x, k=k: objective(x, k), start[k], 5, 0.5, 0.001, 0.01)
        for k in range(60)
    ]
    assert_close(boxes, torch.stack([x[0] for x in expected]))
    assert ious.tolist() == pytest.approx([x[1] for x in expected], abs=1e-5)
    assert {1, 5} < {x[2] for x in expected}  # boxes stop at different steps
    assert (ious < objective(start, slice(None)) - 0.01).any()  # and a worsening step is kept


def test_ascent_never_inverts_a_box():
    start = torch.tensor([[0.0, 0, 2, 2]])
    boxes, _ = GradientAscent()(
        lambda x, *_: (x[:, 0] - x[:, 2], torch.tensor([[1.0, 0, -1, 0]])), start
    )
    assert torch.equal(boxes, start)


@pytest.mark.parametrize("head", ["iou_head", "edge_head"])
def test_refining_a_batch_equals_algorithm_2_box_by_box(head):
    model, batch = tiny_model(methods=head).eval(), make_batch()
    branch = model.roi_heads.iou_branch
    branch.head.iou_pred.weight.data *= 100
    with torch.no_grad():
        images, features = model.features(batch)
        start = [x[:6] for x in model.candidates(images, features)]
        refined = model.selection.assess(features, start, GradientAscent())
    maps = [features[name] for name in branch.in_features]
    for image, (before, after) in enumerate(zip(start, refined, strict=True)):
        for k, box in enumerate(before.pred_boxes.tensor):
            rest = branch.pooler.assign_levels(box[None]), before.pred_classes[k, None]
            wanted, _, _ = oracles.ascend(
                lambda x, image=image, rest=rest: branch(
                    maps, torch.cat([torch.tensor([image]), x])[None], *rest
                )[0][0],
                box,
                5,
                0.5,
                0.001,
                0.01,
            )
            limits = torch.tensor(before.image_size[::-1] * 2)
            assert_close(
                after.pred_boxes.tensor[k], wanted.clamp(min=0).minimum(limits), rtol=0, atol=1e-2
            )
        assert not torch.allclose(after.pred_boxes.tensor, before.pred_boxes.tensor, atol=0.1)
    assert all(x.grad is None for x in model.parameters())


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


@pytest.mark.parametrize("kind", ["faster_rcnn", "retinanet"])
def test_training_a_frozen_detector_changes_only_the_branch(kind):
    model, batch = tiny_model(kind, "iou_head,freeze"), make_batch()
    before = {name: x.clone() for name, x in model.state_dict().items()}
    sum(losses_of(model, batch).values()).backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    changed = {name for name, x in model.state_dict().items() if not torch.equal(x, before[name])}
    assert changed == {name for name in before if "iou_branch" in name}


@pytest.mark.parametrize("methods", ["iou_net", "iou_net_plus"])
def test_masks_are_made_for_the_refined_boxes(methods):
    model, batch, seen = tiny_model("mask_rcnn", methods), make_batch(), []
    model.roi_heads.iou_branch.head.iou_pred.weight.data *= 100
    model.roi_heads.mask_pooler.register_forward_pre_hook(
        lambda _, x: seen.append(x[1][0].tensor.clone())
    )
    refined = detections_of(model, batch)[0]
    model.roi_heads.refiner = model.roi_heads.voting = None
    detections_of(model, batch)
    assert_close(2 * seen[0], refined.pred_boxes.tensor)
    assert seen[0].shape != seen[1].shape or not torch.allclose(*seen, atol=0.01)


@pytest.mark.parametrize("kind", ["faster_rcnn", "retinanet"])
def test_inference_mode_changes_nothing(kind):
    model, batch = tiny_model(kind, "iou_net,iou_net_plus"), make_batch()
    with torch.inference_mode():
        got = detections_of(model, batch)
    assert_close(list(map(fields, got)), list(map(fields, detections_of(model, batch))))
