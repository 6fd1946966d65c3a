import pytest
import torch
from detectron2.structures import Boxes, Instances, pairwise_iou
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from iou_d2.config import build
from tests.support import runs
from tests.support.models import detections_of, losses_of, make_batch, tiny_config, tiny_model


def by_hand(heads, features, boxes, size, stages):
    """Each stage's probabilities, and the last one's boxes, through Detectron2's own predictor."""
    probs = []
    for stage in (heads.stages[k] for k in stages):
        proposals = [Instances(size, proposal_boxes=Boxes(boxes))]
        pooled = heads.box_pooler([features[x] for x in heads.box_in_features], [Boxes(boxes)])
        outputs = stage.predictor(stage.head(pooled))
        probs.append(stage.predictor.predict_probs(outputs, proposals)[0][:, :-1])
        per_class = Boxes(stage.predictor.predict_boxes(outputs, proposals)[0].reshape(-1, 4))
        per_class.clip(size)
        per_class = per_class.tensor.view(len(boxes), -1, 4).expand(-1, 3, -1)
        boxes = per_class[range(len(boxes)), probs[-1].argmax(1)]
    return probs, per_class


@pytest.mark.parametrize(
    ("methods", "test_stage", "stages", "scored"),
    [
        ("cascade:4", None, [0, 1, 2, 3], [0, 1, 2, 3]),
        ("cascade", 1, [0], [0]),
        ("cascade", 2, [0, 1], [1]),
        ("cascade", 3, [0, 1, 2], [2]),
        ("iterative", None, [0, 0, 0], [2]),
        ("cascade:2,iterative", None, [0, 1, 1, 1], [0, 3]),
    ],
)
@torch.no_grad()
def test_candidates(methods, test_stage, stages, scored):
    model = tiny_model(methods=methods).eval()
    heads = model.roi_heads
    heads.test_stage = test_stage
    for stage in heads.stages:
        stage.predictor.bbox_pred.weight *= 300
        stage.predictor.test_score_thresh = 0
    images, features = model.features(make_batch()[:1])
    (proposals,), _ = model.proposal_generator(images, features)
    probs, boxes = by_hand(
        heads, features, proposals.proposal_boxes.tensor, proposals.image_size, stages
    )
    (candidates,) = heads.candidates(features, [proposals])
    assert_close(candidates.scores, (sum(probs[k] for k in scored) / len(scored)).flatten())
    assert_close(candidates.pred_boxes.tensor, boxes.reshape(-1, 4))


@torch.no_grad()
def test_the_papers_ensemble_scores_the_last_stages_input_boxes():
    model = tiny_model(methods="cascade").eval()
    heads = model.roi_heads
    heads.test_on_last_boxes = True
    for stage in heads.stages:
        stage.predictor.bbox_pred.weight *= 300
        stage.predictor.cls_score.weight *= 30
        stage.predictor.test_score_thresh = 0
    images, features = model.features(make_batch()[:1])
    (proposals,), _ = model.proposal_generator(images, features)
    size, boxes = proposals.image_size, proposals.proposal_boxes.tensor
    seen = by_hand(heads, features, boxes, size, [0, 1])[1][:, 0]
    probs = [by_hand(heads, features, seen, size, [k])[0][0] for k in range(3)]
    (candidates,) = heads.candidates(features, [proposals])
    assert_close(candidates.scores, (sum(probs) / 3).flatten())


def test_a_cascade_scales_the_gradient_into_the_features_unless_told_not_to():
    model, batch, grads = tiny_model(methods="cascade"), make_batch(), []
    for model.roi_heads.scale_gradient in (True, False):
        loss = sum(x for name, x in losses_of(model, batch).items() if "stage" in name)
        weights = [model.backbone.fpn_output2.weight, model.roi_heads.box_head[0].fc1.weight]
        grads.append(torch.autograd.grad(loss, weights))
    assert_close([3 * grads[0][0], grads[0][1]], list(grads[1]))


