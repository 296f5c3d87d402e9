"""Tell by evidence which faults have one cause, and which of them are known."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import networkx

from relay_gym.compilers.loading import load
from relay_gym.compilers.oracle import Report
from relay_gym.compilers.oracle.signatures import family, normalised
from relay_gym.core.errors import UsageError
from relay_gym.core.storage import PathLike
from relay_gym.fuzz.suite import fault_beside, programs_in
from relay_gym.graph.ir import Graph
from relay_gym.graph.operators import get_operator


class Evidence(NamedTuple):
    """What is known of one fault."""

    backend: str
    signature: str
    blamed: str
    place: str
    graph: Graph

    @classmethod
    def of(cls, graph: Graph, backend: str, report: Report) -> Evidence:
        return cls(backend, normalised(report.signature), report.blamed, report.place, graph)


def common_cause(one: Evidence, other: Evidence) -> str:
    """Why two faults have one cause, or "" if nothing shows that.

    A check outside the passes guards many operators, so there the line alone proves too little.
    """
    if one.backend != other.backend or not (one.signature and other.signature):
        return ""
    if one.signature == other.signature:
        return "the same signature"
    if one.blamed.split(":")[:2] != other.blamed.split(":")[:2]:  # Variants of a pass are alike.
        return ""
    in_pass = one.blamed.startswith("pass:")
    if one.place and one.place == other.place:
        if in_pass:
            return f"the same pass fails at {one.place}"
        if _operators(one.graph) & _operators(other.graph):
            return f"the same operator fails at {one.place}"
    alike = len(one.graph.nodes) > 1 and _wiring(one.graph) == _wiring(other.graph)
    if in_pass and alike and not (one.place and other.place):  # Two lines tell of two mistakes.
        return "the same pass fails on the same operators, wired alike"
    return "the same program fails in the same stage" if one.graph == other.graph else ""


def _operators(graph: Graph) -> set[str]:
    return {family(node.op) for node in graph.nodes}


def _wiring(graph: Graph) -> list[object]:
    """The operators and what feeds what, without types and attributes."""
    first_use: dict[int, int] = {}
    return [
        (
            family(node.op),
            [
                (first_use.setdefault(value.id, len(first_use)), value.kind == "constant")
                for value in node.inputs + node.outputs
            ],
        )
        for node in graph.nodes
    ]


class Known:
    """Faults that are no news: the reproducers in some suites or campaigns."""

    def __init__(self, folders: Iterable[PathLike]) -> None:
        self._faults: list[tuple[str, Evidence]] = []
        for folder in folders:
            programs = programs_in([folder])
            found = [(path, fault) for path in programs if (fault := fault_beside(path))]
            if programs and not found:
                raise UsageError(f"{folder} is no campaign, and holds no record of a fault")
            for path, fault in found:
                name, facts = fault.cause or _name(path), (fault.blamed, fault.place, load(path))
                for signature in (fault.signature, *fault.also):
                    self._faults.append((name, Evidence(fault.pipeline.backend, signature, *facts)))

    def name_of(self, fault: Evidence) -> str:
        """The known cause, or "". Of several, the one that shares the most operators is named."""
        fitting = [(name, known) for name, known in self._faults if _explains(known, fault)]
        operators = _operators(fault.graph)
        fitting.sort(key=lambda pair: len(_operators(pair[1].graph) ^ operators))
        return fitting[0][0] if fitting else ""


def _explains(known: Evidence, fault: Evidence) -> bool:
    """An operator that is known to be wrong in float16, or with a flag, may break without them."""
    is_an_operators = known.signature.endswith(": values") and not known.blamed.startswith("pass:")
    if is_an_operators and not _conditions(known.graph) <= _conditions(fault.graph):
        return False
    return bool(common_cause(fault, known))


def _conditions(graph: Graph) -> set[str]:
    """What a reduction would have done away with, if the fault did not need it."""
    has_flag = any(
        isinstance(value, bool) and value != get_operator(node.op).attrs[name].default
        for node in graph.nodes
        for name, value in node.attrs.items()
    )
    dtypes = {value.dtype for value in graph.values}
    return dtypes & {"float16"} | ({"a flag"} if has_flag else set())


def _name(program: Path) -> str:
    return str(program.parent) if program.name == "program.relay" else program.stem


class Cause(NamedTuple):
    """The groups of a campaign that one mistake in TVM explains."""

    groups: tuple[int, ...]
    """Their numbers."""
    known: str
    """The name of the known fault, or "" for a new one."""
    reasons: tuple[str, ...]
    """Why the groups were merged."""


def causes_of(faults: Sequence[Evidence], known: Known) -> list[Cause]:
    """New causes come first. The groups are numbered from 1, in the order of `faults`.

    One without a signature keeps its number, and is in no cause.
    """
    names = dict(enumerate(map(known.name_of, faults), 1))
    links = networkx.empty_graph(names)
    for a, one in enumerate(faults, 1):
        for b, other in enumerate(faults[a:], a + 1):
            same_name = "the same known fault" if names[a] and names[a] == names[b] else ""
            if reason := common_cause(one, other) or same_name:
                links.add_edge(a, b, reason=reason)
    causes = [
        Cause(
            tuple(members),
            next(filter(None, map(names.get, members)), ""),
            tuple(dict.fromkeys(reason for *_, reason in links.edges(members, "reason"))),
        )
        for members in map(sorted, networkx.connected_components(links))
        if faults[members[0] - 1].signature
    ]
    return sorted(causes, key=lambda cause: (bool(cause.known), cause.groups))
