"""Translates a YACS config into the stock LazyConfig that describes the same model."""

import logging
from pathlib import Path
from typing import Any

import detectron2.data.transforms as T
from detectron2.config import CfgNode, get_cfg
from detectron2.config import LazyCall as L
from detectron2.layers import ShapeSpec
from detectron2.modeling import ResNet, build_resnet_backbone
from detectron2.modeling.poolers import ROIPooler
from detectron2.modeling.proposal_generator import RPN
from fvcore.common.param_scheduler import CosineParamScheduler
from omegaconf import DictConfig

from ..errors import UserError
from ..model_zoo import get_config
from .methods import apply_methods
from .nodes import as_literal, leaves, plain
from .stock import SUPPORTED

logger = logging.getLogger(__name__)

_ARCHITECTURES: dict[str, list] = {
    "MODEL.META_ARCHITECTURE": ["GeneralizedRCNN", "RetinaNet"],
    "MODEL.BACKBONE.NAME": ["build_resnet_fpn_backbone", "build_retinanet_resnet_fpn_backbone"],
    "MODEL.ANCHOR_GENERATOR.NAME": ["DefaultAnchorGenerator"],
}
_RCNN_PARTS: dict[str, list] = {
    "MODEL.PROPOSAL_GENERATOR.NAME": ["RPN"],
    "MODEL.RPN.HEAD_NAME": ["StandardRPNHead"],
    "MODEL.ROI_HEADS.NAME": ["StandardROIHeads", "CascadeROIHeads"],
    "MODEL.ROI_BOX_HEAD.NAME": ["FastRCNNConvFCHead"],
    "MODEL.ROI_BOX_HEAD.USE_SIGMOID_CE": [False, None],
    "MODEL.ROI_MASK_HEAD.NAME": ["MaskRCNNConvUpsampleHead"],
    "MODEL.ROI_KEYPOINT_HEAD.NAME": ["KRCNNConvDeconvUpsampleHead"],
}
# Settings that have no counterpart, with the value at which that makes no difference.
_NOT_TRANSLATED = {
    "DATALOADER.SAMPLER_TRAIN": "TrainingSampler",
    "INPUT.CROP.ENABLED": False,
    "MODEL.ROI_BOX_HEAD.USE_FED_LOSS": False,
    "SOLVER.CLIP_GRADIENTS.ENABLED": False,
    "SOLVER.WARMUP_METHOD": "linear",
    "TEST.AUG.ENABLED": False,
    "TEST.PRECISE_BN.ENABLED": False,
}


def yacs_resnet(*, freeze_at: int, **resnets: Any) -> ResNet:
    """Any ResNet or ResNeXt that YACS can describe, from MODEL.RESNETS's keys in lower case."""
    yacs = get_cfg()
    yacs.MODEL.BACKBONE.FREEZE_AT = freeze_at
    yacs.MODEL.RESNETS.update({key.upper(): plain(value) for key, value in resnets.items()})
    return build_resnet_backbone(yacs, ShapeSpec(channels=3))


def from_yacs(path: Path) -> DictConfig:
    yacs = get_cfg()
    yacs.set_new_allowed(True)  # keys of other Detectron2 versions
    yacs.merge_from_file(str(path))
    flat = dict(leaves(yacs))
    is_rcnn = yacs.MODEL.META_ARCHITECTURE == "GeneralizedRCNN"
    for key, allowed in (_ARCHITECTURES | (_RCNN_PARTS if is_rcnn else {})).items():
        if flat.get(key) not in allowed:
            raise UserError(f"{key} is {flat.get(key)}. {SUPPORTED}.")
    for key, harmless in _NOT_TRANSLATED.items():
        if flat.get(key, harmless) != harmless:
            logger.warning(f"{path}: {key} is {flat[key]}, which is not used")

    cfg = get_config("faster_rcnn_R_50_FPN_1x.py" if is_rcnn else "retinanet_R_50_FPN_1x.py")
    _backbone(cfg.model, yacs)
    if is_rcnn:
        _rpn(cfg.model.proposal_generator, yacs.MODEL)
        _box_heads(cfg.model, yacs)
        _mask_and_keypoint_heads(cfg.model.roi_heads, yacs.MODEL)
    else:
        _retinanet(cfg.model, yacs)
    _data(cfg.dataloader, yacs, is_rcnn)
    _training(cfg, yacs)
    return cfg


