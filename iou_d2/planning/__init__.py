"""Fits a training to its data: measure once, make a plan, and apply it to the config."""

from .budgets import Hardware
from .choices import Choice, Plan, apply_plan, classes_choice
from .measurements import Measurements, measure
from .planner import make_plan

__all__ = [
    "Choice",
    "Hardware",
    "Measurements",
    "Plan",
    "apply_plan",
    "classes_choice",
    "make_plan",
    "measure",
]
