"""What a plan is, and the one place where it changes a config."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from omegaconf import DictConfig, OmegaConf

from ..data.dataset import Category, class_names
from ..lazy import as_literal


class Choice(NamedTuple):
    """Values by dotted key. One that leaves nothing to decide has no reason, and is not shown."""

    settings: dict[str, Any]
    reason: str = ""


type Plan = Sequence[Choice]


def apply_plan(cfg: DictConfig, plan: Plan) -> None:
    for choice in plan:
        for key, value in choice.settings.items():
            OmegaConf.update(cfg, key, value, merge=False)


def plan_text(plan: Plan) -> str:
    """The choices that have a reason, as JSON. The saved config has the others."""
    shown = [{"reason": reason, "settings": settings} for settings, reason in plan if reason]
    return json.dumps(shown, indent=2, default=repr) + "\n"


def classes_choice(cfg: DictConfig, classes: Sequence[Category]) -> Choice:
    owner = "model.roi_heads" if "roi_heads" in cfg.model else "model"
    names = list(map(as_literal, class_names(classes)))
    return Choice({f"{owner}.num_classes": len(classes), "data.classes": names})


def untyped(cfg: DictConfig, settings: dict[str, Any]) -> dict[str, Any]:
    """Without the keys that the user gave, which a plan leaves alone."""
    return {key: value for key, value in settings.items() if key not in cfg.overridden}
