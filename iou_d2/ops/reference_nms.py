"""NMS in plain PyTorch, wherever there is no compiled kernel."""

from functools import partial

import torch
import torchvision
from torch import Tensor
from torch.nn import functional as F

from .exported import greedy_nms, repeat_while
from .tensors import in_chunks, iou, widest_float

# Removed boxes are compared with the kept ones in chunks of this many, which bounds the memory.
_CHUNK = 1024
# An IoU that torchvision found above the threshold may round to this much less here.
_IOU_ROUNDING = 1e-6
_LOWEST_KEY = -100.0  # a logit below this is a probability of 0 in float32, or nearly
_NO_LIMIT = torch.iinfo(torch.int32).max


def reference_nms(
    boxes: Tensor, keys: Tensor, groups: Tensor, threshold: float, limit: int | None = None
) -> Tensor:
    """The kept indices by falling key. On a GPU, memory is quadratic in the boxes."""
    keys = keys.masked_fill(keys.isnan(), -torch.inf)
    # Groups are moved apart, which takes digits from the coordinates.
    apart = boxes.to(widest_float(boxes.device))
    apart = apart.where(apart.abs().sum(1, keepdim=True) < torch.inf, 0)
    reach = F.pad(apart.abs().flatten(), (0, 1)).max()
    apart = apart + groups[:, None] * (2 * reach + 1)
    if torch.compiler.is_exporting():
        limit = _NO_LIMIT if limit is None else limit
        return greedy_nms(apart, _made_positive(keys), threshold, limit)
    # Distinct scores leave torchvision no tie to break.
    order = keys.argsort(descending=True, stable=True)
    ranks = torch.ones_like(apart[:, 0]).cumsum(0)
    return order[torchvision.ops.nms(apart[order], 1 / ranks, threshold)[:limit]]


def _made_positive(keys: Tensor) -> Tensor:
    """In the same order. OpenCV's NMS drops all other boxes, such as an RPN's doubtful ones."""
    keys = keys.clamp(min=_LOWEST_KEY)
    lowest = F.pad(keys, (0, 1), value=1).min()
    return keys.where(lowest > 0, keys + (1 - lowest))


def reference_nms_leaders(boxes: Tensor, keys: Tensor, groups: Tensor, threshold: float) -> Tensor:
    """A removed box belongs to the first kept box of its group that overlaps it."""
    kept = reference_nms(boxes, keys, groups, threshold)
    leaders = []
    for rows in in_chunks(torch.arange(boxes.shape[0], device=boxes.device), _CHUNK):
        # Capped just above the threshold, so that rounding cannot leave a box without a leader.
        claims = iou(boxes[rows][:, None], boxes[kept]).clamp(max=threshold + _IOU_ROUNDING)
        claims = claims.where((groups[rows][:, None] == groups[kept]) & (claims > 0), -1)
        # The spare column gives `argmax` something to look at when there are no boxes.
        leaders.append(kept[F.pad(claims, (0, 1), value=-2).argmax(1)])
    return torch.cat(leaders).scatter(0, kept, kept)


def reference_soft_nms(
    boxes: Tensor,
    scores: Tensor,
    guide: Tensor | None,
    groups: Tensor,
    threshold: float,
    gaussian: bool,
    sigma: float,
    min_score: float,
) -> Tensor:
    """Each box's final score, or -inf if it is dropped. One pick a round: too slow for a GPU."""
    rows = torch.arange(scores.shape[0], device=scores.device)

    def any_left(waiting: Tensor, _: Tensor) -> Tensor:
        return (waiting > -torch.inf).float().sum() > 0

    def pick_one(waiting: Tensor, final: Tensor) -> tuple[Tensor, Tensor]:
        """Both are [N] scores, and -inf for the boxes that are not among them."""
        alive = waiting > -torch.inf
        best = partial(torch.argmax, dim=0, keepdim=True)
        pick = best(waiting if guide is None else guide.where(alive, -torch.inf))
        picked = rows == pick
        overlap = iou(boxes[pick], boxes)
        overlap = overlap.where((groups == groups[pick]) & (overlap > 0), 0)
        if guide is not None:
            own = waiting[pick]
            donors = ((overlap > threshold) & (waiting > own)) | picked
            donor = best(waiting.where(donors, -torch.inf))
            waiting = torch.where(picked, waiting[donor], torch.where(rows == donor, own, waiting))
        if gaussian:
            lowered = waiting * (-overlap * overlap / sigma).exp()
        else:
            lowered = waiting * (1 - overlap.where(overlap >= threshold, 0))
        stays = alive & ~picked & (lowered >= min_score)
        return lowered.where(stays, -torch.inf), waiting.where(picked, final)

    state = scores.where(scores >= min_score, -torch.inf), torch.full_like(scores, -torch.inf)
    return repeat_while(any_left, pick_one, state)[1]
