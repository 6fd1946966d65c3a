"""Model parts. With every slot empty, each model equals Detectron2's.

Saved configs refer to these names, so they stay importable from here.
"""

from .backbone.balance import BalancedFPN, BalancePyramid, with_balance
from .backbone.timm import TimmBackbone
from .iou.ascent import GradientAscent
from .iou.branch import IoUBranch, IoUHead
from .iou.jitter import BoxJitter
from .iou.suppression import Suppression
from .iou.voting import BoxVoting
from .meta_arch.box_refiner import BoxRefiner
from .meta_arch.rcnn import IoURCNN
from .meta_arch.retinanet import IoURetinaNet, NormedRetinaNetHead
from .poolers import PyramidPooler
from .proposal_generator.rpn import SparseRPN
from .roi_heads.box_stage import IntegralOutputLayers
from .roi_heads.staged import StagedROIHeads
from .sampling.losses import BalancedL1, BoxLoss, ScoreWeightedRegression
from .sampling.ranking import IoURankWeights, ScoreRankWeights
from .sampling.samplers import HighestLoss, IoUBins, PerInstance, Sampler
from .subclasses import with_slots
from .zoom.jitter import ZoomJitter
from .zoom.network import ZoomNetwork
from .zoom.rescoring import Rescoring
from .zoom.zoom import Zoom

__all__ = [
    "BalancePyramid",
    "BalancedFPN",
    "BalancedL1",
    "BoxJitter",
    "BoxLoss",
    "BoxRefiner",
    "BoxVoting",
    "GradientAscent",
    "HighestLoss",
    "IntegralOutputLayers",
    "IoUBins",
    "IoUBranch",
    "IoUHead",
    "IoURCNN",
    "IoURankWeights",
    "IoURetinaNet",
    "NormedRetinaNetHead",
    "PerInstance",
    "PyramidPooler",
    "Rescoring",
    "Sampler",
    "ScoreRankWeights",
    "ScoreWeightedRegression",
    "SparseRPN",
    "StagedROIHeads",
    "Suppression",
    "TimmBackbone",
    "Zoom",
    "ZoomJitter",
    "ZoomNetwork",
    "with_balance",
    "with_slots",
]
