"""Model parts. With every slot empty, each model equals Detectron2's.

Saved configs refer to these names, so they stay importable from here.
"""

from .balanced_fpn import BalancedFPN, BalancePyramid
from .box_stage import IntegralOutputLayers
from .inference import Suppression
from .iou_branch import IoUBranch, IoUHead
from .jitter import BoxJitter
from .losses import BalancedL1, BoxLoss, ScoreWeightedRegression
from .poolers import PyramidPooler
from .ranking import IoURankWeights, ScoreRankWeights
from .rcnn import IoURCNN
from .refinement import GradientAscent
from .retinanet import IoURetinaNet, NormedRetinaNetHead
from .roi_heads import StagedROIHeads
from .rpn import SparseRPN
from .sampling import HighestLoss, IoUBins, PerInstance, Sampler
from .voting import BoxVoting

__all__ = [
    "BalancePyramid",
    "BalancedFPN",
    "BalancedL1",
    "BoxJitter",
    "BoxLoss",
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
    "Sampler",
    "ScoreRankWeights",
    "ScoreWeightedRegression",
    "SparseRPN",
    "StagedROIHeads",
    "Suppression",
]
