"""Objects that have no label, and labels of the wrong class."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from detectron2.structures import Boxes, Instances, pairwise_ioa, pairwise_iou

from ...data.box_files import Entry
from ..refined_boxes import Move, corners, place_of, sized

# From this belief a suspect is listed, and from the second a wrong class is counted as likely.
_LISTED, LIKELY = 0.1, 0.5
# A label speaks for a detection of any class that overlaps it this much, or that lies inside it and
# is of its class. A loose label still has about this IoU.
_LABELLED_IOU, _INSIDE = 0.35, 0.8
_SAME_OBJECT = 0.5
# So much evidence counts for any label, or an object that the model does not recognise at all could
# seem surely of another class.
_DOUBT = 0.3


class Suspect(NamedTuple):
    """An object that the model takes for a `proposed` one. It has no `entry` if it is missing."""

    image: Path
    box: list[float]  # x1, y1, x2, y2
    proposed: str
    belief: float
    entry: Entry | None = None

    def row(self, rank: int) -> dict:
        proposal = {"proposed_class": self.proposed, "belief": round(self.belief, 4)}
        place = place_of(self.image, self.entry) | {"bbox": sized(self.box)}
        return {"rank": rank} | place | proposal


def missing_objects(
    image: Path, found: Instances, entries: list[Entry], class_names: Sequence[str]
) -> list[Suspect]:
    """`found` is on the CPU, by falling score. `entries` are all of the image's, crowds too."""
    found = found[found.scores >= _LISTED]
    labels = Boxes(torch.from_numpy(corners(entries)))
    names = np.array(class_names, object)[found.pred_classes.numpy()]
    same_class = torch.from_numpy(
        np.equal.outer(np.array([x.name for x in entries], object), names)
    )
    is_labelled = pairwise_iou(labels, found.pred_boxes) >= _LABELLED_IOU
    is_labelled |= same_class & (pairwise_ioa(labels, found.pred_boxes) >= _INSIDE)
    is_repeat = pairwise_iou(found.pred_boxes, found.pred_boxes).triu(1) >= _SAME_OBJECT
    rows = (~(is_labelled.any(0) | is_repeat.any(0))).nonzero()[:, 0].tolist()
    boxes, scores = found.pred_boxes.tensor.tolist(), found.scores.tolist()
    return [Suspect(image, boxes[k], names[k], scores[k]) for k in rows]


def wrong_classes(
    moves: list[Move], found: Instances | None, class_names: Sequence[str]
) -> list[Suspect]:
    """For the judged boxes of one image. Zoom and any detector each have half a say."""
    suspects = []
    for move in moves:
        assert move.class_probs is not None
        evidence = move.class_probs[:-1].clone()
        if found is not None:
            overlaps = pairwise_iou(Boxes(torch.tensor([move.before])), found.pred_boxes)[0]
            near = found[overlaps >= _SAME_OBJECT]
            best = torch.zeros_like(evidence).scatter_reduce(
                0, near.pred_classes, near.scores, "amax"
            )
            evidence = (evidence + best) / 2
        own, evidence[move.label] = float(evidence[move.label]), 0
        rival = int(evidence.argmax())
        belief = float(evidence[rival]) / (float(evidence[rival]) + own + _DOUBT)
        if belief >= _LISTED and evidence[rival] > own:
            suspects.append(
                Suspect(move.image, move.before, class_names[rival], belief, move.entry)
            )
    return suspects
