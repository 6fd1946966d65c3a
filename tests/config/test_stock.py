"""With no method on, each model equals the one that Detectron2 builds from its own config."""

import pickle
from functools import partial

import pytest
import torch
from detectron2.config import LazyConfig, get_cfg, instantiate
from detectron2.modeling import build_model
from torch.testing import assert_close

from iou_d2.acceleration import accelerate
from iou_d2.checkpoint.files import read_weights
from iou_d2.checkpoint.matching import load_weights
from iou_d2.config import build, load_config, save_config
from iou_d2.errors import UserError
from iou_d2.model_zoo import get_config
from tests.support.models import detections_of, fields, losses_of, make_batch
from tests.support.yacs_configs import ZOO

MODELS = {
    "faster_rcnn": ("mask_rcnn_fpn", "COCO-Detection/faster_rcnn_R_50_FPN_1x"),
    "mask_rcnn": ("mask_rcnn_fpn", "COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x"),
    "keypoint_rcnn": ("keypoint_rcnn_fpn", "COCO-Keypoints/keypoint_rcnn_R_50_FPN_1x"),
    "cascade_mask_rcnn": ("cascade_rcnn", "Misc/cascade_mask_rcnn_R_50_FPN_1x"),
    "retinanet": ("retinanet", "COCO-Detection/retinanet_R_50_FPN_1x"),
}


def make_plausible(model):
    """Random weights behind frozen norms explode, so each layer is scaled to a sensible output."""
    for name, tensor in model.state_dict().items():
        if name.endswith(("running_var", "norm.weight")):
            tensor.uniform_(0.5, 1.5)
        elif name.endswith(("running_mean", "norm.bias")):
            tensor.normal_(std=0.1)

    def rescale(name, layer, inputs):
        hooks.pop(name).remove()
        spread = 0.2 if "bbox_pred" in name or "deltas" in name else 1
        spread = 2 if "cls_score" in name and "box_predictor" in name else spread
        layer.weight *= spread / layer.forward(*inputs).std()

    hooks = {
        name: layer.register_forward_pre_hook(partial(rescale, name))
        for name, layer in model.named_modules()
        if isinstance(layer, torch.nn.Conv2d | torch.nn.Linear)
    }
    detections_of(keep_few(model), make_batch()[:1])
    assert not hooks
    return model


def keep_few(model):
    """Fewer boxes, for speed."""
    if hasattr(model, "roi_heads"):
        model.proposal_generator.post_nms_topk = {True: 50, False: 30}
        model.roi_heads.batch_size_per_image = 12
    return model


def assert_same_detections(ours, stock, batch):
    for got, wanted in zip(detections_of(ours, batch), detections_of(stock, batch), strict=True):
        got, wanted = fields(got[:8]), fields(wanted[:8])
        assert len(wanted["scores"]) == 8
        assert got.keys() == wanted.keys()
        if "pred_masks" in wanted:
            assert (got.pop("pred_masks") != wanted.pop("pred_masks")).float().mean() < 1e-4
        assert_close(got, wanted, rtol=1e-3, atol=2e-3)


def assert_equivalent(ours, stock, classes):
    ours, stock = accelerate(keep_few(ours)), keep_few(make_plausible(stock))
    ours.load_state_dict(stock.state_dict())
    batch = make_batch((3, 0), classes)
    assert_same_detections(ours, stock, batch)
    losses = [losses_of(model, batch) for model in (ours, stock)]
    assert_close(*losses, rtol=1e-3, atol=1e-5)
    for terms in losses:
        sum(terms.values()).backward()
    for (name, got), wanted in zip(ours.named_parameters(), stock.parameters(), strict=True):
        assert got.requires_grad == wanted.requires_grad, name
        if got.requires_grad:
            assert (got.grad - wanted.grad).norm() <= 0.02 * wanted.grad.norm() + 1e-5, name


@pytest.mark.parametrize("name", MODELS)
def test_zoo_configs(name):
    stock = LazyConfig.load(str(ZOO / "common/models" / f"{MODELS[name][0]}.py")).model
    stock.backbone.bottom_up.freeze_at = 2
    if name == "faster_rcnn":
        stock.roi_heads.mask_in_features = None
    ours = instantiate(get_config(f"{name}_R_50_FPN_1x.py").model)
    assert_equivalent(ours, instantiate(stock), classes=1)


