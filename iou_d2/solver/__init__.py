"""The optimisers, their groups, the schedule and a hook. Saved configs refer to these names."""

from .groups import parameter_groups
from .norms import PreciseNorms
from .optimisers import Muon
from .schedules import Warmup

__all__ = ["Muon", "PreciseNorms", "Warmup", "parameter_groups"]
