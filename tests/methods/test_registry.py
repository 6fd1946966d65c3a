"""Driven by the table of methods, so a new method is covered unasked."""

from itertools import combinations

import pytest
import torch

import iou_d2
from iou_d2.cli.main import main
from iou_d2.config import add_methods, build, load_config, save_config
from iou_d2.config.saving import as_saved
from iou_d2.errors import UserError
from iou_d2.lazy import without_downloads
from iou_d2.methods import METHODS as TABLE
from iou_d2.model_zoo import list_configs
from tests.support.methods import (
    EVERYTHING,
    METHODS,
    ONE_STAGE,
    TRAINING,
    check_inference,
    check_training_step,
)
from tests.support.models import detections_of, losses_of, make_batch, tiny_config, tiny_model


def test_another_package_adds_a_method(monkeypatch, capsys):
    def edit(cfg):
        cfg.model.roi_heads.iou_branch.loss_weight = 3.0
        cfg.optimizer.lr = 0.5

    monkeypatch.setitem(TABLE, "eager", None)
    del TABLE["eager"]
    iou_d2.register_method("eager", "a keener IoU head", edit, needs=["iou_head"])
    cfg = load_config("small/faster_rcnn_R_18_FPN.py", "eager")
    assert (cfg.model.roi_heads.iou_branch.loss_weight, cfg.optimizer.lr) == (3.0, 0.5)
    assert main(["train", "--list-methods"]) == 0
    assert "a keener IoU head" in capsys.readouterr().out


BUNDLES = TABLE.keys() - METHODS.keys()


@pytest.mark.parametrize(
    ("kind", "pair"),
    [
        *(("faster_rcnn", pair) for pair in combinations(METHODS, 2)),
        *(("faster_rcnn", pair) for pair in combinations(sorted(BUNDLES), 2)),
        *(("retinanet", pair) for pair in combinations([*ONE_STAGE, "freeze"], 2)),
        *(("retinanet", pair) for pair in combinations(sorted(BUNDLES), 2)),
    ],
    ids=lambda value: value if isinstance(value, str) else "+".join(value),
)
def test_every_pair(kind, pair):
    model, batch = tiny_model(kind, [*pair, *["iou_head"] * ("freeze" in pair)]), make_batch((3, 0))
    check_training_step(model, batch)
    check_inference(model, batch[:1])


@pytest.mark.parametrize("kind", EVERYTHING)
@pytest.mark.parametrize("freeze", ["", ",freeze"])
@pytest.mark.parametrize("bfloat16", [False, True])
def test_all_together(kind, freeze, bfloat16):
    model = tiny_model(kind, EVERYTHING[kind] + freeze)
    with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
        for objects in [(4, 2), (3, 0), (0, 0)]:
            check_training_step(model, make_batch(objects))
        check_inference(model, make_batch())


@pytest.mark.parametrize(
    ("kind", "methods"),
    [
        *(("faster_rcnn", x) for x in TRAINING),
        *(("retinanet", x) for x in ONE_STAGE),
        *EVERYTHING.items(),
    ],
)
def test_hard_batches(kind, methods):
    model = tiny_model(kind, methods)
    check_training_step(model, make_batch((0, 0)))
    lone = make_batch((1, 0))
    # So thin that only the object itself, or its one best anchor, is positive.
    lone[0]["instances"].gt_boxes.tensor[:] = torch.tensor([10, 10, 11.5, 22])
    check_training_step(model, lone)
    with torch.autocast("cpu", torch.bfloat16):
        check_training_step(model, make_batch((3, 0)))
    for first in (80, -80):
        for name, bias in model.state_dict().items():
            if "cls_score" in name and name.endswith("bias"):
                bias.fill_(-first)[::4] = first
        check_training_step(model, make_batch())


@pytest.mark.parametrize("kind", ["faster_rcnn", "retinanet"])
def test_no_detections(kind):
    model = tiny_model(kind, EVERYTHING[kind])
    for name, bias in model.state_dict().items():
        if "cls_score" in name and name.endswith("bias"):
            bias.fill_(-80)[3::4] = 80 if kind == "faster_rcnn" else -80
    assert [len(x.pred_ious) for x in detections_of(model, make_batch())] == [0, 0]