def test_each_stage_has_its_threshold_delta_weights_and_loss_weight():
    cfg, batch = tiny_config(methods="cascade:4,pisa"), make_batch()
    plain = build(cfg, "model")
    assert [x.positive_iou for x in plain.roi_heads.stages] == [0.5, 0.6, 0.7, 0.75]
    assert [x.predictor.box2box_transform.weights[0] for x in plain.roi_heads.stages] == [
        10,
        20,
        30,
        40,
    ]
    cfg.model.roi_heads.box_predictors[1].loss_weight = 0.5
    weighted = build(cfg, "model")
    weighted.load_state_dict(plain.state_dict())
    expected = {k: v * (0.5 if "stage1" in k else 1) for k, v in losses_of(plain, batch).items()}
    assert_close(losses_of(weighted, batch), expected)


def test_integral_loss_adds_a_classifier_for_each_threshold():
    model, batch, seen = tiny_model(methods="integral"), make_batch((6, 0)), []
    predictor = model.roi_heads.box_predictor
    biases = torch.randn(3, 4)
    for layer, bias in zip(
        [predictor.cls_score, *predictor.strict_cls_scores], biases, strict=True
    ):
        layer.load_state_dict({"weight": torch.zeros_like(layer.weight), "bias": bias})
    model.roi_heads.box_pooler.register_forward_pre_hook(lambda _, x: seen.extend(x[1]))
    loss = losses_of(model, batch)["loss_cls"]
    target = batch[0]["instances"]
    overlap, nearest = pairwise_iou(target.gt_boxes, seen[0]).max(0)
    expected = 0
    for threshold, bias in zip([0.5, 0.6, 0.7], biases, strict=True):
        labels = torch.cat(
            [
                target.gt_classes[nearest].where(overlap >= threshold, 3),
                torch.full([len(seen[1])], 3),
            ]
        )
        expected -= bias.log_softmax(0)[labels].mean()
    assert_close(loss, expected)
    with torch.no_grad():
        scores = model.eval().candidates(*model.features(batch))[0].scores
    assert_close(scores[:3], biases.softmax(1).mean(0)[:3])


class Calls(TorchDispatchMode):
    """Counts all operators, and those that would make the host wait for a GPU."""

    total = waits = 0

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        name = operator.overloadpacket.__name__
        by_mask = (
            name.startswith("index")
            and isinstance(arguments[1], list)
            and any(x is not None and x.dtype == torch.bool for x in arguments[1])
        )
        self.waits += by_mask or any(
            x in name for x in ("nonzero", "_local_scalar", "unique", "bincount")
        )
        self.total += 1
        return operator(*arguments, **(keywords or {}))


@pytest.mark.parametrize("kind", ["faster_rcnn", "retinanet"])
def test_no_loop_over_boxes_objects_or_classes(kind):
    counts = []
    for objects, classes in [(14, 3), (60, 12)]:
        cfg = tiny_config(
            kind, "libra,pisa,iou_net,iou_net_plus" + ",cascade,ohem" * (kind != "retinanet")
        )
        cfg.model.get("roi_heads", cfg.model).num_classes = classes
        model, batch = build(cfg, "model"), make_batch((objects, objects), classes)
        with Calls() as calls:
            losses_of(model, batch)
        counts.append((calls.total, calls.waits))
    assert counts[0] == counts[1]
    assert counts[0][1] > 0


# Memory


def test_memory_is_linear_in_the_classes():
    sizes = []
    for classes in (100, 400):
        cfg = tiny_config()
        cfg.model.roi_heads.num_classes, cfg.model.roi_heads.box_predictor.test_score_thresh = (
            classes,
            1e-4,
        )
        model = build(cfg, "model")
        with runs.LargestTensor() as largest:
            detections_of(model, make_batch()[:1])
        sizes.append(largest.bytes)
    assert sizes[1] <= 4 * sizes[0]
