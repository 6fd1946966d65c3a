"""Slow, literal versions of the methods. They share no code with the product."""

import math
from itertools import pairwise, product

import torch


def iou(a, b):
    width = max(0, min(a[2], b[2]) - max(a[0], b[0]))
    height = max(0, min(a[3], b[3]) - max(a[1], b[1]))
    union = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - width * height
    return width * height / union if union > 0 else 0


def prroi_pool(features, rois, size, scale, aligned):
    """Cuts each bin at the grid lines. On each piece, the centre value is the mean."""

    def pieces(low, high, bins, index):
        start, end = (low + (high - low) * k / bins for k in (index, index + 1))
        cuts = [start, *range(math.floor(start) + 1, math.ceil(end)), end]
        return [((a + b) / 2, (b - a) / (end - start)) for a, b in pairwise(cuts)]

    def interpolate(cells, y, x):
        corners = product([math.floor(y), math.floor(y) + 1], [math.floor(x), math.floor(x) + 1])
        return sum(
            cells[:, j, i] * (1 - abs(y - j)) * (1 - abs(x - i))
            for j, i in corners
            if 0 <= j < cells.shape[1] and 0 <= i < cells.shape[2]
        )

    output = torch.zeros(len(rois), features.shape[1], *size, dtype=torch.float64)
    for r, (image, *box) in enumerate(rois.tolist()):
        x1, y1, x2, y2 = (value * scale - 0.5 * aligned for value in box)
        for row, column in product(*map(range, size)):
            grid = product(pieces(y1, y2, size[0], row), pieces(x1, x2, size[1], column))
            for (y, height), (x, width) in grid:
                output[r, :, row, column] += (
                    height * width * interpolate(features[int(image)], y, x)
                )
    return output


def guided_nms(boxes, scores, ious, classes, threshold):
    """Algorithm 1: [(index, score, the indices it removed)] by falling score."""
    left, kept = list(range(len(boxes))), []
    while left:
        best = max(left, key=lambda i: ious[i])
        removed = [
            i
            for i in left
            if i == best or (classes[i] == classes[best] and iou(boxes[i], boxes[best]) > threshold)
        ]
        kept.append((best, max(scores[i] for i in removed), removed))
        left = [i for i in left if i not in removed]
    return sorted(kept, key=lambda item: -item[1])


def guided_soft_nms(boxes, scores, ious, threshold, min_score):
    """Linear decay in one class: {index: score}."""
    left, kept = dict(enumerate(scores)), {}
    while left := {i: score for i, score in left.items() if score >= min_score}:
        pick = max(left, key=lambda i: ious[i])
        overlap = {i: iou(boxes[i], boxes[pick]) for i in left}
        donor = max((i for i in left if overlap[i] > threshold), key=left.get)
        left[pick], left[donor] = left[donor], left[pick]
        kept[pick] = left.pop(pick)
        left = {i: s * (1 - overlap[i] if overlap[i] >= threshold else 1) for i, s in left.items()}
    return kept


def ascend(objective, box, steps, step_size, min_gain, max_drop):
    """Algorithm 2 for one box: (box, predicted IoU, steps taken)."""
    taken = 0
    while taken < steps:
        box = box.detach().requires_grad_()
        before = objective(box)
        (gradient,) = torch.autograd.grad(before, box)
        width, height = (box[2:] - box[:2]).tolist()
        box = box + step_size * gradient * torch.tensor([width, height, width, height])
        taken += 1
        gain = (objective(box) - before).item()
        if abs(gain) < min_gain or gain < -max_drop:
            break
    return box.detach(), objective(box).item(), taken