def _strides(features: list[str]) -> list[int]:
    return [2 ** int(name.removeprefix("p")) for name in features]


def _backbone(model: DictConfig, yacs: CfgNode) -> None:
    source = yacs.MODEL
    model.update(
        pixel_mean=source.PIXEL_MEAN, pixel_std=source.PIXEL_STD, input_format=yacs.INPUT.FORMAT
    )
    resnets = {key.lower(): value for key, value in source.RESNETS.items()}
    model.backbone.update(
        bottom_up=L(yacs_resnet)(freeze_at=source.BACKBONE.FREEZE_AT, **resnets),
        in_features=source.FPN.IN_FEATURES,
        out_channels=source.FPN.OUT_CHANNELS,
        norm=source.FPN.NORM,
        fuse_type=source.FPN.FUSE_TYPE,
    )
    with_p7 = "retinanet" in source.BACKBONE.NAME
    like = get_config("retinanet_R_50_FPN_1x.py" if with_p7 else "faster_rcnn_R_50_FPN_1x.py")
    model.backbone.top_block = like.model.backbone.top_block
    if with_p7:
        model.backbone.top_block.in_channels = 8 * source.RESNETS.RES2_OUT_CHANNELS


def _anchors(host: DictConfig, source: CfgNode, section: CfgNode) -> None:
    """What the RPN and RetinaNet have in common. `section` is either's."""
    anchors = source.ANCHOR_GENERATOR
    host.anchor_generator.update(
        sizes=anchors.SIZES,
        aspect_ratios=anchors.ASPECT_RATIOS,
        strides=_strides(section.IN_FEATURES),
        offset=anchors.OFFSET,
    )
    sizes, ratios = (
        x[0] if isinstance(x[0], list | tuple) else x
        for x in (anchors.SIZES, anchors.ASPECT_RATIOS)
    )
    host.head.num_anchors = len(sizes) * len(ratios)
    host.anchor_matcher.update(thresholds=section.IOU_THRESHOLDS, labels=section.IOU_LABELS)
    host.box2box_transform.weights = section.BBOX_REG_WEIGHTS
    host.box_reg_loss_type = section.BBOX_REG_LOSS_TYPE


def _rpn(rpn: DictConfig, source: CfgNode) -> None:
    section = source.RPN
    _anchors(rpn, source, section)
    rpn.head.conv_dims = section.CONV_DIMS
    rpn.update(
        _target_=RPN,
        in_features=section.IN_FEATURES,
        batch_size_per_image=section.BATCH_SIZE_PER_IMAGE,
        positive_fraction=section.POSITIVE_FRACTION,
        pre_nms_topk=[section.PRE_NMS_TOPK_TRAIN, section.PRE_NMS_TOPK_TEST],
        post_nms_topk=[section.POST_NMS_TOPK_TRAIN, section.POST_NMS_TOPK_TEST],
        nms_thresh=section.NMS_THRESH,
        min_box_size=source.PROPOSAL_GENERATOR.MIN_SIZE,
        anchor_boundary_thresh=section.BOUNDARY_THRESH,
        smooth_l1_beta=section.SMOOTH_L1_BETA,
        loss_weight={
            "loss_rpn_cls": section.LOSS_WEIGHT,
            "loss_rpn_loc": section.LOSS_WEIGHT * section.BBOX_REG_LOSS_WEIGHT,
        },
    )


def _pooling(heads: DictConfig, kind: str, source: CfgNode, section: CfgNode) -> None:
    features, side = source.ROI_HEADS.IN_FEATURES, section.POOLER_RESOLUTION
    heads[f"{kind}_in_features"] = features
    heads[f"{kind}_pooler"] = L(ROIPooler)(
        output_size=side,
        scales=[1 / stride for stride in _strides(features)],
        sampling_ratio=section.POOLER_SAMPLING_RATIO,
        pooler_type=section.POOLER_TYPE,
    )
    heads[f"{kind}_head"].input_shape.update(height=side, width=side)


