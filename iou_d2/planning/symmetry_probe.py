"""What a mirror or a turn does to each class, measured on the pixels of its objects.

A linear classifier learns from a pretrained network's features of plain crops, and is then shown
turned crops from other images. A second one tries to tell turned crops from plain ones at all.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..data.dataset import Dataset
from ..data.images import read_image
from ..data.loaders import attempt, prefetched_records
from ..data.mapper import as_planes, boxes_of
from ..data.symmetries import NAMES, Turn
from ..ops import prroi_pool

# These bound the time, whatever the data's size.
_MAX_CROPS, _CROPS_A_CLASS, _MAX_PIXELS = 1200, (15, 300), 1.5e9
_CROP_SIZE = 96
_CROP_SIDES = 1.4  # a crop is a square of so many of its object's longer sides
_GRID = 3  # features are pooled to so many cells a side, which keeps the sides apart
_FOLDS, _RIDGE = 4, 0.3
_LEAST_CROPS = 24  # fewer say nothing


class Effect(NamedTuple):
    """For R crops, each judged by classifiers that never saw its image."""

    classes: np.ndarray  # [R]
    plain_guesses: np.ndarray  # [R]: the class that each crop is taken for
    turned_guesses: np.ndarray  # [R]: and the same once it is turned
    noticed: np.ndarray  # [R]: of the plain and the turned crop, the share that is told as such


@torch.no_grad()
def probe(
    dataset: Dataset, network: Callable[[Tensor], Tensor], input_format: str
) -> dict[str, Effect] | None:
    """`network` takes [R, 3, H, W] from 0 to 255 to a feature map. None if there is too little."""
    crops, classes, folds = _crops(dataset, input_format)
    if len(crops) < _LEAST_CROPS or len(folds.unique()) < _FOLDS:
        return None

    def features(turn: Turn) -> Tensor:
        turned = turn.image(crops.permute(2, 3, 0, 1).numpy()).transpose(2, 3, 0, 1)
        maps = (network(chunk) for chunk in torch.from_numpy(turned.copy()).split(32))
        return torch.cat([F.adaptive_avg_pool2d(part, _GRID).flatten(1).cpu() for part in maps])

    plain = features(Turn())
    mean, deviation = plain.mean(0), plain.std(0) + 1e-6
    plain, targets = F.normalize((plain - mean) / deviation), F.one_hot(classes).float()
    plain_scores = _cross_fitted(plain, targets, folds, plain)
    effects = {}
    for name in NAMES:
        turned = F.normalize((features(Turn(**{name: True})) - mean) / deviation)
        turned_scores = _cross_fitted(plain, targets, folds, turned)
        both = torch.cat([plain, turned])
        both, signs = both - both.mean(0), torch.tensor([-1.0, 1]).repeat_interleave(len(plain))
        told = _cross_fitted(both, signs[:, None], folds.repeat(2), both)
        noticed = (told[:, 0] * signs > 0).view(2, -1).float().mean(0)
        columns = classes, plain_scores.argmax(1), turned_scores.argmax(1), noticed
        effects[name] = Effect(*(column.numpy() for column in columns))
    return effects


def _cross_fitted(features: Tensor, targets: Tensor, folds: Tensor, asked: Tensor) -> Tensor:
    """Ridge regression's answer for each row of `asked`, learnt from the other folds."""
    answers = torch.zeros_like(targets)
    for fold in folds.unique():
        known = features[folds != fold]
        gram = known @ known.T + _RIDGE * torch.eye(len(known))
        weights = known.T @ torch.linalg.solve(gram, targets[folds != fold])
        answers[folds == fold] = asked[folds == fold] @ weights
    return answers


def _crops(dataset: Dataset, input_format: str) -> tuple[Tensor, Tensor, Tensor]:
    """[R, 3, side, side], and each one's class and fold."""

    def cut(record: dict) -> tuple[Tensor, Tensor]:
        image = as_planes(read_image(record["file_name"], record.get("white_levels")), input_format)
        objects = boxes_of(record["annotations"], image.shape[1:])
        boxes, centres = objects.gt_boxes.tensor, objects.gt_boxes.get_centers()
        half = _CROP_SIDES / 2 * (boxes[:, 2:] - boxes[:, :2]).amax(1, keepdim=True)
        squares = torch.cat([centres - half, centres + half], 1)
        return prroi_pool(image[None], [squares], _CROP_SIZE), objects.gt_classes

    # Training itself names an image that cannot be read.
    results = prefetched_records(lambda record: attempt(cut, record), _sample(dataset))
    parts = [part for part in results if isinstance(part, tuple)]
    if not parts:
        return torch.zeros(0), torch.zeros(0), torch.zeros(0)
    crops, classes = zip(*parts, strict=True)
    folds = [torch.full_like(labels, k % _FOLDS) for k, labels in enumerate(classes)]
    return torch.cat(crops), torch.cat(classes), torch.cat(folds)


def _sample(dataset: Dataset) -> list[dict]:
    """Records that keep only some objects: as many of each class, from many images."""
    rng, counts = np.random.default_rng(0), dataset.class_counts()
    quota = int(np.clip(_MAX_CROPS // len(counts), *_CROPS_A_CLASS))
    wanted = {label for label, _ in counts.most_common(_MAX_CROPS // quota)}
    in_one_image = max(2, -(-2 * quota // len(dataset)))
    taken: Counter[int] = Counter()
    sample, pixels = [], 0
    for index in rng.permutation(len(dataset)).tolist():
        record = dataset[index]
        by_class: dict[int, list[dict]] = defaultdict(list)
        for k in rng.permutation(len(record["annotations"])):
            item = record["annotations"][k]
            label = item["category_id"]
            has_room = taken[label] < quota and len(by_class[label]) < in_one_image
            if has_room and label in wanted and not item["iscrowd"]:
                by_class[label].append(item)
                taken[label] += 1
        if chosen := [item for items in by_class.values() for item in items]:
            sample.append(record | {"annotations": chosen})
            pixels += record["height"] * record["width"]
        if pixels > _MAX_PIXELS and len(sample) >= _FOLDS:
            break
    return sample
