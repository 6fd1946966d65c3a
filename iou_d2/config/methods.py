"""What each method changes in a model's config. Applying one twice changes nothing more."""

from collections.abc import Callable, Iterable
from copy import deepcopy
from typing import Any

from detectron2.config import LazyCall as L
from detectron2.layers import ShapeSpec
from omegaconf import DictConfig

from .. import method_table
from .. import modeling as m
from ..errors import UserError
from .nodes import plain, slots_of, target_of
from .stock import adopt_model, share_test_settings


def apply_methods(model: DictConfig, methods: str | Iterable[str]) -> None:
    """Edits `model`, ours or Detectron2's, for methods given as in `--methods`."""
    adopt_model(model)
    typed = method_table.parse(methods)
    frozen = "freeze" in typed or model.get("freeze_detector", False)
    for name in method_table.expand(typed, two_stage="roi_heads" in model, frozen=frozen):
        if name == "cascade":
            _cascade(model.roi_heads, typed[name])
        else:
            _EDITS[name](model)


def _fill(node: DictConfig, key: str, value: DictConfig) -> DictConfig:
    """Sets a slot unless it is set, so that earlier settings in it stay."""
    if node.get(key) is None:
        node[key] = value
    return node[key]


def _cascade(heads: DictConfig, stages: int | None) -> None:
    if "box_heads" in heads:
        if stages not in (None, len(heads.box_heads)):
            raise UserError(f"the config is already a cascade of {len(heads.box_heads)} stages")
        return
    head, predictor, matcher = (plain(heads[key]) for key in _SINGLE_STAGE)
    lists: dict[str, list] = {"box_heads": [], "box_predictors": [], "proposal_matchers": []}
    head["input_shape"]["channels"] = "${.....backbone.out_channels}"
    predictor.update(cls_agnostic_bbox_reg=True, num_classes="${...num_classes}")
    for k in range(stages or 3):
        stage = deepcopy((head, predictor, matcher))
        transform = stage[1]["box2box_transform"]
        transform["weights"] = [weight * (k + 1) for weight in transform["weights"]]
        # 0.5, 0.6, 0.7 and 0.75 in the paper.
        rise = 0.1 * min(k, 2) + 0.05 * max(k - 2, 0)
        stage[2]["thresholds"] = [round(x + rise, 4) for x in matcher["thresholds"]]
        for parts, part in zip(lists.values(), stage, strict=True):
            parts.append(part)
    for key in _SINGLE_STAGE:
        del heads[key]
    heads.update(lists, test_stage=None)
    share_test_settings(heads.box_predictors)


_SINGLE_STAGE = ("box_head", "box_predictor", "proposal_matcher")


def _integral(model: DictConfig) -> None:
    heads = model.roi_heads
    for predictor in heads.get("box_predictors") or [heads.box_predictor]:
        predictor._target_ = m.IntegralOutputLayers
        predictor.setdefault("iou_margins", [0.1, 0.2])


def _prroi_pool(model: DictConfig) -> None:
    model.roi_heads.box_pooler.update(_target_=m.PyramidPooler, pooler_type="PrRoIPool")


def _bfp(model: DictConfig) -> None:
    model.backbone._target_ = m.BalancedFPN
    # The paper refines at stride 16.
    level = list(model.backbone.in_features).index("res4")
    balance = L(m.BalancePyramid)(channels="${..out_channels}", level=level, refine="non_local")
    _fill(model.backbone, "balance", balance)


def _sampler(model: DictConfig) -> DictConfig:
    return _fill(model.roi_heads, "sampler", L(m.Sampler)())


def _iou_balanced(model: DictConfig) -> None:
    _fill(_sampler(model), "pos_strata", L(m.PerInstance)())
    _fill(_sampler(model), "neg_strata", L(m.IoUBins)(num_bins=3))


def _box_loss(model: DictConfig) -> DictConfig:
    return _fill(slots_of(model), "box_loss", L(m.BoxLoss)())


def _balanced_l1(model: DictConfig) -> None:
    beta = 1.0 if "roi_heads" in model else 0.11
    _fill(_box_loss(model), "box_reg", L(m.BalancedL1)(alpha=0.5, gamma=1.5, beta=beta))


def _iou_head(model: DictConfig) -> None:
    slots, channels = slots_of(model), model.backbone.out_channels
    if "roi_heads" in model:
        features, scales = plain(slots.box_in_features), plain(slots.box_pooler.scales)
    else:
        features = plain(model.head_in_features)[:3]
        scales = [1 / stride for stride in model.anchor_generator.strides[:3]]
    # The paper's 1024 units for its 256 channels; fewer on a narrow pyramid.
    width = 1024 if channels > 128 else 512
    branch = L(m.IoUBranch)(
        in_features=features,
        pooler=L(m.PyramidPooler)(output_size=7, scales=scales, pooler_type="PrRoIPool"),
        head=L(m.IoUHead)(
            input_shape=L(ShapeSpec)(
                channels=channels, height="${...pooler.output_size}", width="${.height}"
            ),
            num_classes="${...num_classes}",
            fc_dims=[width, width],
        ),
        jitter=L(m.BoxJitter)(boxes_per_image=96, min_iou=0.5),
        loss_weight=1.0,
    )
    _fill(slots, "iou_branch", branch)


def _edge_head(model: DictConfig) -> None:
    branch = slots_of(model).iou_branch
    if not branch.head.get("offsets"):
        branch.context = 0.15
        branch.head.update(conv_dims=[64, 32], fc_dims=[512], offsets=True)


def _vote(model: DictConfig) -> None:
    _fill(
        slots_of(model), "voting", L(m.BoxVoting)(sharpness=8.0, iou_power=0.5, duplicate_iou=0.7)
    )


def _suppression(model: DictConfig) -> DictConfig:
    return slots_of(model).suppression


def _soft_nms(model: DictConfig) -> None:
    if _suppression(model).decay == "hard":
        _suppression(model).decay = "linear"


def _refine(model: DictConfig) -> None:
    ascent = L(m.GradientAscent)(steps=5, step_size=0.5, min_gain=0.001, max_drop=0.01)
    _fill(slots_of(model), "refiner", ascent)


def _freeze(model: DictConfig) -> None:
    if target_of(slots_of(model).get("iou_branch")) is None:
        raise UserError("freeze leaves nothing to train: add iou_net or iou_net_plus")
    model.freeze_detector = True


_EDITS: dict[str, Callable[[DictConfig], Any]] = {
    "integral": _integral,
    "iterative": lambda model: model.roi_heads.setdefault("test_iterations", 3),
    "prroi_pool": _prroi_pool,
    "bfp": _bfp,
    "ohem": lambda model: _fill(_sampler(model), "priority", L(m.HighestLoss)()),
    "iou_balanced": _iou_balanced,
    "balanced_l1": _balanced_l1,
    "isr_p": lambda model: _fill(
        _box_loss(model), "pos_weights", L(m.IoURankWeights)(power=2.0, bias=0.0)
    ),
    "isr_n": lambda model: _fill(
        _sampler(model), "neg_weights", L(m.ScoreRankWeights)(power=0.5, bias=0.0)
    ),
    "carl": lambda model: _fill(
        _box_loss(model), "carl", L(m.ScoreWeightedRegression)(power=1.0, bias=0.2)
    ),
    "iou_head": _iou_head,
    "edge_head": _edge_head,
    "vote": _vote,
    "iou_nms": lambda model: _suppression(model).update(guided=True),
    "refine": _refine,
    "soft_nms": _soft_nms,
    "freeze": _freeze,
}
