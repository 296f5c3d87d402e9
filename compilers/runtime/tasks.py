"""A job for a TVM worker, and how it ended."""

from __future__ import annotations

import enum
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from relay_gym.core.errors import Error, UsageError


class Verdict(enum.StrEnum):
    """What became of a program."""

    OK = "ok"
    INVALID = "invalid"
    UNSUPPORTED = "unsupported"
    COMPILE_ERROR = "compile-error"
    RUN_ERROR = "run-error"
    WRONG_RESULT = "wrong-result"
    CRASH = "crash"
    TIMEOUT = "timeout"
    INCONCLUSIVE = "inconclusive"

    @property
    def is_fault(self) -> bool:
        """Whether TVM failed on a valid program that it claims to support."""
        return self in ("compile-error", "run-error", "wrong-result", "crash", "timeout")


class ToolchainError(Error):
    """A back end is not installed, or its workers cannot start."""


class LoweringError(Error):
    """relay-gym, or a user's lowering, failed to translate a valid graph. TVM is not at fault."""


class CompilerError(Error):
    """TVM did not give a result where one was needed. `outcome` says why."""

    def __init__(self, outcome: Outcome) -> None:
        super().__init__(outcome)
        self.outcome = outcome

    def __str__(self) -> str:
        return f"{self.outcome.verdict} in the stage {self.outcome.stage}: {self.outcome.message}"


@dataclass(frozen=True)
class Limits:
    """What one task may take: seconds, and megabytes beyond those of TVM itself."""

    seconds: float = 120.0
    megabytes: int = 8192

    def __post_init__(self) -> None:
        for name, limit in vars(self).items():
            if not isinstance(limit, int | float) or not 0 < limit < 1e9:
                raise UsageError(f"the limit on {name} must be a number above 0, not {limit!r}")


class Toolchain(Protocol):
    """What a pool must know of a back end: the module that its workers start with, and where."""

    name: str
    tasks: str

    def interpreter(self) -> str | None: ...


@dataclass(frozen=True)
class Task:
    """A call of `function`, written "module:name", in a worker of a back end."""

    backend: Toolchain
    function: str
    arguments: Mapping[str, Any] = field(default_factory=dict)
    limits: Limits = Limits()
    exclusive: bool = False
    """Wait until no other worker of this user is busy on the machine, and keep them waiting."""
    fresh: bool = False
    """Use a worker that has run nothing before, and end it afterwards."""
    about_machine: bool = False
    """Its answer describes the machine, as that of any task without arguments does. A cluster
    therefore asks the node on which it measures time."""

    def within(self, limits: Limits | None, *, exclusive: bool = False) -> Task:
        return replace(self, limits=limits or Limits(), exclusive=exclusive)


@dataclass(frozen=True)
class Outcome:
    """How a task ended. `value` is what its function returned, if the verdict is `ok`."""

    verdict: Verdict
    value: Any = None
    stage: str = ""
    """The last stage that began: "lower", "infer", "pass:NAME", "compile" or "run"."""
    message: str = ""
    log: str = ""
    """For a failure: the traceback, or the end of what the worker printed."""
    seconds: Mapping[str, float] = field(default_factory=dict)
    """The time spent in each stage."""
    killed: bool = False
    """Whether something else killed the worker, so that the task may well succeed another time."""
    node: str = ""
    """The machine that ran the task. Timings compare only within one."""
    fired: tuple[str, ...] = ()
    """The passes that changed the program, even if the task then failed."""

    def unwrap(self) -> Any:
        """The value, or a `CompilerError`."""
        if self.verdict is not Verdict.OK:
            raise CompilerError(self)
        return self.value


_DECLARED_GAP = re.compile(
    r"NotImplementedError|not (yet |currently )?(support|implement)|unsupported|only support"
    r"|(doesn't|don't|cannot) support|support only",
    re.IGNORECASE,
)


def verdict_of_error(stage: str, message: str) -> Verdict:
    """The verdict for an exception that TVM raised in a stage."""
    if _DECLARED_GAP.search(message):
        return Verdict.UNSUPPORTED
    return {"infer": Verdict.INVALID, "run": Verdict.RUN_ERROR}.get(stage, Verdict.COMPILE_ERROR)
