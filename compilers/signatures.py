"""Short names for the kinds of faults, which stay the same from one program to the next."""

from __future__ import annotations

import re

from relay_gym.compilers.tasks import Outcome


def of_failure(outcome: Outcome) -> str:
    """The verdict, the stage, and the message without what is particular to the program."""
    line = outcome.message.strip().partition("\n")[0]
    return f"{outcome.verdict} in {outcome.stage}: {re.sub(r'[0-9]+', 'N', line):.100}"


def family(op: str) -> str:
    """One name for the operators that TVM implements with the same code."""
    return re.sub(r"[123]d", "", op)
