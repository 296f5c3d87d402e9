"""What the state, the measurer and the search need to know of a space of choices."""

from __future__ import annotations

import abc
import functools
import threading
import uuid
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar, Generic, TypeVar

from relay_gym.compilers.backends import get_backend
from relay_gym.compilers.backends.plans import Machine, Plan
from relay_gym.compilers.backends.running import run_task
from relay_gym.compilers.runtime.tasks import Limits, Outcome
from relay_gym.compilers.tuning.decisions import KEEP, Action, Decisions, Values
from relay_gym.graph.costs import check_evaluation
from relay_gym.graph.ir import Graph
from relay_gym.graph.sizes import static

K = TypeVar("K")
T = TypeVar("T")

LIMITS = Limits(seconds=600, megabytes=16384)
_MOST_REMEMBERED = 1024


class Space(abc.ABC, Generic[K]):
    """The choices for one graph on one machine, and the program that a plan of them stands for.

    Its kernels, of type `K`, have a `key`, a `name`, `sizes` in words, `calls` and `work`.
    Parameters that have values are weights, and are compiled into the program. The others stay
    arguments, after the inputs. An input's data is only what programs are checked on.
    An `exact` space lacks the choices that approximate, or that compute by another formula.
    """

    decisions: ClassVar[Decisions[Any]]
    """Those of one kernel."""
    layouts: ClassVar[tuple[int, ...]]
    uses: ClassVar[tuple[str, ...]] = ()
    """What can be turned on among the passes."""
    edge_choices: ClassVar[tuple[str, ...]] = ()
    """What can be done with a value, besides storing it."""
    keeps_midway: ClassVar[bool] = False
    """Whether `keep` is offered for each decision of a kernel, and not only for the first."""

    def __init__(
        self,
        graph: Graph,
        backend: str,
        machine: Machine,
        passes: tuple[str, ...],
        exact: bool = False,
    ) -> None:
        check_evaluation(graph)
        self.graph, self.backend, self.machine = graph, get_backend(backend), machine
        self.passes, self.exact = passes, exact
        self._answers: dict[Hashable, tuple[threading.Lock, list[Any]]] = {}
        self._lock = threading.Lock()

    @functools.cached_property
    def source(self) -> tuple[Any, ...]:
        """The graph as a `PlanRunner` takes it."""
        parameters = enumerate(self.graph.parameters, len(self.graph.inputs))
        weights = {index: value.data for index, value in parameters if value.data is not None}
        return uuid.uuid4().hex, self.backend.encode(static(self.graph)), weights, self.machine

    @classmethod
    @functools.cache
    def actions(cls, passes: tuple[str, ...] = ()) -> dict[Action, int]:
        """The number of each action. Passes come last, so that a new one moves no other."""
        of_kernel = {name: decision.values for name, decision in cls.decisions.table.items()}
        of_graph = {"use": cls.uses, "edge": cls.edge_choices, "channels": cls.layouts}
        values: dict[str, Sequence[Any]] = {**of_graph, **of_kernel, "pass": passes}
        actions = [KEEP, *(Action(name, value) for name in values for value in values[name])]
        return {action: number for number, action in enumerate(actions)}

    @classmethod
    def questions(cls) -> tuple[str, ...]:
        """All decisions, in the order in which an episode meets them."""
        return "graph", *["edge"] * bool(cls.edge_choices), "channels", *cls.decisions.names

    @staticmethod
    @abc.abstractmethod
    def usual_passes(backend: str) -> tuple[str, ...]:
        """Those on offer, unless the user names others."""

    @abc.abstractmethod
    def effect(self, passes: tuple[str, ...], name: str) -> bool | str:
        """Whether a pass would change the program after `passes`, or else why it fails."""

    def open_uses(self, plan: Plan) -> Sequence[str]:
        """Those that can be turned on next."""
        return ()

    def graph_of(self, plan: Plan) -> Graph:
        """The graph that an agent is shown."""
        return self.graph

    def edge(self, plan: Plan) -> Any:
        """The next value that need not be stored, with a `key` and its other `choice`, or None."""

    @abc.abstractmethod
    def images(self, plan: Plan) -> tuple[K | None, ...]:
        """The kernels whose result can have another layout. None stands for all at once."""

    @abc.abstractmethod
    def kernels(self, plan: Plan) -> tuple[K, ...]:
        """The distinct kernels to decide about, those with most work first."""

    @abc.abstractmethod
    def options(self, kernel: K, values: Values) -> list[Any]:
        """Those of the kernel's decision that follows `values`."""

    def plainest(self, kernel: K, values: Values) -> Any:
        """The schedule that `keep` gives. None leaves the kernel as TVM has it."""

    @abc.abstractmethod
    def by_rules(self, kernel: K, values: Values = ()) -> Any:
        """The schedule that starts with `values`, by rules of thumb."""

    @abc.abstractmethod
    def scores(
        self, plan: Plan, kernel: K | None, values: Values, options: Sequence[Action]
    ) -> list[float]:
        """A logit for each of a state's options, by rules of thumb."""

    @abc.abstractmethod
    def program(self, plan: Plan) -> tuple[Any, Any]:
        """The source and the plan that a `PlanRunner` takes."""

    def build(self, plan: Plan) -> None:
        """Fill the kernel cache side by side. A failure shows again when the program is made."""

    @abc.abstractmethod
    def liberties(self, plan: Plan) -> dict[str, Any]:
        """How the plan's program may round, as arguments of `Expectation`."""

    @abc.abstractmethod
    def time_kernel(self, kernel: K, schedules: Sequence[Any]) -> list[float]:
        """The seconds of a kernel alone under each schedule, or infinity for one that fails."""

    @abc.abstractmethod
    def kernel_text(self, kernel: K, schedule: Any) -> str:
        """The kernel's TIR."""

    def ask(self, function: Callable[..., Any], *arguments: Any, alone: bool = False) -> Outcome:
        """Call a function of a capability. With `alone`, all other workers wait."""
        return run_task(self.backend.request(function, *arguments).within(LIMITS, exclusive=alone))

    def recalled(self, key: Hashable) -> Any:
        """What is remembered already, or None."""
        return next(iter(self._answers.get(key, (None, ()))[1]), None)

    def remembered(self, key: Hashable, ask: Callable[[], T]) -> T:
        """A thread that asks what another is asking waits for the same answer."""
        with self._lock:
            lock, answer = self._answers[key] = self._answers.pop(key, (threading.Lock(), []))
            if len(self._answers) > _MOST_REMEMBERED:
                del self._answers[next(iter(self._answers))]
        with lock:
            if not answer:
                answer.append(ask())
        found: T = answer[0]
        return found
