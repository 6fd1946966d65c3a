"""The papers' methods, structure first. Applying one twice changes nothing more."""

import re
from typing import Any

from detectron2.config import LazyCall as L
from detectron2.layers import ShapeSpec
from detectron2.modeling import FPN
from detectron2.modeling.poolers import ROIPooler
from detectron2.modeling.roi_heads import FastRCNNOutputLayers
from omegaconf import DictConfig, OmegaConf

from .. import modeling as m
from ..errors import UserError
from ..lazy import name_of, output_shapes, plain, target_of
from .adapters import fill, share_test_settings, slots
from .registry import method, register_method


def _part(heads: DictConfig, key: str, *allowed: type) -> DictConfig:
    """A node of the ROI heads that an edit rewrites, if it is of a class that allows that."""
    if key not in heads:
        raise UserError(f"it cannot work with {name_of(heads)}, which builds its own {key}")
    if allowed and target_of(heads[key]) not in allowed:
        raise UserError(f"it would replace the {key} {name_of(heads[key])}")
    return heads[key]


def _channels(model: DictConfig, count: int, depth: int) -> int | str:
    """A reference from `depth` levels below the model where possible, so that overrides carry."""
    shared = model.backbone.get("out_channels") == count
    return f"${{{'.' * (depth + 1)}backbone.out_channels}}" if shared else count


def _listed(tree: Any, depth: int = 0) -> Any:
    """A copy for a place one level deeper, whose references to the outside still hold."""
    if isinstance(tree, dict):
        return {key: _listed(value, depth + 1) for key, value in tree.items()}
    if isinstance(tree, list):
        return [_listed(value, depth + 1) for value in tree]
    return re.sub(rf"\$\{{(\.{{{depth + 1},}})", r"${.\1", tree) if isinstance(tree, str) else tree


@method(
    "cascade",
    "three box stages at rising IoU; cascade:N has N",
    two_stage_only=True,
    takes_number=True,
)
def cascade(cfg: DictConfig, stages: int | None) -> None:
    heads = slots(cfg)
    if "box_heads" in heads:
        if stages not in (None, len(heads.box_heads)):
            raise UserError(f"the config is already a cascade of {len(heads.box_heads)} stages")
        return
    for key in ("box_head", "box_predictor", "proposal_matcher"):
        single = OmegaConf.to_container(_part(heads, key))
        heads[f"{key}s"] = [_listed(single) for _ in range(stages or 3)]
        del heads[key]
    for k, (predictor, matcher) in enumerate(
        zip(heads.box_predictors, heads.proposal_matchers, strict=True)
    ):
        predictor.cls_agnostic_bbox_reg = True
        transform = predictor.box2box_transform
        transform.weights = [weight * (k + 1) for weight in transform.weights]
        # 0.5, 0.6, 0.7 and 0.75 in the paper.
        rise = 0.1 * min(k, 2) + 0.05 * max(k - 2, 0)
        matcher.thresholds = [round(threshold + rise, 4) for threshold in matcher.thresholds]
    heads.test_stage = None
    share_test_settings(heads.box_predictors)


@method("integral", "three classifiers at rising IoU on the same boxes", two_stage_only=True)
def _integral(cfg: DictConfig) -> None:
    heads = slots(cfg)
    for predictor in heads.get("box_predictors") or [_part(heads, "box_predictor")]:
        if target_of(predictor) not in (FastRCNNOutputLayers, m.IntegralOutputLayers):
            raise UserError(f"it would replace the box_predictor {name_of(predictor)}")
        predictor._target_ = m.IntegralOutputLayers
        predictor.setdefault("iou_margins", [0.1, 0.2])


@method(
    "iterative", "runs the last box stage three times at test", two_stage_only=True, test_only=True
)
def _iterative(cfg: DictConfig) -> None:
    slots(cfg).setdefault("test_iterations", 3)


@method("prroi_pool", "PrRoIPool in the box head", two_stage_only=True)
def _prroi_pool(cfg: DictConfig) -> None:
    pooler = _part(cfg.model.roi_heads, "box_pooler", ROIPooler, m.PyramidPooler)
    pooler.update(_target_=m.PyramidPooler, pooler_type="PrRoIPool")


@method("bfp", "Balanced Feature Pyramid, refined by attention")
def _bfp(cfg: DictConfig) -> None:
    backbone = cfg.model.get("backbone")
    if backbone is None or len(shapes := list(output_shapes(cfg.model).values())) < 2:
        raise UserError("it needs a backbone with several levels")
    # The paper refines at stride 16.
    level = min(range(len(shapes)), key=lambda k: abs(shapes[k].stride - 16))
    if target_of(backbone) is FPN:
        backbone._target_ = m.BalancedFPN
    elif target_of(backbone) not in (m.BalancedFPN, m.with_balance):
        backbone.update(build=target_of(backbone), _target_=m.with_balance)
    channels = _channels(cfg.model, shapes[level].channels, 2)
    fill(
        backbone, "balance", L(m.BalancePyramid)(channels=channels, level=level, refine="non_local")
    )


def _sampler(cfg: DictConfig) -> DictConfig:
    return fill(slots(cfg), "sampler", L(m.Sampler)())