def _box_heads(model: DictConfig, yacs: CfgNode) -> None:
    heads, section, box = model.roi_heads, yacs.MODEL.ROI_HEADS, yacs.MODEL.ROI_BOX_HEAD
    heads.update(
        num_classes=section.NUM_CLASSES,
        batch_size_per_image=section.BATCH_SIZE_PER_IMAGE,
        positive_fraction=section.POSITIVE_FRACTION,
        proposal_append_gt=section.PROPOSAL_APPEND_GT,
        train_on_pred_boxes=box.TRAIN_ON_PRED_BOXES,
    )
    _pooling(heads, "box", yacs.MODEL, box)
    heads.proposal_matcher.update(thresholds=section.IOU_THRESHOLDS, labels=section.IOU_LABELS)
    heads.box_head.update(
        conv_dims=[box.CONV_DIM] * box.NUM_CONV,
        fc_dims=[box.FC_DIM] * box.NUM_FC,
        conv_norm=box.NORM,
    )
    heads.box_predictor.input_shape.channels = (
        box.FC_DIM if box.NUM_FC else box.CONV_DIM * box.POOLER_RESOLUTION**2
    )
    heads.box_predictor.box2box_transform.weights = box.BBOX_REG_WEIGHTS
    heads.box_predictor.update(
        cls_agnostic_bbox_reg=box.CLS_AGNOSTIC_BBOX_REG,
        smooth_l1_beta=box.SMOOTH_L1_BETA,
        box_reg_loss_type=box.BBOX_REG_LOSS_TYPE,
        loss_weight={"loss_box_reg": box.BBOX_REG_LOSS_WEIGHT},
        test_score_thresh=section.SCORE_THRESH_TEST,
        test_nms_thresh=section.NMS_THRESH_TEST,
        test_topk_per_image=yacs.TEST.DETECTIONS_PER_IMAGE,
    )
    if section.NAME == "CascadeROIHeads":
        cascade = yacs.MODEL.ROI_BOX_CASCADE_HEAD
        apply_methods(model, f"cascade:{len(cascade.IOUS)}")
        for k, (threshold, weights) in enumerate(
            zip(cascade.IOUS, cascade.BBOX_REG_WEIGHTS, strict=True)
        ):
            heads.proposal_matchers[k].update(thresholds=[threshold], labels=[0, 1])
            heads.box_predictors[k].box2box_transform.weights = weights


def _mask_and_keypoint_heads(heads: DictConfig, source: CfgNode) -> None:
    if source.MASK_ON:
        section = source.ROI_MASK_HEAD
        heads.mask_head = get_config("mask_rcnn_R_50_FPN_1x.py").model.roi_heads.mask_head
        _pooling(heads, "mask", source, section)
        heads.mask_head.update(
            conv_dims=[section.CONV_DIM] * (section.NUM_CONV + 1), conv_norm=section.NORM
        )
        if section.CLS_AGNOSTIC_MASK:
            heads.mask_head.num_classes = 1
    if source.KEYPOINT_ON:
        section = source.ROI_KEYPOINT_HEAD
        heads.keypoint_head = get_config(
            "keypoint_rcnn_R_50_FPN_1x.py"
        ).model.roi_heads.keypoint_head
        _pooling(heads, "keypoint", source, section)
        heads.keypoint_head.update(
            num_keypoints=section.NUM_KEYPOINTS,
            conv_dims=section.CONV_DIMS,
            loss_weight=section.LOSS_WEIGHT,
        )
        if not section.NORMALIZE_LOSS_BY_VISIBLE_KEYPOINTS:
            positives = heads.batch_size_per_image * heads.positive_fraction
            heads.keypoint_head.loss_normalizer = section.NUM_KEYPOINTS * positives


