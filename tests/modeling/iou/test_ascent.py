import pytest
import torch
from torch.testing import assert_close

from iou_d2.modeling import GradientAscent
from tests.support import oracles
from tests.support.models import make_batch, tiny_model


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
