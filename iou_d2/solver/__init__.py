"""The optimisers, their groups, the schedule and a hook. Saved configs refer to these names."""

from .groups import parameter_groups
from .norms import PreciseNorms
from .optimisers import AdamW, Muon
from .schedules import Warmup

__all__ = ["AdamW", "Muon", "PreciseNorms", "Warmup", "parameter_groups"]
