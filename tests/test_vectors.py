"""Runs every case in tests/vectors, whose README defines the fields."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from detectron2.modeling.box_regression import Box2BoxTransform
from torch.testing import assert_close

from iou_d2 import modeling as m
from iou_d2.modeling.sampling.matches import Matches, Samples
from iou_d2.ops import prroi_pool, soft_nms

FILES = {
    x.stem: json.loads(x.read_text()) for x in (Path(__file__).parent / "vectors").glob("*.json")
}
CASES = [(name, case) for name in sorted(FILES) for case in FILES[name]["cases"]]
DRAWS = 400


def floats(values, *shape, dtype=torch.float64):
    tensor = torch.tensor(values, dtype=dtype)
    return tensor.reshape(*shape) if shape else tensor


def ints(values):
    return torch.tensor(values, dtype=torch.int64)


def matches_of(classes, boxes=None, gt_boxes=None, gt_ious=None, gt_ids=None):
    boxes = floats([0, 0, 1, 1]).expand(len(classes), 4) if boxes is None else boxes
    return Matches(
        boxes,
        boxes if gt_boxes is None else gt_boxes,
        classes,
        boxes.new_zeros(len(classes)) if gt_ious is None else gt_ious,
        torch.zeros_like(classes) if gt_ids is None else gt_ids,
    )


def classes_of(gt_index, background):
    return torch.where(gt_index >= 0, 0, torch.where(gt_index == -1, background, -1))


def transform_of(params):
    return Box2BoxTransform([1 / std for std in params.stds])


def prroi_pool_case(params, inputs, expected, close):
    features, rois = (floats(x).requires_grad_() for x in (inputs.features, inputs.rois))
    output = prroi_pool(features, rois, params.output_size, params.spatial_scale, aligned=False)
    output.backward(floats(inputs.grad_output))
    close(output, expected.output)
    close(features.grad, expected.grad_features)
    close(rois.grad, expected.grad_rois, "grad_rois_")


def balanced_l1_case(params, inputs, expected, close):
    pred = floats(inputs.pred).requires_grad_()
    loss = m.BalancedL1(**vars(params))(pred, floats(inputs.target))
    loss.sum().backward()
    close(loss, expected.loss)
    close(pred.grad, expected.grad_pred)


def bfp_case(params, inputs, expected, close):
    features = [floats(level) for level in inputs.features]
    balance = m.BalancePyramid(
        channels=features[0].shape[1], level=params.refine_level, refine=params.refine_type
    ).double()
    names = {key: "refine." + key.replace("conv", "0").replace("_", ".") for key in inputs.weights}
    balance.load_state_dict({names[key]: floats(value) for key, value in inputs.weights.items()})
    for layout in (torch.contiguous_format, torch.channels_last):
        outputs = balance([x.contiguous(memory_format=layout) for x in features])
        for output, wanted in zip(outputs, expected.outputs, strict=True):
            close(output, wanted)


def carl_case(params, inputs, expected, close):
    logits, deltas = (floats(x).requires_grad_() for x in (inputs.logits, inputs.pred_deltas))
    # The objects that have the given deltas from a unit box.
    shift, log_size = floats(inputs.target_deltas).split(2, dim=1)
    gt_boxes = torch.cat([0.5 + shift - log_size.exp() / 2, 0.5 + shift + log_size.exp() / 2], 1)
    focal = (0.25, 2.0) if params.activation == "sigmoid" else None
    matches = matches_of(ints(inputs.labels), gt_boxes=gt_boxes)
    samples = Samples(matches, logits, deltas, Box2BoxTransform([1.0] * 4), focal)
    box_loss = m.BoxLoss(
        box_reg=m.BalancedL1(beta=params.beta) if params.reg_loss == "balanced_l1" else None,
        carl=m.ScoreWeightedRegression(power=params.k, bias=params.bias),
    )
    loss = box_loss.regression(samples, params.beta)["loss_carl"] / params.normalizer
    loss.backward()
    close(loss, expected.loss)
    close(logits.grad, expected.grad_logits)
    close(deltas.grad, expected.grad_pred_deltas)


def isr_p_case(params, inputs, expected, close):
    objects = ints(inputs.image_index) * 1000 + ints(inputs.gt_index)
    matches = matches_of(
        ints(inputs.labels), floats(inputs.boxes), floats(inputs.gt_boxes), gt_ids=objects
    )
    focal = (params.focal_alpha, params.focal_gamma) if params.cls_loss == "focal" else None
    samples = Samples(
        matches, floats(inputs.logits), floats(inputs.pred_deltas), transform_of(params), focal
    )
    weights = m.IoURankWeights(power=params.k, bias=params.bias)(samples, samples.cls_loss)
    close(weights, expected.label_weights)


def score_hlr_case(params, inputs, expected, close):
    boxes, logits, deltas = (
        floats(x, dtype=torch.float32) for x in (inputs.boxes, inputs.logits, inputs.pred_deltas)
    )
    matches = matches_of(classes_of(ints(inputs.gt_index), params.num_classes), boxes)
    ranking = m.ScoreRankWeights(
        power=params.k, bias=params.bias, score_thresh=params.score_thr, nms_thresh=params.iou_thr
    )
    rows, weights = m.Sampler(neg_weights=ranking)(
        matches,
        Samples(matches, logits, deltas, transform_of(params)),
        num_classes=params.num_classes,
        count=params.num_expected,
        positive_fraction=0,
        positive_iou=0.5,
    )
    ranked = len(expected.ranked_inds)
    assert rows[:ranked].tolist() == expected.ranked_inds
    assert len(set(rows[ranked:].tolist()) & set(expected.fill_pool)) == expected.fill_count
    close(weights, expected.ranked_weights + [expected.fill_weight] * expected.fill_count)


def ohem_case(params, inputs, expected, close):
    matches = matches_of(ints(inputs.labels))
    samples = Samples(matches, floats(inputs.logits), None, None)
    rows, _ = m.Sampler(priority=m.HighestLoss(quotas=True, box_loss=False, nms_thresh=None))(
        matches,
        samples,
        num_classes=params.num_classes,
        count=params.num,
        positive_fraction=params.pos_fraction,
        positive_iou=0.5,
    )
    close(samples.cls_loss, expected.loss)
    assert sorted(rows[: len(expected.pos_inds)].tolist()) == expected.pos_inds
    assert sorted(rows[len(expected.pos_inds) :].tolist()) == expected.neg_inds


def soft_nms_case(params, inputs, expected, close):
    keep, scores = soft_nms(
        floats(inputs.boxes, len(inputs.boxes), 4),
        floats(inputs.scores),
        ints(inputs.labels),
        params.iou_threshold,
        decay=params.method,
        sigma=params.sigma,
        min_score=params.min_score,
    )
    assert keep.tolist() == expected.keep
    close(scores, expected.scores)


def check_counts(draw, strata, params, expected):
    """Returns the totals drawn, having compared each stratum's mean count."""
    draws = [draw()[0] for _ in range(DRAWS)]
    assert all(len(rows.unique()) == len(rows) for rows in draws)
    counts = torch.stack([strata[rows].bincount(minlength=len(expected.mean)) for rows in draws])
    allowed = 5 * floats(expected.std) * (1 / params.draws + 1 / DRAWS) ** 0.5 + 0.01
    assert ((counts.double().mean(0) - floats(expected.mean)).abs() <= allowed).all()
    return set(counts.sum(1).tolist())


