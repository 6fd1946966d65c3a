"""New scores for boxes that have been moved."""

from dataclasses import dataclass

from detectron2.structures import Instances
from torch import Tensor

from ...ops import nms

# A box with this predicted IoU and this class probability keeps its odds.
_NEUTRAL_IOU, _NEUTRAL_PROB = 0.6, 0.2
# However sure zoom is that a box shows nothing, the detector may be right.
_BENEFIT_OF_DOUBT = 0.1
# A score of 0 would lose its rank among the others.
_LEAST_IOU = 0.01


@dataclass(kw_only=True)
class Rescoring:
    """Weighs each score by the predicted IoU and the class probability, where those are reliable.

    Most of the weight goes on the score's odds. Multiplying the score itself would wipe out the
    order among a confident detector's scores, which all lie near 1.

    Args:
        odds_power, score_power: of the predicted IoU, on the odds and on the score.
        class_power: of the class probability, on the odds.
        duplicate_iou: of boxes that end up overlapping more than this, the best stays.
        neighbour_iou, neighbour_weight: a box that overlaps a better one more than this may show
            the same object or the next one, so it stays, with its score times this weight.
    """

    odds_power: float = 4.0
    score_power: float = 0.1
    class_power: float = 1.0
    duplicate_iou: float = 0.8
    neighbour_iou: float = 0.5
    neighbour_weight: float = 0.3

    def __call__(self, moved: Instances, scores: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
        """The rows of `moved` that are no duplicates, by falling new score, and those scores."""
        boxes, ious = moved.pred_boxes.tensor, moved.pred_ious.clamp(min=_LEAST_IOU)
        evidence = (ious / _NEUTRAL_IOU) ** self.odds_power
        if moved.has("class_probs"):  # an IoU head has none
            belief = (moved.class_probs + _BENEFIT_OF_DOUBT) / (_NEUTRAL_PROB + _BENEFIT_OF_DOUBT)
            evidence = evidence * belief**self.class_power
        weighed = scores * evidence**moved.reliability
        scores = weighed / (weighed + (1 - scores)) * ious ** (self.score_power * moved.reliability)
        clear = nms(boxes, scores, classes, self.neighbour_iou)
        scores = (self.neighbour_weight * scores).scatter(0, clear, scores[clear])
        keep = nms(boxes, scores, classes, self.duplicate_iou)
        return keep, scores[keep]
