"""ONNX's own node tests through `relay_gym.load` and the reference, and how loading grows.

A test's int64 operands are bound as constants, since TVM's importer needs shapes and axes in
advance. Each test that does not agree gets a line on stderr.
"""

from __future__ import annotations

import collections
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import psutil
from onnx.backend.test.loader import load_model_tests
from peers import report, run_parts

import relay_gym
from relay_gym.compilers.runtime.tasks import CompilerError
from relay_gym.core.errors import FormatError
from relay_gym.graph.ir import Array
from relay_gym.graph.text import UnsupportedConstruct

AGREES = "agree"
ROUNDED = "differ by rounding"
WRONG = "wrong"
FAILED = "fail in TVM's importer"
REFUSED = "unsupported"


def as_array(data: Any) -> Any:
    return onnx.numpy_helper.to_array(data) if isinstance(data, onnx.TensorProto) else data


def write_model(case: Any, path: Path) -> dict[str, Array]:
    """Save the test's model with its int64 operands bound, and return the other operands."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    inputs = {}
    for declared, data in zip(case.model.graph.input, case.data_sets[0][0], strict=False):
        if getattr(data := as_array(data), "dtype", None) == np.int64:
            constant = onnx.numpy_helper.from_array(np.asarray(data), declared.name)
            model.graph.initializer.append(constant)
            model.graph.input.remove(declared)
        else:
            inputs[declared.name] = np.asarray(data) if isinstance(data, np.generic) else data
    onnx.save(model, path)
    return inputs


def agrees(case: Any, outputs: list[Array], least_tolerance: float = 0) -> bool:
    """By the test's own tolerances. A graph returns a sequence as so many outputs."""
    results = case.data_sets[0][1]
    expected = [as_array(x) for each in results for x in (each if type(each) is list else [each])]
    return len(outputs) == len(expected) and all(
        (got.shape, got.dtype) == (np.shape(wanted), getattr(wanted, "dtype", None))
        and np.allclose(got, wanted, case.rtol, max(case.atol, least_tolerance), equal_nan=True)
        for got, wanted in zip(outputs, expected, strict=True)
    )


def outcome(case: Any, path: Path) -> tuple[str, str]:
    """What became of a test, and why. Anything but one of our errors ends the run."""
    inputs = write_model(case, path)
    try:
        graph = relay_gym.load(path)
    except CompilerError as error:
        return FAILED, str(error)
    except (UnsupportedConstruct, FormatError) as error:
        return REFUSED, str(error).replace(f"{path}: ", "")
    if agrees(case, outputs := relay_gym.evaluate(graph, inputs)):
        return AGREES, ""
    tolerance = 1e-3 if any(value.dtype == "float16" for value in graph.values) else 1e-15
    if agrees(case, outputs, tolerance):
        return ROUNDED, f"within {tolerance}"
    if agrees(case, relay_gym.run(graph, inputs)):
        return ROUNDED, "the reference breaks a tie in float64; the compiled graph agrees"
    return WRONG, ""


def node_tests(every: int) -> None:
    with np.errstate(all="ignore"):
        cases = load_model_tests(kind="node")[::every]
    counts: collections.Counter[str] = collections.Counter()
    plain = 0
    with tempfile.TemporaryDirectory() as folder:
        for case in cases:
            result, why = outcome(case, Path(folder, "model.onnx"))
            counts[result] += 1
            plain += result == AGREES and "_expanded" not in case.name
            if result != AGREES:
                print(f"{result}: {case.name}: {' '.join(why.split()):.200}", file=sys.stderr)
    report(
        f"The {len(cases)} node tests of onnx {onnx.__version__}",
        ", ".join(f"{count} {result}" for result, count in counts.most_common())
        + f"; {plain} of those that agree are not expanded from another test",
        "700 or more agree",
        plain >= 700 // every,
    )
    report("Wrong answers from a model that loads", str(counts[WRONG]), "none", not counts[WRONG])


def write_chain(path: Path, layers: int, width: int) -> None:
    helper, names = onnx.helper, [f"x{i}" for i in range(layers + 1)]
    weights = [
        onnx.numpy_helper.from_array(np.ones(width, "float32"), f"w{i}") for i in range(layers)
    ]
    nodes = [helper.make_node("Add", [names[i], f"w{i}"], [names[i + 1]]) for i in range(layers)]
    first, last = (
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [width])]
        for name in (names[0], names[-1])
    )
    onnx.save(helper.make_model(helper.make_graph(nodes, "chain", first, last, weights)), path)


def cpu_seconds() -> float:
    """Of this process and its workers."""
    own = psutil.Process()
    return sum(sum(each.cpu_times()[:4]) for each in [own, *own.children(recursive=True)])


def growth(what: str, unit: str, sizes: dict[int, tuple[int, int]]) -> None:
    """`sizes` gives the layers and the width of a model with so many units."""
    each = []
    with tempfile.TemporaryDirectory() as folder:
        for count, size in [(1, (1, 32)), *sizes.items()]:  # The first starts TVM.
            write_chain(path := Path(folder, "model.onnx"), *size)
            start = cpu_seconds()
            relay_gym.load(path)
            each.append((cpu_seconds() - start) / count)
    report(
        f"CPU time to load {what}",
        ", ".join(
            f"{t * 1e3:.1f} ms at {n:,} {unit}" for t, n in zip(each[1:], sizes, strict=True)
        ),
        "linear: the last within twice the first",
        each[-1] < 2 * each[1],
    )


def main() -> None:
    parts = {
        "nodes": lambda quick: node_tests(25 if quick else 1),
        "operators": lambda quick: growth(
            "an operator", "operators", {n: (n, 32) for n in (500, 2000, 8000)[: 3 - quick]}
        ),
        "weights": lambda quick: growth(
            "a megabyte of weights", "MB", {n: (4, n << 16) for n in (50, 200, 800)[: 3 - quick]}
        ),
    }
    run_parts(__doc__, parts)


if __name__ == "__main__":
    main()
