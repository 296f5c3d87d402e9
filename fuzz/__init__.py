"""Find, group and reduce faults of TVM."""

from relay_gym.fuzz.campaign import run_campaign
from relay_gym.fuzz.reduction import Case, reduce
from relay_gym.fuzz.reproducer import standalone_script

__all__ = ["Case", "reduce", "run_campaign", "standalone_script"]
