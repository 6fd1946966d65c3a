"""Gives a config's stock classes, and users' subclasses of them, the slots that methods fill."""

from detectron2.config import LazyCall as L
from detectron2.data import DatasetMapper
from detectron2.modeling import GeneralizedRCNN, RetinaNet, StandardROIHeads
from detectron2.modeling.proposal_generator import RPN
from detectron2.modeling.roi_heads import CascadeROIHeads
from omegaconf import DictConfig, ListConfig, OmegaConf

from .. import modeling as m
from ..data import ImageMapper
from ..errors import UserError
from ..lazy import calls, name_of, plain, slots_of, target_of
from ..modeling.roi_heads.staged import TEST_SETTINGS
from ..modeling.subclasses import overridden

_OURS: dict[type, type] = {
    GeneralizedRCNN: m.IoURCNN,
    RetinaNet: m.IoURetinaNet,
    StandardROIHeads: m.StagedROIHeads,
}


def adopt_model(model: DictConfig) -> None:
    """Swaps ours in for Detectron2's own classes, with the same weights and results."""
    if not any(calls(model, kind) for kind in (GeneralizedRCNN, RetinaNet, m.BoxRefiner)):
        raise UserError(f"model is {name_of(model)}, but must be a GeneralizedRCNN or a RetinaNet")
    heads = slots_of(model)
    if target_of(heads) is CascadeROIHeads:
        share_test_settings(heads.box_predictors)
    swaps = _OURS | {CascadeROIHeads: m.StagedROIHeads, RPN: m.SparseRPN}
    for node in filter(None, [model, heads, model.get("proposal_generator")]):
        if target_of(node) in swaps:
            node._target_ = swaps[target_of(node)]
    if calls(heads, m.StagedROIHeads) or calls(heads, m.IoURetinaNet):
        heads.setdefault("suppression", L(m.Suppression)(guided=False, decay="hard", sigma=0.5))
    model.setdefault("input_format", "BGR")


def with_our_slots(node: DictConfig) -> DictConfig:
    """The model or its ROI heads, able to take our arguments, or else refused by name."""
    for stock, ours in _OURS.items():
        if calls(node, ours):
            return node
        if calls(node, stock):
            own = target_of(node)
            if clashes := overridden(own, stock, *ours.BYPASSED):  # type: ignore[attr-defined]
                raise UserError(
                    f"it cannot work with {own.__name__}, which has its own `{clashes[0]}`"
                )
            node._target_ = L(m.with_slots)(own=own, ours=f"iou_d2.modeling.{ours.__name__}")
            return node
    raise UserError(f"it cannot work with {name_of(node)}")


def slots(cfg: DictConfig) -> DictConfig:
    return with_our_slots(slots_of(cfg.model))


def fill(node: DictConfig, key: str, value: DictConfig) -> DictConfig:
    """Sets a slot unless it is set, so that earlier settings in it stay."""
    if node.get(key) is None:
        node[key] = value
    return node[key]


def share_test_settings(predictors: ListConfig) -> None:
    """Detectron2 reads these from the last stage only. Here all stages refer to the first."""
    last = {name: plain(predictors[-1].get(name)) for name in TEST_SETTINGS}
    for name, default in zip(TEST_SETTINGS, (0.0, 0.5, 100), strict=True):
        predictors[0][name] = default if last[name] is None else last[name]
        for k in range(1, len(predictors)):
            predictors[k][name] = f"${{..0.{name}}}"


def use_our_mappers(cfg: DictConfig, **settings: bool) -> None:
    """`ImageMapper` for Detectron2's `DatasetMapper`. A user's own mapper stays as it is."""
    for split in ("train", "test"):
        mapper = OmegaConf.select(cfg, f"dataloader.{split}.mapper")
        if target_of(mapper) is DatasetMapper:
            mapper._target_ = ImageMapper
        if target_of(mapper) is ImageMapper:
            for key, value in settings.items():
                mapper.setdefault(key, value)
