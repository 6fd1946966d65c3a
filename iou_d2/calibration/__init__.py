"""Confidence that can be acted on, from images that training never saw."""

from .calibration import Calibration
from .held_out import HeldOut
from .promise import Promise, Rule, choose_rule

__all__ = ["Calibration", "HeldOut", "Promise", "Rule", "choose_rule"]
