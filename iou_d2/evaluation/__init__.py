"""Running a model over a data set, and scoring it."""

from .evaluator import CocoScorer
from .recovery import LooseningMapper, RecoveryScorer

__all__ = ["CocoScorer", "LooseningMapper", "RecoveryScorer"]