def instance_balanced_sampling_case(params, inputs, expected, close):
    gt_index = ints(inputs.gt_index)
    matches = matches_of(classes_of(gt_index, -1), gt_ids=gt_index)
    sampler = m.Sampler(pos_strata=m.PerInstance())
    quotas = {"num_classes": 1, "count": params.num_expected, "positive_fraction": 1}
    totals = check_counts(
        lambda: sampler(matches, None, positive_iou=0.5, **quotas), gt_index, params, expected
    )
    assert totals == {expected.total["min"]} == {expected.total["max"]}


def iou_balanced_sampling_case(params, inputs, expected, close):
    ious = floats(inputs.iou)
    matches = matches_of(classes_of(ints(inputs.gt_index), 1), gt_ious=ious)
    bins = m.IoUBins(
        num_bins=params.num_bins,
        floor_iou=None if params.floor_thr < 0 else params.floor_thr,
        floor_fraction=params.floor_fraction,
    )
    sampler, strata = m.Sampler(neg_strata=bins), torch.bucketize(ious, floats(params.report_edges))
    quotas = {"num_classes": 1, "count": params.num_expected, "positive_fraction": 0}
    totals = check_counts(
        lambda: sampler(matches, None, positive_iou=params.bin_top, **quotas),
        strata,
        params,
        expected,
    )
    assert totals == {expected.total}


@pytest.mark.parametrize(("name", "case"), CASES, ids=[f"{n}-{c['name']}" for n, c in CASES])
def test_case(name, case):
    run_case(name, case)


@pytest.mark.parametrize("name", ["prroi_pool", "soft_nms"])
def test_operators_on_every_backend(backend, name):
    for case in FILES[name]["cases"]:
        run_case(name, case)


def run_case(name, case):
    def close(got, wanted, prefix=""):
        tolerance = {key: FILES[name]["tolerance"][prefix + key] for key in ("rtol", "atol")}
        assert_close(got.detach().double(), floats(wanted), **tolerance)

    expected = case["expected"] | case.get("expected_corrected", {})
    parts = (SimpleNamespace(**part) for part in (case["params"], case["inputs"], expected))
    globals()[f"{name}_case"](*parts, close)
