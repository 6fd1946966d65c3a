"""Turns Detectron2's own LazyConfigs into ours, with the same weights and results."""

from collections.abc import Mapping
from typing import Any

from detectron2.config import LazyCall as L
from detectron2.data import DatasetMapper
from detectron2.layers import ShapeSpec
from detectron2.modeling import FPN, GeneralizedRCNN, RetinaNet, StandardROIHeads
from detectron2.modeling.poolers import ROIPooler
from detectron2.modeling.proposal_generator import RPN, StandardRPNHead
from detectron2.modeling.roi_heads import CascadeROIHeads
from detectron2.solver import WarmupParamScheduler
from omegaconf import DictConfig, ListConfig, OmegaConf

from .. import modeling as m
from ..data import ImageMapper
from ..errors import UserError
from ..model_zoo import get_config
from ..modeling.poolers import POOLER_TYPES
from ..modeling.roi_heads import TEST_SETTINGS
from ..solver import Warmup
from .nodes import plain, slots_of, target_of

SUPPORTED = "Faster, Mask, Keypoint and Cascade R-CNN and RetinaNet, on an FPN, are supported"


def adopt_config(cfg: DictConfig) -> None:
    """Adds the sections and keys that `cfg` lacks, and swaps in our classes."""
    if not isinstance(cfg.get("model"), DictConfig):
        raise UserError("the config has no `model`")
    adopt_model(cfg.model)
    defaults = get_config("faster_rcnn_R_50_FPN_1x.py")
    for section in ("data", "dataloader", "train"):
        _add_missing(cfg, defaults, section)
    for section in ("optimizer", "lr_multiplier"):
        cfg.setdefault(section, defaults[section])

    for loader in (cfg.dataloader.train, cfg.dataloader.test):
        if target_of(loader.mapper) is DatasetMapper:
            loader.mapper._target_ = ImageMapper
    if (
        target_of(cfg.lr_multiplier) is WarmupParamScheduler
        and cfg.lr_multiplier.get("warmup_method", "linear") == "linear"
    ):
        schedule = cfg.lr_multiplier
        cfg.lr_multiplier = L(Warmup)(
            scheduler=schedule.scheduler,
            warmup_iters=round(schedule.warmup_length * cfg.train.max_iter),
            warmup_factor=schedule.warmup_factor,
            max_iter="${..train.max_iter}",
        )
    if cfg.train.device == "cuda" and "_target_" in cfg.dataloader.train:
        cfg.train.device = "auto"  # every stock config says cuda
    # These are settings here, not calls: we read and check the data ourselves.
    for loader in (cfg.dataloader.train, cfg.dataloader.test):
        loader.pop("_target_", None)
        if loader.dataset.get("proposal_files"):
            raise UserError("precomputed proposals (dataset.proposal_files) are not supported")
        loader.dataset.pop("_target_", None)
    cfg.dataloader.evaluator = {"kpt_oks_sigmas": cfg.dataloader.evaluator.get("kpt_oks_sigmas")}


def _add_missing(node: DictConfig, defaults: DictConfig, key: Any) -> None:
    default = defaults._get_node(key)  # with its references unresolved
    if key not in node.keys():  # noqa: SIM118, as `in` would resolve references
        node[key] = default
    elif isinstance(default, DictConfig) and "_target_" not in default:
        if not isinstance(node[key], DictConfig):
            node[key] = default
        for name in default:
            _add_missing(node[key], default, name)


def adopt_model(model: DictConfig) -> None:
    """Swaps in our classes, whose slots start empty. Other architectures are refused."""
    _swap(model, "model", {GeneralizedRCNN: m.IoURCNN, RetinaNet: m.IoURetinaNet})
    if issubclass(target_of(model), GeneralizedRCNN):
        heads, rpn = model.roi_heads, model.proposal_generator
        if target_of(heads) is CascadeROIHeads:
            share_test_settings(heads.box_predictors)
        ours = dict.fromkeys([StandardROIHeads, CascadeROIHeads], m.StagedROIHeads)
        _swap(heads, "model.roi_heads", ours)
        if target_of(rpn) is RPN and _is_plain_rpn(rpn):
            rpn._target_ = m.SparseRPN
        for key in ("box_pooler", "mask_pooler", "keypoint_pooler"):
            if target_of(heads.get(key)) is ROIPooler and heads[key].pooler_type in POOLER_TYPES:
                heads[key]._target_ = m.PyramidPooler
    backbone = target_of(model.backbone)
    if not (isinstance(backbone, type) and issubclass(backbone, FPN)):
        raise UserError(f"model.backbone is {_name(backbone)}. {SUPPORTED}.")
    slots_of(model).setdefault(
        "suppression", L(m.Suppression)(guided=False, decay="hard", sigma=0.5)
    )
    model.setdefault("input_format", "BGR")
    _spell_out_shapes(model)


def _swap(node: DictConfig, key: str, ours: Mapping[type, type]) -> None:
    target = target_of(node)
    if target in ours:
        node._target_ = ours[target]
    elif not (isinstance(target, type) and issubclass(target, tuple(ours.values()))):
        raise UserError(f"{key} is {_name(target)}. {SUPPORTED}.")


def _name(target: Any) -> str:
    return getattr(target, "__name__", str(target))


def _is_plain_rpn(rpn: DictConfig) -> bool:
    return (
        rpn.get("box_reg_loss_type", "smooth_l1") == "smooth_l1"
        and target_of(rpn.head) is StandardRPNHead
        and len(rpn.head.get("conv_dims", [-1])) == 1
    )


def share_test_settings(predictors: ListConfig) -> None:
    """Detectron2 reads these from the last stage only. Here all stages refer to the first."""
    last = plain(predictors[-1])
    for name, default in zip(TEST_SETTINGS, (0.0, 0.5, 100), strict=True):
        predictors[0][name] = last.get(name, default)
        for k in range(1, len(predictors)):
            predictors[k][name] = f"${{..0.{name}}}"


def _spell_out_shapes(node: DictConfig | ListConfig) -> None:
    """A bare `ShapeSpec` is saved differently by Detectron2 0.6 and main; a lazy call is not."""
    for key in list(node) if isinstance(node, DictConfig) else range(len(node)):
        if OmegaConf.is_interpolation(node, key):
            continue
        child = node[key]
        fields = ("channels", "height", "width", "stride")
        if isinstance(child, ShapeSpec) or (
            OmegaConf.is_dict(child) and OmegaConf.get_type(child) is ShapeSpec
        ):
            shape = {name: getattr(child, name) for name in fields}
            node[key] = None  # drops the dataclass type that main's nodes carry
            node[key] = L(ShapeSpec)(**shape)
        elif OmegaConf.is_config(child):
            _spell_out_shapes(child)
