"""COCO's greedy matching of detections to objects, for all images and classes at once."""

import numpy as np

# What a detection counts as. It is ignored if it matches an ignored object.
MISS, HIT, IGNORED = range(3)

# A detection and an object of one class in one image. `rank` is the detection's place by score
# among those of that class and image.
PAIR = np.dtype([("rank", "i4"), ("detection", "i4"), ("object", "i4"), ("iou", "f8")])


def match(
    pairs: np.ndarray,
    num_detections: int,
    thresholds: np.ndarray,
    ignored: np.ndarray,
    crowds: np.ndarray,
) -> np.ndarray:
    """Each detection's outcome, as [detections, thresholds].

    `ignored` and `crowds` have a flag for each object. Detections choose in order of score. Those
    of equal rank never want the same object, so they all choose in one step.
    """
    outcomes = np.full((num_detections, len(thresholds)), MISS, np.int8)
    if not len(pairs):
        return outcomes
    taken = np.zeros((len(ignored), len(thresholds)), bool)
    # A detection prefers its later pairs: objects that count, then higher IoUs, then the last.
    counts = ~ignored[pairs["object"]]
    pairs = pairs[
        np.lexsort([pairs["object"], pairs["iou"], counts, pairs["detection"], pairs["rank"]])
    ]
    for step in np.split(pairs, np.flatnonzero(np.diff(pairs["rank"])) + 1):
        available = ~taken[step["object"]] & (step["iou"][:, None] >= thresholds)
        detections, starts = np.unique(step["detection"], return_index=True)
        best = np.maximum.reduceat(np.where(available, np.arange(len(step))[:, None], -1), starts)
        row, threshold = np.nonzero(best >= 0)
        chosen = step["object"][best[row, threshold]]
        outcomes[detections[row], threshold] = np.where(ignored[chosen], IGNORED, HIT)
        taken[chosen, threshold] = ~crowds[chosen]  # a crowd can be matched again
    return outcomes