def _box_loss(cfg: DictConfig) -> DictConfig:
    return fill(slots(cfg), "box_loss", L(m.BoxLoss)())


@method("ohem", "trains on the boxes with the highest loss", two_stage_only=True)
def _ohem(cfg: DictConfig) -> None:
    mining = L(m.HighestLoss)(positives=True, quotas=False, box_loss=True, nms_thresh=0.7)
    fill(_sampler(cfg), "priority", mining)


@method("iou_balanced", "negatives balanced by IoU, positives by object", two_stage_only=True)
def _iou_balanced(cfg: DictConfig) -> None:
    fill(_sampler(cfg), "pos_strata", L(m.PerInstance)())
    fill(_sampler(cfg), "neg_strata", L(m.IoUBins)(num_bins=3))


@method("balanced_l1", "Balanced L1 box loss")
def _balanced_l1(cfg: DictConfig) -> None:
    beta = 1.0 if "roi_heads" in cfg.model else 0.11
    fill(_box_loss(cfg), "box_reg", L(m.BalancedL1)(alpha=0.5, gamma=1.5, beta=beta))


@method("isr_p", "weighs positives by their IoU rank")
def _isr_p(cfg: DictConfig) -> None:
    fill(_box_loss(cfg), "pos_weights", L(m.IoURankWeights)(power=2.0, bias=0.0))


@method("isr_n", "chooses and weighs negatives by their score rank", two_stage_only=True)
def _isr_n(cfg: DictConfig) -> None:
    fill(_sampler(cfg), "neg_weights", L(m.ScoreRankWeights)(power=0.5, bias=0.0))


@method("carl", "classification-aware regression loss")
def _carl(cfg: DictConfig) -> None:
    fill(_box_loss(cfg), "carl", L(m.ScoreWeightedRegression)(power=1.0, bias=0.2))


@method("iou_head", "predicts each detection's IoU", part="iou_branch")
def _iou_head(cfg: DictConfig) -> None:
    host, two_stage = slots(cfg), "roi_heads" in cfg.model
    if host.get("iou_branch"):
        return
    shapes = output_shapes(cfg.model)
    features = (
        plain(host.box_in_features)
        if two_stage
        else list(host.get("head_in_features") or shapes)[:3]
    )
    channels = shapes[features[0]].channels
    # The paper's 1024 units for its 256 channels; fewer on a narrow pyramid.
    width = 1024 if channels > 128 else 512
    host.iou_branch = L(m.IoUBranch)(
        in_features=features,
        pooler=L(m.PyramidPooler)(
            output_size=7,
            scales=[1 / shapes[name].stride for name in features],
            pooler_type="PrRoIPool",
        ),
        head=L(m.IoUHead)(
            input_shape=L(ShapeSpec)(
                channels=_channels(cfg.model, channels, 3 + two_stage),
                height="${...pooler.output_size}",
                width="${.height}",
            ),
            num_classes="${...num_classes}",
            fc_dims=[width, width],
        ),
        jitter=L(m.BoxJitter)(boxes_per_image=96, min_iou=0.5),
        loss_weight=1.0,
    )


@method(
    "edge_head",
    "the IoU head sees a margin and predicts where the edges belong",
    needs=["iou_head"],
)
def _edge_head(cfg: DictConfig) -> None:
    branch = slots(cfg).iou_branch
    if not branch.head.get("offsets"):
        branch.context = 0.15
        branch.head.update(conv_dims=[64, 32], fc_dims=[512], offsets=True)


@method("iou_nms", "IoU-guided NMS", needs=["iou_head"], test_only=True)
def _iou_nms(cfg: DictConfig) -> None:
    fill(slots(cfg), "suppression", L(m.Suppression)()).guided = True


@method(
    "vote",
    "averages each detection with its duplicates and rescores it",
    needs=["iou_head"],
    test_only=True,
)
def _vote(cfg: DictConfig) -> None:
    fill(slots(cfg), "voting", L(m.BoxVoting)(sharpness=8.0, iou_power=0.5, duplicate_iou=0.7))


@method(
    "refine",
    "refines boxes by gradient ascent on the predicted IoU",
    needs=["iou_head"],
    test_only=True,
)
def _refine(cfg: DictConfig) -> None:
    ascent = L(m.GradientAscent)(steps=5, step_size=0.5, min_gain=0.001, max_drop=0.01)
    fill(slots(cfg), "refiner", ascent)


@method("soft_nms", "Soft-NMS with linear decay", test_only=True)
def _soft_nms(cfg: DictConfig) -> None:
    suppression = fill(slots(cfg), "suppression", L(m.Suppression)())
    if suppression.get("decay", "hard") == "hard":
        suppression.decay = "linear"


register_method("iou_net", "IoU-Net", needs=["prroi_pool", "iou_nms", "refine"])
register_method(
    "iou_net_plus", "an IoU head that moves edges and votes", needs=["edge_head", "vote"]
)
register_method("libra", "Libra R-CNN", needs=["iou_balanced", "bfp", "balanced_l1"])
register_method("pisa", "PISA", needs=["isr_p", "isr_n", "carl"])