def _retinanet(model: DictConfig, yacs: CfgNode) -> None:
    section, channels = yacs.MODEL.RETINANET, yacs.MODEL.FPN.OUT_CHANNELS
    _anchors(model, yacs.MODEL, section)
    model.head.update(
        input_shape=[L(ShapeSpec)(channels=channels) for _ in section.IN_FEATURES],
        conv_dims=[channels] * section.NUM_CONVS,
        norm=section.NORM,
        prior_prob=section.PRIOR_PROB,
    )
    model.update(
        head_in_features=section.IN_FEATURES,
        num_classes=section.NUM_CLASSES,
        focal_loss_alpha=section.FOCAL_LOSS_ALPHA,
        focal_loss_gamma=section.FOCAL_LOSS_GAMMA,
        smooth_l1_beta=section.SMOOTH_L1_LOSS_BETA,
        test_score_thresh=section.SCORE_THRESH_TEST,
        test_topk_candidates=section.TOPK_CANDIDATES_TEST,
        test_nms_thresh=section.NMS_THRESH_TEST,
        max_detections_per_image=yacs.TEST.DETECTIONS_PER_IMAGE,
    )


def _data(dataloader: DictConfig, yacs: CfgNode, is_rcnn: bool) -> None:
    train, source = dataloader.train, yacs.INPUT
    keypoints = is_rcnn and yacs.MODEL.KEYPOINT_ON
    train.dataset.update(
        names=list(yacs.DATASETS.TRAIN),
        filter_empty=yacs.DATALOADER.FILTER_EMPTY_ANNOTATIONS,
        min_keypoints=yacs.MODEL.ROI_KEYPOINT_HEAD.MIN_KEYPOINTS_PER_IMAGE if keypoints else 0,
    )
    train.update(
        total_batch_size=yacs.SOLVER.IMS_PER_BATCH,
        aspect_ratio_grouping=yacs.DATALOADER.ASPECT_RATIO_GROUPING,
        num_workers=yacs.DATALOADER.NUM_WORKERS,
    )
    resize = L(T.ResizeShortestEdge)(
        short_edge_length=source.MIN_SIZE_TRAIN,
        max_size=source.MAX_SIZE_TRAIN,
        sample_style=source.MIN_SIZE_TRAIN_SAMPLING,
    )
    directions = {name: name == source.RANDOM_FLIP for name in ("horizontal", "vertical")}
    train.mapper.update(
        augmentations=[
            resize,
            *([L(T.RandomFlip)(**directions)] if any(directions.values()) else []),
        ],
        use_instance_mask=is_rcnn and yacs.MODEL.MASK_ON,
        instance_mask_format=source.MASK_FORMAT,
        use_keypoint=keypoints,
    )
    dataloader.test.dataset.names = list(yacs.DATASETS.TEST)
    dataloader.test.mapper.augmentations[0].update(
        short_edge_length=source.MIN_SIZE_TEST, max_size=source.MAX_SIZE_TEST
    )
    dataloader.evaluator.kpt_oks_sigmas = list(yacs.TEST.KEYPOINT_OKS_SIGMAS) or None


def _training(cfg: DictConfig, yacs: CfgNode) -> None:
    solver = yacs.SOLVER
    cfg.train.update(
        init_checkpoint=as_literal(yacs.MODEL.WEIGHTS),
        max_iter=solver.MAX_ITER,
        seed=yacs.SEED,
        eval_period=yacs.TEST.EVAL_PERIOD,
    )
    cfg.train.amp.enabled = solver.AMP.ENABLED
    cfg.train.checkpointer.period = solver.CHECKPOINT_PERIOD
    cfg.optimizer.update(
        lr=solver.BASE_LR,
        momentum=solver.MOMENTUM,
        nesterov=solver.NESTEROV,
        weight_decay=solver.WEIGHT_DECAY,
    )
    cfg.optimizer.params.update(
        weight_decay_norm=solver.WEIGHT_DECAY_NORM,
        bias_lr_factor=solver.BIAS_LR_FACTOR,
        weight_decay_bias=solver.WEIGHT_DECAY_BIAS,
    )
    cfg.lr_multiplier.update(warmup_iters=solver.WARMUP_ITERS, warmup_factor=solver.WARMUP_FACTOR)
    if "Cosine" in solver.LR_SCHEDULER_NAME:
        cfg.lr_multiplier.scheduler = L(CosineParamScheduler)(start_value=1.0, end_value=0.0)
    else:
        steps = [step for step in solver.STEPS if step < solver.MAX_ITER]
        values = [solver.GAMMA**k for k in range(len(steps) + 1)]
        cfg.lr_multiplier.scheduler.update(values=values, milestones=[*steps, solver.MAX_ITER])
