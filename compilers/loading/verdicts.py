"""Verdicts on the way in: whether TVM's importer keeps the meaning of an ONNX model."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from relay_gym.compilers.loading.files import Loaded
from relay_gym.compilers.loading.lifting import ask
from relay_gym.compilers.oracle import signatures
from relay_gym.compilers.oracle.comparison import Expectation, choose_arguments
from relay_gym.compilers.oracle.verdicts import Report
from relay_gym.compilers.runtime.tasks import CompilerError, Limits, Outcome, Verdict
from relay_gym.core.errors import Error
from relay_gym.graph.ir import Array
from relay_gym.graph.reference import bind

if TYPE_CHECKING:
    from relay_gym.compilers.loading.onnx_models import Model

_STAGE = "import"


def failed_import(error: CompilerError) -> Report:
    """The report on a valid model that TVM's importer failed on."""
    if (outcome := error.outcome).killed:
        return Report(Verdict.CRASH, _STAGE, outcome.message)
    signature = f"{outcome.verdict} in {_STAGE}: {signatures.symptom_of(outcome)}"
    return Report(outcome.verdict, _STAGE, outcome.message.strip()[:2000], signature, blamed=_STAGE)


def wrong_import(loaded: Loaded, seed: int = 0, limits: Limits | None = None) -> Report | None:
    """The report on a graph that means something else than the ONNX model that it came from.

    ONNX Runtime and ONNX's reference each have faults, so all that can run it must disagree.
    """
    if (model := loaded.model) is None:
        return None
    expected = Expectation(loaded.graph, choose_arguments(loaded.graph, seed))
    answers: list[list[Array]] = []
    message = ""
    for outputs in _answers(model, expected, limits):
        if (judgement := expected.judge(outputs)).verdict is not Verdict.WRONG_RESULT:
            return None
        answers, message = [*answers, outputs], message or judgement.message
    if not answers:
        return None
    direct = _run("tvm", model, expected, limits)
    if direct.verdict is Verdict.OK and any(_alike(direct.value, answer) for answer in answers):
        why = "the graph does not compute what TVM's import does, which agrees with ONNX"
        return Report(Verdict.UNSUPPORTED, _STAGE, why, seed=seed)
    op = _first_to_diverge(model, loaded, expected, limits)
    return Report(
        Verdict.WRONG_RESULT,
        _STAGE,
        f"TVM's importer changes the meaning of {op}. Held against the import, ONNX's {message}",
        f"{Verdict.WRONG_RESULT} in {_STAGE}: {op}",
        blamed=_STAGE,
        seed=seed,
    )


def _answers(model: Model, expected: Expectation, limits: Limits | None) -> Iterator[list[Array]]:
    for where in ("onnx_runtime", "onnx_reference"):
        if (outcome := _run(where, model, expected, limits)).verdict is Verdict.OK:
            yield outcome.value


def _run(where: str, model: Model, expected: Expectation, limits: Limits | None) -> Outcome:
    content, arguments = model.proto.SerializeToString(), dict(expected.arguments)
    return ask(f"onnx_runs:run_in_{where}", limits, model=content, arguments=arguments)


def _alike(some: Sequence[Array], others: Sequence[Array]) -> bool:
    return len(some) == len(others) and all(
        (a.shape, a.dtype) == (b.shape, b.dtype) and np.allclose(a, b, 1e-4, 1e-5, equal_nan=True)
        for a, b in zip(some, others, strict=True)
    )


def _first_to_diverge(
    model: Model, loaded: Loaded, expected: Expectation, limits: Limits | None
) -> str:
    """The ONNX operator to blame."""
    exposed, nodes = model.exposed()
    if len(nodes) == 1:
        return str(nodes[0].op_type)
    with contextlib.suppress(Error, StopIteration):
        graph, exposed = exposed.imported(loaded.dims, limits)
        given = {value.name: expected.arguments[value.name] for value in graph.inputs}
        everything = Expectation(graph, bind(graph, given))
        if len(everything.graph.outputs) == len(nodes):
            outputs = next(_answers(exposed, everything, limits))
            return str(nodes[next(everything.wrong_outputs(outputs))[0]].op_type)
    return "the model"