def yacs_pair(tmp_path, name, *options):
    """The stock model of a YACS config, narrowed for speed, and the file that Detectron2 saves."""
    yacs = get_cfg()
    yacs.merge_from_file(str(ZOO / f"{name}.yaml"))
    narrow = ["MODEL.RESNETS.WIDTH_PER_GROUP", 4, "MODEL.RESNETS.RES2_OUT_CHANNELS", 32]
    heads = ["MODEL.ROI_BOX_HEAD.FC_DIM", 64, "MODEL.ROI_KEYPOINT_HEAD.CONV_DIMS", (16, 16)]
    rest = ["MODEL.DEVICE", "cpu", "MODEL.FPN.OUT_CHANNELS", 64, "MODEL.ROI_MASK_HEAD.CONV_DIM", 32]
    yacs.merge_from_list(
        [*narrow, *heads, *rest, "MODEL.ROI_HEADS.SCORE_THRESH_TEST", 0.01, *options]
    )
    (tmp_path / "config.yaml").write_text(yacs.dump())
    return build_model(yacs), tmp_path / "config.yaml"


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((yaml, []) for _, yaml in MODELS.values()),
        ("COCO-Detection/faster_rcnn_X_101_32x8d_FPN_3x", ["MODEL.RESNETS.DEPTH", 50]),
        ("COCO-Detection/faster_rcnn_R_50_DC5_1x", ["MODEL.RPN.PRE_NMS_TOPK_TEST", 200]),
        ("Detectron1-Comparisons/mask_rcnn_R_50_FPN_noaug_1x", []),
        ("COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x_giou", []),
        (
            "Misc/mask_rcnn_R_50_FPN_1x_cls_agnostic",
            ["MODEL.ROI_BOX_HEAD.TRAIN_ON_PRED_BOXES", True],
        ),
    ],
)
def test_yacs_configs(tmp_path, name, options):
    stock, path = yacs_pair(tmp_path, name, *options)
    save_config(load_config(path), tmp_path / "saved.yaml")
    assert_equivalent(build(load_config(tmp_path / "saved.yaml"), "model"), stock, classes=1)


@pytest.mark.parametrize("suffix", [".pkl", ".pth"])
def test_zoo_checkpoints_load_and_take_a_frozen_iou_head(tmp_path, suffix):
    stock, path = yacs_pair(tmp_path, MODELS["cascade_mask_rcnn"][1])
    state, file = make_plausible(stock).state_dict(), tmp_path / f"model{suffix}"
    if suffix == ".pkl":
        arrays = {name: tensor.numpy() for name, tensor in state.items()}
        file.write_bytes(pickle.dumps({"model": arrays, "__author__": "Detectron2 Model Zoo"}))
    else:
        torch.save({"model": state, "iteration": 9}, file)
    cfg = load_config(path, "iou_net,freeze")
    ours = build(cfg, "model")
    load_weights(ours, cfg, read_weights(str(file)), [], "detector")
    assert losses_of(ours, make_batch()).keys() == {"loss_iou"}
    plain = build(cfg := load_config(path), "model")
    load_weights(plain, cfg, read_weights(str(file)), [], "all")
    assert_same_detections(keep_few(plain), keep_few(stock), make_batch())


@pytest.mark.parametrize("dumped", [False, True])
def test_stock_lazy_config(tmp_path, dumped):
    path = ZOO / "COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.py"
    stock = LazyConfig.load(str(path))
    if dumped:
        LazyConfig.save(stock, str(path := tmp_path / "dumped.yaml"))
    cfg = load_config(path)
    assert (cfg.train.device, cfg.lr_multiplier.warmup_iters) == ("auto", 1000)
    save_config(cfg, tmp_path / "saved.yaml")
    assert "!!python" not in (tmp_path / "saved.yaml").read_text()
    ours, stock = build(load_config(tmp_path / "saved.yaml"), "model"), instantiate(stock.model)
    ours.load_state_dict(make_plausible(stock).state_dict())
    assert_same_detections(keep_few(ours), keep_few(stock), make_batch())


@pytest.mark.parametrize(
    ("name", "named"),
    [
        ("COCO-Detection/faster_rcnn_R_50_C4_1x.yaml", "Res5ROIHeads"),
        ("COCO-Detection/rpn_R_50_FPN_1x.yaml", "ProposalNetwork"),
        ("COCO-InstanceSegmentation/mask_rcnn_R_50_C4_1x.py", "Res5ROIHeads"),
        ("COCO-Detection/fcos_R_50_FPN_1x.py", "FCOS"),
    ],
)
def test_other_architectures_are_refused_by_name(name, named):
    with pytest.raises(UserError, match=named):
        load_config(ZOO / name, "pisa")
