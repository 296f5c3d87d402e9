"""What passes do to a graph, each on its own. That costs a small part of a verdict."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from relay_gym.compilers.backends import PassProber, get_backend
from relay_gym.compilers.backends.running import rewriting_passes, run_task
from relay_gym.compilers.oracle.signatures import without_particulars
from relay_gym.compilers.runtime.tasks import Limits
from relay_gym.graph.ir import Graph


class Probe(NamedTuple):
    rewriting: tuple[str, ...]
    errors: Mapping[str, str]
    """For each pass that fails, the kind of its error. A crash hides what the others do."""


def probe(graph: Graph, backend: str, passes: Sequence[str], limits: Limits | None = None) -> Probe:
    """A back end that is no `PassProber` shows only the failures that end its worker."""
    chosen = get_backend(backend)
    if PassProber in chosen.capabilities:
        task = chosen.request(PassProber.probe, chosen.encode(graph), passes)
        answers = (outcome := run_task(task.within(limits))).value or {}
    else:
        outcome = rewriting_passes(graph, backend, passes, limits)
        answers = dict.fromkeys(outcome.value or (), True)
    if outcome.verdict.is_fault and outcome.stage.startswith("pass:"):
        answers = {outcome.stage.removeprefix("pass:"): outcome.message}
    return Probe(
        tuple(name for name, answer in answers.items() if answer is True),
        {name: without_particulars(e) for name, e in answers.items() if isinstance(e, str)},
    )
