"""The model that Detectron2 alone would build for one of our Faster R-CNN configs."""

from copy import deepcopy

from detectron2.config import instantiate
from detectron2.modeling import GeneralizedRCNN, StandardROIHeads
from detectron2.modeling.poolers import ROIPooler
from detectron2.modeling.proposal_generator import RPN
from omegaconf import DictConfig
from torch import nn


def stock_model(cfg: DictConfig) -> nn.Module:
    model = deepcopy(cfg).model
    model._target_ = GeneralizedRCNN
    for key in ("freeze_detector", "zoom"):
        model.pop(key, None)
    model.proposal_generator._target_ = RPN
    model.roi_heads._target_ = StandardROIHeads
    model.roi_heads.box_pooler.update(_target_=ROIPooler, pooler_type="ROIAlignV2")
    for slot in ("iou_branch", "suppression", "voting", "refiner"):
        model.roi_heads.pop(slot, None)
    return instantiate(model)
