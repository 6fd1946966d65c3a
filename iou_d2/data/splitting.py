"""Draws validation images and folds, so that nothing like them is trained on."""

import hashlib
import os
from collections import Counter

from .dataset import Dataset
from .grouping import Group, Grouping
from .sides import Sides, image_key

# A group is held out with this chance, by its name alone, so it keeps its side as the data grows.
_VAL_SHARE = 0.15
# Only where chance gives a share outside these bounds, as it may with few groups, do others count.
_LEAST_SHARE, _MOST_SHARE = 0.07, 0.3
_MAX_VAL_IMAGES = 1000
# Of fewer, training can spare none.
_FEWEST_IMAGES = 4


def hold_out(dataset: Dataset, seed: int, earlier: Sides, fixed: set[str]) -> set[str]:
    """The names of the validation images.

    Args:
        earlier: the sides that images keep, and pass on to new images that are like them.
        fixed: the names of an earlier draw. Then no others are drawn.
    """
    records = [record for record in dataset.records if record.get("labelled", True)]
    names = [str(record["name"]) for record in records]
    fixed = fixed or set(names) & earlier.val_names
    keys = [image_key(record) for record in records] if earlier.train else []
    trained = {position for position, key in enumerate(keys) if key in earlier.train}
    if fixed:
        held = {position for position, name in enumerate(names) if name in fixed}
    else:
        held = {position for position, key in enumerate(keys) if key in earlier.val}
    has_new_images = bool(keys) and len(trained | held) < len(records)
    if len(records) < _FEWEST_IMAGES or (fixed and not has_new_images):
        return {names[position] for position in held}

    grouping = Grouping(records)
    groups = grouping.groups(_VAL_SHARE)
    for group in groups:
        if held.intersection(group):
            held |= set(group) - trained
    if not fixed:
        held = _drawn(grouping, groups, held, trained, seed)
    if not held and not fixed:  # every group is needed for training as a whole
        held = _drawn(grouping, grouping.groups(_VAL_SHARE, cut_all=True), held, trained, seed)
    return {names[position] for position in held}


def _drawn(
    grouping: Grouping, groups: list[Group], held: set[int], trained: set[int], seed: int
) -> set[int]:
    records, held = grouping.records, set(held)
    count = len(records)
    least, most = round(_LEAST_SHARE * count), min(round(_MOST_SHARE * count), _MAX_VAL_IMAGES)
    least = min(max(least, 1), most)
    totals = grouping.class_counts(range(count))
    taken: Counter[int] = grouping.class_counts(held)
    free = [group for group in groups if held.isdisjoint(group) and trained.isdisjoint(group)]
    for lot, group in sorted((_lot(seed, records[group[0]]["name"]), group) for group in free):
        counts = grouping.class_counts(group)
        is_wanted = lot < _VAL_SHARE or len(held) < least or (bool(counts) and not taken)
        # Training keeps at least half of each class's objects.
        is_spare = all(2 * (taken[label] + counts[label]) <= totals[label] for label in counts)
        has_room = len(held) + len(group) <= most or (not taken and 2 * len(group) <= count)
        if is_wanted and is_spare and has_room:
            held.update(group)
            taken += counts
    return held


def _lot(seed: int, name: object) -> float:
    """From 0 to 1, and the same on every machine."""
    return int.from_bytes(hashlib.sha256(os.fsencode(f"{seed} {name}")).digest()[:8]) / 2**64


def folds(dataset: Dataset, count: int) -> list[list[dict]]:
    """Up to `count` parts of about one size, with copies and the frames of a clip in the same."""
    groups = Grouping(dataset.records).groups(1 / count)
    parts: list[list[dict]] = [[] for _ in range(count)]
    for group in sorted(
        groups, key=lambda group: (-len(group), _lot(0, dataset[group[0]]["name"]))
    ):
        min(parts, key=len).extend(dataset[position] for position in group)
    return [part for part in parts if part]
