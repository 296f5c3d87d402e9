"""What a back end is: an owner's side, and worker modules that each have some capabilities.

A capability is a protocol, which a worker module meets with plain functions. Their `program` is
what `Backend.encode` returns, and their `target` what `target_config` returns.
"""

from __future__ import annotations

import abc
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Concatenate, ParamSpec, Protocol

from relay_gym.compilers.backends.plans import Kernel, Machine, Plan, Schedule
from relay_gym.compilers.kernels.stages import Fused, Tiling
from relay_gym.compilers.runtime.tasks import Limits, Task
from relay_gym.compilers.runtime.worker.timing import Timing
from relay_gym.core.errors import UsageError
from relay_gym.graph.ir import Array, Graph, Shape

P = ParamSpec("P")


class Checker(Protocol):
    """check programs"""

    def version(self) -> str:
        """What reports call this TVM."""

    def infer(self, program: Any) -> Sequence[tuple[Shape, str]]:
        """The shape and dtype of each output, by TVM's own type inference."""

    def text(self, program: Any, passes: Sequence[str]) -> str:
        """TVM's own text after some passes."""

    def execute(
        self,
        program: Any,
        arguments: Sequence[Array],
        passes: Sequence[str],
        target: Mapping[str, Any],
        again: Sequence[Sequence[Array]] = (),
    ) -> list[Array]:
        """Compile it, and run it on an array for each input and parameter.

        Only a program with unknown sizes gets `again`: the arguments of further runs, whose
        outputs follow in the same list.
        """


class RewriteReporter(Protocol):
    """report which passes rewrite a program"""

    def rewriting_passes(self, program: Any, passes: Sequence[str]) -> list[str]:
        """Those that change it, each on its own."""


class PassProber(Protocol):
    """report which passes rewrite a program and which fail on it"""

    def probe(self, program: Any, passes: Sequence[str]) -> dict[str, bool | str]:
        """For each, on its own: whether it changes the program, or its error's message."""


class EffectReporter(Protocol):
    """report which operations a pass rewrites"""

    def rewritten_nodes(self, program: Any, passes: Sequence[str]) -> dict[str, list[int]]:
        """For each pass, on its own, their positions in the graph. A pass may be left out."""


class ScriptWriter(Protocol):
    """write a standalone script"""

    def script(
        self, program: Any, passes: Sequence[str], target: Mapping[str, Any]
    ) -> tuple[str, dict[str, Array]]:
        """Source that defines `run(inputs)`, and the arrays that it expects in `constants`."""


class PlanRunner(Protocol):
    """carry out and time plans"""

    # A `source` is (a key, the program, its weights by their places among its arguments, the
    # machine). Under an `interpreter` of its own, a worker gets machines and plans as plain tuples.

    def effects(
        self, source: Any, passes: Sequence[str], candidates: Sequence[str]
    ) -> list[bool | str]:
        """For each candidate: whether it changes what `passes` leave, or its error's message."""

    def text(self, source: Any, plan: Plan) -> str:
        """The program in TVM's own text."""

    def run(
        self, source: Any, plan: Plan, arguments: Sequence[Array], patience: float = 0
    ) -> dict[str, Any]:
        """Its `outputs`, and the fields of a `Measurement` that need no timing.

        With `patience`, SIGVTALRM ends the worker once the program has run for so many CPU seconds.
        """

    def time(
        self, source: Any, plans: Sequence[Plan], arguments: Sequence[Array], seconds: float
    ) -> list[Timing]:
        """The plans' programs, timed in turns."""

    def export(
        self, source: Any, plan: Plan, demands: Sequence[str] = (), others: Sequence[Any] = ()
    ) -> bytes:
        """A shared library.

        Each of the program's last outputs is a vector for one of `demands`. The library does not
        return it, and raises that message unless it is true everywhere. `others` holds the same
        three for each further size of the program. The library picks one by its arguments' shapes.
        """


class KernelScheduler(Protocol):
    """schedule kernels"""

    def kernels(self, source: Any, plan: Plan) -> list[Kernel]:
        """The distinct kernels that can be scheduled."""

    def kernel_text(self, kernel: Kernel, schedule: Schedule | None) -> str:
        """The kernel's TIR."""

    def build(self, kernel: Kernel, schedule: Schedule | None, machine: Machine) -> None:
        """Compile it into the cache."""

    def time_schedules(
        self, kernel: Kernel, schedules: Sequence[Schedule | None], machine: Machine, seconds: float
    ) -> list[float]:
        """The time of each; infinite for one whose results differ from the first's."""


class KernelTiler(Protocol):
    """write tiled kernels"""

    def kernel_text(self, kernel: Fused, tiling: Tiling, machine: Machine) -> str:
        """The kernel's TIR."""

    def build(self, kernel: Fused, tiling: Tiling, machine: Machine) -> None:
        """Compile it into the cache."""

    def time_tilings(
        self,
        kernel: Fused,
        tilings: Sequence[Tiling],
        machine: Machine,
        footprint: int,
        seconds: float,
    ) -> list[float]:
        """The time of each, as a part of a program with `footprint` bytes of weights."""


class Backend(abc.ABC):
    """The owner's side of one TVM."""

    name: str
    tasks: str
    """The worker module that is imported before workers are forked. It may have a `warm_up()`."""

    @property
    def capabilities(self) -> Mapping[type, str]:
        """The dotted name of the worker module that has each of the protocols above."""
        return {Checker: self.tasks, RewriteReporter: self.tasks}

    @property
    @abc.abstractmethod
    def passes(self) -> tuple[str, ...]:
        """The passes that the v0 environments offer, in the order of their actions."""

    @property
    def all_passes(self) -> tuple[str, ...]:
        """The names that a pipeline may hold."""
        return self.passes

    @property
    @abc.abstractmethod
    def rewarded_passes(self) -> tuple[str, ...]:
        """Those of `passes` that need no LLVM and leave some graphs unchanged."""

    @property
    def effect_passes(self) -> tuple[str, ...]:
        """The cheap passes on the graph that rewrite some graphs and not all. It never changes."""
        return self.rewarded_passes

    def phase(self, name: str) -> int:
        """Where a pass stands: 0 for one on the graph. A pipeline that goes down is unsupported."""
        return 0

    @abc.abstractmethod
    def encode(self, graph: Graph) -> Any:
        """The graph as the worker takes it, without the data of its parameters."""

    def interpreter(self) -> str | None:
        """The Python that has this TVM, or None for our own."""
        return None

    def require(self, capability: type) -> str:
        """The worker module that has a capability, or an error that says what is missing."""
        if capability not in self.capabilities:
            raise UsageError(
                f"the {self.name} back end cannot {capability.__doc__}:"
                f" its `capabilities` have no {capability.__name__}"
            )
        return self.capabilities[capability]

    def request(
        self, function: Callable[Concatenate[Any, P], Any], *args: P.args, **kwargs: P.kwargs
    ) -> Task:
        """The task that calls a capability's function, as in `request(Checker.infer, program)`."""
        module = self.require(globals()[function.__qualname__.partition(".")[0]])
        names = inspect.getargs(function.__code__).args[1:]
        arguments = dict(zip(names, args, strict=False)) | kwargs
        return Task(self, f"{module}:{function.__name__}", arguments)

    def task(self, function: str, limits: Limits | None = None, **arguments: Any) -> Task:
        """The task that calls any function of `tasks`."""
        return Task(self, f"{self.tasks}:{function}", arguments, limits or Limits())
