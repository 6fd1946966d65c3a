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
    """Each detection's outcome, as [detections, size ranges, thresholds].

    `ignored` is [objects, size ranges], and `crowds` is [objects]. Detections choose in order of
    score. Those of equal rank never want the same object, so they all choose in one step.
    """
    outcomes = np.full((num_detections, ignored.shape[1], len(thresholds)), MISS, np.int8)
    if not len(pairs):
        return outcomes
    taken = np.zeros((*ignored.shape, len(thresholds)), bool)
    # Later is better among a detection's pairs. Of equal IoUs, COCO takes the last object's.
    pairs = pairs[np.lexsort([pairs[key] for key in ("object", "iou", "detection", "rank")])]
    for step in np.split(pairs, np.flatnonzero(np.diff(pairs["rank"])) + 1):
        objects, count = step["object"], len(step)
        available = ~taken[objects] & (step["iou"][:, None, None] >= thresholds)
        # An object that counts beats any ignored one.
        priority = (np.arange(count)[:, None] + count * ~ignored[objects]).astype(np.int32)
        detections, starts = np.unique(step["detection"], return_index=True)
        best = np.maximum.reduceat(np.where(available, priority[..., None], -1), starts)
        row, size, threshold = np.nonzero(best >= 0)
        chosen = objects[best[row, size, threshold] % count]
        outcomes[detections[row], size, threshold] = np.where(ignored[chosen, size], IGNORED, HIT)
        taken[chosen, size, threshold] = ~crowds[chosen]  # a crowd can be matched again
    return outcomes
