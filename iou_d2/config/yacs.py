"""A YACS config as a LazyConfig whose calls are Detectron2's own builders, reading that config."""

from collections.abc import Sequence
from functools import cache
from inspect import signature
from typing import Any

import torch
from detectron2 import modeling as d2
from detectron2.config import CfgNode, get_cfg, instantiate
from detectron2.config import LazyCall as L
from detectron2.data import DatasetMapper, build_detection_train_loader
from detectron2.engine import DefaultTrainer
from detectron2.layers import ShapeSpec
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.modeling.matcher import Matcher
from detectron2.modeling.roi_heads import CascadeROIHeads, FastRCNNOutputLayers
from detectron2.solver import build_lr_scheduler, build_optimizer
from detectron2.utils import comm
from fvcore.common.param_scheduler import ParamScheduler
from omegaconf import DictConfig

from ..errors import UserError
from ..lazy import as_literal, build, leaves, output_shapes
from ..methods.adapters import adopt_model
from ..methods.papers import cascade
from ..model_zoo import get_config
from ..modeling import PyramidPooler
from ..modeling.poolers import POOLER_TYPES
from ..modeling.subclasses import overridden
from ..solver import PreciseNorms
from .backbones import use_backbone

_REGISTRIES = {
    "BACKBONE.NAME": d2.BACKBONE_REGISTRY,
    "ANCHOR_GENERATOR.NAME": d2.ANCHOR_GENERATOR_REGISTRY,
    "RPN.HEAD_NAME": d2.RPN_HEAD_REGISTRY,
    "ROI_HEADS.NAME": d2.ROI_HEADS_REGISTRY,
    "ROI_BOX_HEAD.NAME": d2.ROI_BOX_HEAD_REGISTRY,
    "ROI_MASK_HEAD.NAME": d2.ROI_MASK_HEAD_REGISTRY,
    "ROI_KEYPOINT_HEAD.NAME": d2.ROI_KEYPOINT_HEAD_REGISTRY,
    "PROPOSAL_GENERATOR.NAME": d2.PROPOSAL_GENERATOR_REGISTRY,
    "META_ARCHITECTURE": d2.META_ARCH_REGISTRY,
}
_UNSUPPORTED = ("MODEL.LOAD_PROPOSALS", "TEST.AUG.ENABLED", "TEST.EXPECTED_RESULTS")


def add_our_keys(cfg: CfgNode) -> CfgNode:
    defaults = {"METHODS": "", "META_ARCHITECTURE": "", "BACKBONE": "", "OVERRIDES": []}
    return cfg.MODEL.setdefault("IOU_D2", CfgNode(defaults))


@cache
def _parsed(text: str) -> CfgNode:
    cfg = get_cfg()
    cfg.set_new_allowed(True)  # keys of projects, and of other Detectron2 versions
    cfg.merge_from_other_cfg(CfgNode.load_cfg(text))
    return cfg


def as_yacs(*, text: str, parts: Sequence[dict] = (), **changes: Any) -> CfgNode:
    """`changes` have keys such as SOLVER__BASE_LR. `parts` are the user's registered ones."""
    for part in parts:
        own = instantiate(part["part"])  # a saved config holds a call that finds it
        if own.__name__ not in (registry := _REGISTRIES[part["key"]]):
            registry.register(own)
    cfg = _parsed(text).clone()
    for key, value in changes.items():
        *parents, name = key.split("__")
        node = cfg
        for parent in parents:
            node = node[parent]
        node[name] = value
    return cfg


def _reading(**changes: Any) -> DictConfig:
    return L(as_yacs)(text="${yacs.text}", parts="${yacs.parts}", **changes)


def model_from_yacs(given: CfgNode) -> DictConfig:
    """The sections `yacs` and `model`, without the methods that MODEL.IOU_D2 lists."""
    yacs = given.clone()
    yacs.defrost()
    source, ours = yacs.MODEL, add_our_keys(yacs)
    if source.META_ARCHITECTURE == "IoUDetector":
        source.META_ARCHITECTURE = ours.META_ARCHITECTURE
    names, registered = dict(leaves(source)), {}
    for key, registry in _REGISTRIES.items():
        if names[key] and names[key] not in registry:
            raise UserError(f"MODEL.{key} is {names[key]}, which is not registered. Use --import.")
        registered[key] = registry.get(names[key]) if names[key] else None
    own = [
        {"key": k, "part": part}
        for k, part in registered.items()
        if part and not part.__module__.startswith("detectron2.")
    ]
    model = L(registered["META_ARCHITECTURE"])(
        backbone=L(d2.build_backbone)(cfg=_reading()),
        pixel_mean=source.PIXEL_MEAN,
        pixel_std=source.PIXEL_STD,
        input_format=yacs.INPUT.FORMAT,
    )
    sections = {"yacs": {"text": as_literal(yacs.dump()), "parts": own}, "model": model}
    cfg = DictConfig(sections, flags={"allow_objects": True})
    adopt_model(cfg.model)
    if ours.BACKBONE:
        use_backbone(cfg.model, ours.BACKBONE)
    if issubclass(registered["META_ARCHITECTURE"], d2.RetinaNet):  # type: ignore[arg-type]
        cfg.model.update(
            cfg=_reading(MODEL__RETINANET__NUM_CLASSES="${model.num_classes}"),
            num_classes=source.RETINANET.NUM_CLASSES,
            head_in_features=source.RETINANET.IN_FEATURES,
            test_topk_candidates=source.RETINANET.TOPK_CANDIDATES_TEST,
            max_detections_per_image=yacs.TEST.DETECTIONS_PER_IMAGE,
        )
    else:
        _add_rcnn_parts(cfg, yacs, registered)
    return cfg


