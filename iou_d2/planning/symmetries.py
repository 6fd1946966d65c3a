"""Which mirrors and turns a training uses, and which classes they swap."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from omegaconf import DictConfig, OmegaConf

from ..data.dataset import class_names
from ..data.symmetries import NAMES, RandomSymmetry
from ..errors import UserError
from ..lazy import calls, plain
from .choices import Choice
from .measurements import Measurements
from .symmetry_probe import Effect

_CALL = {"_target_": "iou_d2.data.Symmetries"}
_WORDS = {"mirror": "Mirrors", "upside_down": "Upside-down images", "quarter_turn": "Quarter turns"}
# A transform is used if the probe notices it less often than this, where chance is a half. A mirror
# is the custom for photographs, so it goes only if it is plain to see, as on text.
_MAX_NOTICED = {"mirror": 0.72, "upside_down": 0.65, "quarter_turn": 0.65}
_LEAST_CROPS = 10  # to judge a class by
# A class is lost if fewer than this share of the crops that were recognised still are.
_KEPT = 0.5
_SURE = 3  # standard deviations, since many classes are each tested


def symmetry_users(cfg: DictConfig) -> list[str]:
    """The keys that take the symmetries."""
    steps = OmegaConf.select(cfg, "dataloader.train.mapper.augmentations") or []
    keys = [
        f"dataloader.train.mapper.augmentations.{k}.symmetries"
        for k, step in enumerate(steps)
        if calls(step, RandomSymmetry)
    ]
    if OmegaConf.select(cfg, "model.zoom.lessons"):
        keys.append("model.zoom.lessons.symmetries")
    return keys


def choose_symmetries(cfg: DictConfig, data: Measurements) -> Iterator[Choice]:
    wanted = plain(cfg.train.symmetries)
    if not (users := symmetry_users(cfg)):
        return
    if wanted != "auto" and not (isinstance(wanted, list) and set(map(str, wanted)) <= set(NAMES)):
        raise UserError(f"train.symmetries must be auto or a list of {NAMES}, not {wanted!r}")
    if wanted == "auto" and data.effects is None:
        reason = (
            "Mirrors are used unchecked, for lack of objects or pretrained weights to check with"
        )
        yield Choice(dict.fromkeys(users, _CALL), reason)
        return
    names, allowed, reasons = class_names(data.classes), {}, []
    for name in NAMES:
        effect = data.effects and data.effects[name]
        swaps = _swaps(effect) if effect else {}
        if wanted != "auto":
            objection = "" if name in wanted else "train.symmetries leaves them out"
        else:
            objection = _objection(effect, swaps, _MAX_NOTICED[name], names)  # type: ignore[arg-type]
        allowed[name] = None if objection else [list(pair) for pair in swaps.items()]
        if objection:
            reasons.append(f"{_WORDS[name]} are not used: {objection}")
        elif swaps:
            changes = ", ".join(f"{names[old]} into {names[new]}" for old, new in swaps.items())
            reasons.append(f"{_WORDS[name]} are used, and turn {changes}")
        else:
            cause = (
                "the objects look the same in them" if wanted == "auto" else "they were asked for"
            )
            reasons.append(f"{_WORDS[name]} are used: {cause}")
    yield Choice(dict.fromkeys(users, _CALL | allowed), reasons[0])
    yield from (Choice({}, reason) for reason in reasons[1:])


def _judged_classes(effect: Effect) -> list[int]:
    return np.flatnonzero(np.bincount(effect.classes) >= _LEAST_CROPS).tolist()


def _is_surely_more(more: Any, fewer: Any) -> bool:
    return more - fewer > _SURE * np.sqrt(more + fewer)


def _swaps(effect: Effect) -> dict[int, int]:
    """The classes that become another, if between them they only change places."""
    swaps = {}
    for label in _judged_classes(effect):
        own = effect.classes == label
        taken_for = np.bincount(effect.turned_guesses[own], minlength=label + 1)
        other = int(taken_for.argmax())
        already = np.count_nonzero(effect.plain_guesses[own] == other)
        if _is_surely_more(taken_for[other], max(taken_for[label], already)):
            swaps[label] = other
    while strays := swaps.keys() - set(swaps.values()):
        del swaps[strays.pop()]
    return swaps


def _objection(effect: Effect, swaps: dict[int, int], max_noticed: float, names: list[str]) -> str:
    lost = []
    for label in _judged_classes(effect):
        own = effect.classes == label
        before = effect.plain_guesses[own] == label
        after = effect.turned_guesses[own] == swaps.get(label, label)
        changes = np.count_nonzero(before & ~after), np.count_nonzero(after & ~before)
        if after.sum() < _KEPT * before.sum() and _is_surely_more(*changes):
            lost.append(names[label])
    if lost:
        others = f" and {len(lost) - 1} more classes" if len(lost) > 1 else ""
        return f"{lost[0]}{others} would no longer be recognised"
    if (noticed := effect.noticed.mean()) > max_noticed:
        return f"they can be told from real images {noticed:.0%} of the time"
    return ""
