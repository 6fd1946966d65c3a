"""Plain, IoU-guided and soft NMS over one image's candidates."""

from dataclasses import dataclass

from detectron2.structures import Instances
from torch import Tensor

from ...ops import guided_nms, nms, soft_nms

DECAYS = ("hard", "linear", "gaussian")


@dataclass(kw_only=True)
class Suppression:
    """Removes duplicates within each class. The defaults give Detectron2's NMS.

    Args:
        guided: picks by predicted IoU (IoU-Net, Algorithm 1).
        decay: "hard" removes a pick's neighbours; "linear" and "gaussian" are Soft-NMS, with
            `sigma` and `min_score`.
    """

    guided: bool = False
    decay: str = "hard"
    sigma: float = 0.5
    min_score: float = 0.001

    def __post_init__(self) -> None:
        if self.decay not in DECAYS or self.sigma <= 0:
            raise ValueError(f"decay must be one of {DECAYS} and sigma positive: {self}")

    def __call__(self, candidates: Instances, nms_thresh: float, topk: int) -> Instances:
        """One image's survivors by falling score: all of them if `topk` is negative."""
        return rescored(candidates, *self.pick(candidates, nms_thresh, topk))

    def pick(self, candidates: Instances, nms_thresh: float, topk: int) -> tuple[Tensor, Tensor]:
        """The survivors' rows and scores."""
        boxes, classes = candidates.pred_boxes.tensor, candidates.pred_classes
        scores = candidates.scores
        ious = candidates.pred_ious if self.guided else None
        limit = None if topk < 0 else topk
        if self.decay != "hard":
            return soft_nms(
                boxes,
                scores,
                classes,
                nms_thresh,
                decay=self.decay,
                sigma=self.sigma,
                min_score=self.min_score,
                ious=ious,
                limit=limit,
            )
        if ious is not None:
            return guided_nms(boxes, scores, ious, classes, nms_thresh, limit)
        keep = nms(boxes, scores, classes, nms_thresh, limit)
        return keep, scores[keep]


def rescored(candidates: Instances, rows: Tensor, scores: Tensor) -> Instances:
    survivors = candidates[rows]
    survivors.scores = scores
    return survivors