def _add_rcnn_parts(cfg: DictConfig, yacs: CfgNode, registered: dict[str, Any]) -> None:
    source, shapes = yacs.MODEL, output_shapes(cfg.model)
    counted = _reading(MODEL__ROI_HEADS__NUM_CLASSES="${model.roi_heads.num_classes}")
    levels = L("builtins.dict")(
        **{
            k: L(ShapeSpec)(channels=shape.channels, stride=shape.stride)
            for k, shape in shapes.items()
        }
    )
    heads = registered["ROI_HEADS.NAME"]
    cfg.model.update(
        proposal_generator=L(registered["PROPOSAL_GENERATOR.NAME"])(
            cfg=counted, input_shape=levels
        ),
        roi_heads=L(d2.StandardROIHeads if heads is CascadeROIHeads else heads)(
            cfg=counted, input_shape=levels, num_classes=source.ROI_HEADS.NUM_CLASSES
        ),
        vis_period=yacs.VIS_PERIOD,
    )
    if registered["META_ARCHITECTURE"] is not d2.GeneralizedRCNN:
        cfg.model.cfg = counted
    if source.PROPOSAL_GENERATOR.NAME == "RPN":
        for name in ("PRE_NMS_TOPK", "POST_NMS_TOPK"):
            pair = [source.RPN[f"{name}_TRAIN"], source.RPN[f"{name}_TEST"]]
            cfg.model.proposal_generator[name.lower()] = pair
    if issubclass(heads, d2.StandardROIHeads):
        cfg.model.roi_heads.box_in_features = source.ROI_HEADS.IN_FEATURES
        if heads is CascadeROIHeads or not overridden(heads, d2.StandardROIHeads, "_init_box_head"):
            _spell_out_box_parts(cfg, yacs, shapes)
    adopt_model(cfg.model)
    if heads is CascadeROIHeads:
        stages = source.ROI_BOX_CASCADE_HEAD
        cascade(cfg, len(stages.IOUS))
        for k, (iou, weights) in enumerate(zip(stages.IOUS, stages.BBOX_REG_WEIGHTS, strict=True)):
            cfg.model.roi_heads.proposal_matchers[k].update(thresholds=[iou], labels=[0, 1])
            cfg.model.roi_heads.box_predictors[k].box2box_transform.weights = weights


def _spell_out_box_parts(cfg: DictConfig, yacs: CfgNode, shapes: dict[str, ShapeSpec]) -> None:
    """The nodes that methods edit."""
    heads, section, box = cfg.model.roi_heads, yacs.MODEL.ROI_HEADS, yacs.MODEL.ROI_BOX_HEAD
    side, channels = box.POOLER_RESOLUTION, shapes[section.IN_FEATURES[0]].channels
    if box.POOLER_TYPE in POOLER_TYPES:
        heads.box_pooler = L(PyramidPooler)(
            output_size=side,
            scales=[1 / shapes[name].stride for name in section.IN_FEATURES],
            sampling_ratio=box.POOLER_SAMPLING_RATIO,
            pooler_type=box.POOLER_TYPE,
        )
    pooled = L(ShapeSpec)(channels=channels, height=side, width=side)
    heads.box_head = L(d2.build_box_head)(cfg=heads.cfg, input_shape=pooled)
    with torch.random.fork_rng([]):
        hidden = build(heads, "box_head").output_shape
    heads.box_predictor = L(FastRCNNOutputLayers)(
        cfg=heads.cfg,
        input_shape=L(ShapeSpec)(
            channels=hidden.channels, height=hidden.height, width=hidden.width
        ),
        box2box_transform=L(Box2BoxTransform)(weights=box.BBOX_REG_WEIGHTS),
        test_score_thresh=section.SCORE_THRESH_TEST,
        test_nms_thresh=section.NMS_THRESH_TEST,
        test_topk_per_image=yacs.TEST.DETECTIONS_PER_IMAGE,
    )
    heads.proposal_matcher = L(Matcher)(
        thresholds=section.IOU_THRESHOLDS, labels=section.IOU_LABELS
    )