@pytest.mark.parametrize("method", [x for x in TRAINING if not METHODS[x].test_only])
def test_each_method_changes_every_cascade_stage_or_adds_a_loss(method):
    batch = make_batch((6, 5))
    # The same stream of random numbers on both sides needs a sampler on both sides.
    configs = [
        tiny_config(methods=x) for x in ("cascade" * (method != "cascade"), f"cascade,{method}")
    ]
    for cfg in configs:
        cfg.model.roi_heads.setdefault("sampler", {"_target_": "iou_d2.modeling.Sampler"})
        cfg.model.roi_heads.update(batch_size_per_image=48, positive_fraction=0.5)
    plain, changed = (build(cfg, "model") for cfg in configs)
    changed.load_state_dict(plain.state_dict(), strict=False)
    before, after = losses_of(plain, batch), losses_of(changed, batch)
    if before.keys() != after.keys():
        assert method in ("cascade", "carl", "iou_head", "edge_head", "zoom")
        assert method != "carl" or all(after[f"loss_carl_stage{k}"] > 0 for k in range(3))
        return
    for k in range(3):
        names = [f"loss_cls_stage{k}", f"loss_box_reg_stage{k}"]
        # Weights keep the sum of the losses, so look at the gradient.
        grads = [
            torch.autograd.grad(
                sum(losses[x] for x in names),
                list(model.roi_heads.box_head[k].parameters()),
                retain_graph=True,
            )[0]
            for model, losses in ((plain, before), (changed, after))
        ]
        assert not torch.allclose(*grads, rtol=1e-3, atol=1e-7), k


def test_order_and_repetition_do_not_matter():
    forward = tiny_config(methods=list(METHODS))
    backward = tiny_config(methods=list(reversed(METHODS)))
    assert as_saved(forward) == as_saved(backward)
    add_methods(backward, [*METHODS, *BUNDLES])
    assert as_saved(forward) == as_saved(backward)


@pytest.mark.parametrize(
    ("kind", "methods", "reason"),
    [
        *(("retinanet", x, "this model has none") for x in TRAINING if x not in ONE_STAGE),
        ("faster_rcnn", "freeze", "nothing to train"),
        ("faster_rcnn", "cascde", "Did you mean cascade"),
        ("faster_rcnn", "libra:2", "only cascade takes a number"),
        ("faster_rcnn", "cascade:2,cascade:3", "given twice"),
    ],
)
def test_meaningless_methods_are_refused(kind, methods, reason):
    with pytest.raises(UserError, match=reason):
        tiny_config(kind, methods)


@pytest.mark.parametrize(
    ("methods", "override", "reason"),
    [
        ("pisa", "box_predictor.box_reg_loss_type=giou", "smooth_l1"),
        ("", "suppression.guided=True", "iou_head"),
        ("soft_nms", "suppression.decay=cubic", "gaussian"),
        ("cascade", "test_stage=4", "from 1 to 3"),
        ("cascade", "box_predictors.0.cls_agnostic_bbox_reg=False", "cls_agnostic_bbox_reg"),
    ],
)
def test_meaningless_settings_are_refused(methods, override, reason):
    cfg = load_config("small/faster_rcnn_R_18_FPN.py", methods, [f"model.roi_heads.{override}"])
    with pytest.raises(UserError, match=reason):
        build(cfg, "model")


@pytest.mark.parametrize("name", [x for x in list_configs() if x != "box_refiner.py"])
def test_every_config_survives_saving(tmp_path, name):
    cfg = load_config(name, "libra,pisa,iou_net,soft_nms", [f"train.output_dir={tmp_path}"])
    save_config(cfg, tmp_path / "config.yaml")
    reloaded = load_config(tmp_path / "config.yaml")
    assert as_saved(reloaded) == as_saved(cfg)
    with torch.device("meta"):
        model = build(reloaded, "model", **without_downloads(reloaded.model))
    assert model.selection.suppression.decay == "linear"
    schedule = build(reloaded, "lr_multiplier")
    assert 0 <= schedule(1.0) < schedule(0.5) <= 1
