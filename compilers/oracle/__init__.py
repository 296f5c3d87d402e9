"""Verdicts on programs: TVM's results against the reference, within what rounding explains."""

from relay_gym.compilers.oracle.comparison import Expectation, Judgement, judge
from relay_gym.compilers.oracle.verdicts import Report, check, expectation

__all__ = ["Expectation", "Judgement", "Report", "check", "expectation", "judge"]