def from_yacs(given: CfgNode) -> DictConfig:
    """Every section."""
    yacs, flat = (
        DefaultTrainer.auto_scale_workers(given, comm.get_world_size()),
        dict(leaves(given)),
    )
    if unsupported := [key for key in _UNSUPPORTED if flat[key]]:
        raise UserError(f"{unsupported[0]} is not supported. Use add_methods in your own script.")
    cfg, solver = model_from_yacs(yacs), yacs.SOLVER
    cfg.update(get_config("common/data.py"))
    cfg.update(get_config("common/train.py"))
    _add_data(cfg.dataloader, yacs)
    cfg.train.update(
        init_checkpoint=as_literal(yacs.MODEL.WEIGHTS),
        output_dir=as_literal(yacs.OUTPUT_DIR),
        device="auto" if yacs.MODEL.DEVICE == "cuda" else yacs.MODEL.DEVICE,
        max_iter=solver.MAX_ITER,
        seed=yacs.SEED,
        eval_period=yacs.TEST.EVAL_PERIOD,
        cudnn_benchmark=yacs.CUDNN_BENCHMARK,
        checkpointer={"period": solver.CHECKPOINT_PERIOD, "max_to_keep": 0},
    )
    cfg.train.amp.enabled = solver.AMP.ENABLED
    if yacs.TEST.PRECISE_BN.ENABLED:
        cfg.train.hooks = [
            L(PreciseNorms)(period="${train.eval_period}", batches=yacs.TEST.PRECISE_BN.NUM_ITER)
        ]
    cfg.optimizer = L(yacs_optimizer)(cfg=_reading(), params={"model": None}, lr=solver.BASE_LR)
    cfg.lr_multiplier = L(YacsSchedule)(
        cfg=_reading(SOLVER__MAX_ITER="${train.max_iter}"), warmup_iters=solver.WARMUP_ITERS
    )
    return cfg


def _add_data(dataloader: DictConfig, yacs: CfgNode) -> None:
    keypoints, train = yacs.MODEL.KEYPOINT_ON, dataloader.train
    # The keypoints' mirror pairs come from the data, which need not be registered.
    unpaired = as_yacs(text=yacs.dump(), MODEL__KEYPOINT_ON=False)
    for loader, names in ((train, yacs.DATASETS.TRAIN), (dataloader.test, yacs.DATASETS.TEST)):
        settings = DatasetMapper.from_config(unpaired, loader is train) | {
            "use_keypoint": keypoints
        }
        steps = [
            L(type(step))(
                **{k: getattr(step, k) for k in signature(type(step)).parameters if k != "interp"}
            )
            for step in settings.pop("augmentations")
        ]
        loader.mapper.update(settings, augmentations=steps, image_format="${model.input_format}")
        loader.dataset.names = list(names)
    train.dataset.update(
        filter_empty=yacs.DATALOADER.FILTER_EMPTY_ANNOTATIONS,
        min_keypoints=yacs.MODEL.ROI_KEYPOINT_HEAD.MIN_KEYPOINTS_PER_IMAGE * keypoints,
    )
    train.update(
        total_batch_size=yacs.SOLVER.IMS_PER_BATCH,
        aspect_ratio_grouping=yacs.DATALOADER.ASPECT_RATIO_GROUPING,
        num_workers=yacs.DATALOADER.NUM_WORKERS,
    )
    if yacs.DATALOADER.SAMPLER_TRAIN != "TrainingSampler":
        train.sampler = L(yacs_sampler)(cfg=_reading(), dataset="${..dataset}")
    dataloader.evaluator.kpt_oks_sigmas = list(yacs.TEST.KEYPOINT_OKS_SIGMAS) or None


def yacs_sampler(*, cfg: CfgNode, dataset: Sequence[dict]) -> Any:
    return build_detection_train_loader.from_config(cfg, mapper=dict, dataset=dataset)["sampler"]


def yacs_optimizer(*, cfg: CfgNode, params: dict, lr: float) -> torch.optim.Optimizer:
    cfg.SOLVER.BASE_LR = lr
    return build_optimizer(cfg, params["model"])


class YacsSchedule(ParamScheduler):
    """The factor by which Detectron2's scheduler multiplies a rate."""

    def __init__(self, *, cfg: CfgNode, warmup_iters: int) -> None:
        cfg.SOLVER.WARMUP_ITERS, self.max_iter = warmup_iters, cfg.SOLVER.MAX_ITER
        self.scheduler = build_lr_scheduler(cfg, torch.optim.SGD([torch.zeros(1)], lr=1.0))

    def __call__(self, where: float) -> float:
        self.scheduler.last_epoch = min(round(where * self.max_iter), self.max_iter - 1)
        return self.scheduler.get_lr()[0]
