"""What a bug report needs: the program, its inputs, the versions, and a standalone script."""

from __future__ import annotations

import dataclasses
import platform
import re
import textwrap
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from relay_gym.compilers.backends import ScriptWriter, get_backend
from relay_gym.compilers.backends.running import host_cpu, run_task, toolchain_version
from relay_gym.compilers.oracle import Expectation, expectation
from relay_gym.compilers.runtime.tasks import Verdict
from relay_gym.core.errors import UsageError
from relay_gym.core.storage import write_file, write_record
from relay_gym.fuzz.reduction import Case
from relay_gym.fuzz.store import Group
from relay_gym.fuzz.suite import FAULT_FORMAT
from relay_gym.graph.inputs import write_inputs
from relay_gym.graph.ir import Array
from relay_gym.graph.picture import to_png
from relay_gym.graph.text import to_relay

MAX_SCRIPT_ELEMENTS = 1_000_000
"""A script spells its data out, so it takes no more than this."""

_RECORDED = "signature", "verdict", "blamed", "place", "message"

_COMPARISON = """\
for got, want, bound in zip(run(inputs), expected, allowed, strict=True):
    assert (got.shape, got.dtype) == (want.shape, want.dtype), f"got {got.dtype} {got.shape}"
    close = (got == want) | (abs(got.astype(float) - want) <= bound) | np.isinf(bound)
    close |= np.isnan(got) & np.isnan(want)
    assert close.all(), f"wrong result:\\n{got}\\nexpected:\\n{want}"
"""


def group_folder(number: int) -> str:
    """Where a group's files are, within its campaign's folder."""
    return f"groups/{number:02}"


def write_group(campaign: Path, group: Group) -> None:
    folder, (graph, pipeline, seed, report) = campaign / group_folder(group.number), group.case
    write_file(folder / "reproduce.py", standalone_script(group.case))
    marked = [] if report.operation is None else [report.operation]
    write_file(folder / "graph.png", to_png(graph, marked))
    write_inputs(folder / "inputs.npz", expectation(graph, pipeline, report.seed).arguments)
    fields = {
        **{name: getattr(report, name) for name in _RECORDED},
        "pipeline": dataclasses.asdict(pipeline),
        "seed": seed,
        "elsewhere": group.elsewhere,
        "versions": _versions(pipeline.backend),
    }
    write_record(folder / "fault.json", *FAULT_FORMAT, fields)
    write_file(folder / "program.relay", to_relay(graph))  # Last, so that it never lies alone.


def standalone_script(case: Case) -> str:
    """A script that needs only TVM and NumPy, and fails for as long as TVM has the fault."""
    graph, pipeline, _, report = case
    leaves = graph.inputs + graph.parameters
    if sum(v.size for v in leaves + graph.constants + graph.outputs) > MAX_SCRIPT_ELEMENTS:
        raise UsageError(f"a script holds at most {MAX_SCRIPT_ELEMENTS} numbers: reduce further")
    expected = expectation(graph, pipeline, report.seed)
    symbols = {name: f"n{index}" for index, name in enumerate(graph.dims)} | {"": ""}
    plain = graph.with_values(  # The user's own names stay out of the code.
        v._replace(name=f"x{index}", symbols=tuple(symbols[name] for name in v.symbols))
        for index, v in enumerate(leaves)
    )
    backend = get_backend(pipeline.backend)
    target = pipeline.target_config
    task = backend.request(ScriptWriter.script, backend.encode(plain), pipeline.passes, target)
    source, constants = run_task(task).unwrap()
    versions = ", ".join(_versions(pipeline.backend).values())
    header = [*textwrap.wrap(report.signature, 96), f"Seen with {versions}."]
    parts = [
        "".join(f"# {' '.join(line.split())}\n" for line in header) + "import numpy as np",
        source + "\n",
        *(
            ["constants = {", *(f"    {k!r}: {_literal(v)}," for k, v in constants.items()), "}"]
            if constants
            else []
        ),
    ]
    runs = (_run(each, report.verdict) for each in (expected, *expected.again))
    return "\n".join([*parts, "\n# The same program at another size.\n".join(runs)])


def _run(expected: Expectation, verdict: Verdict) -> str:
    """The lines that run the program on one set of inputs."""
    graph = expected.graph
    inputs = _listed(
        "inputs", (expected.arguments[v.name] for v in graph.inputs + graph.parameters)
    )
    if verdict is not Verdict.WRONG_RESULT:
        return f"{inputs}\nrun(inputs)\n"
    exact, allowed, _ = expected.bounds()
    with np.errstate(over="ignore"):
        wanted = [exact[value.id].astype(value.dtype) for value in graph.outputs]
    bounds = (_simplified(allowed[value.id]) for value in graph.outputs)
    return "\n".join(
        [
            inputs,
            "# What NumPy computes in float64, and the error that rounding can explain.",
            _listed("expected", wanted),
            _listed("allowed", bounds),
            _COMPARISON,
        ]
    )


def _simplified(allowed: Array) -> Array:
    """One number, if the bounds are all alike."""
    alike = np.isfinite(allowed).all() and allowed.max() <= 16 * np.median(allowed)
    return np.asarray(allowed.max() if alike else allowed, "float32")


def _listed(name: str, arrays: Iterable[Array]) -> str:
    return "\n".join([f"{name} = [", *(f"    {_literal(array)}," for array in arrays), "]"])


def _literal(array: Array) -> str:
    """Source for an array, with the fewest digits that give each element back."""
    numbers = re.sub(r"nan|inf", r"np.\g<0>", ", ".join(map(str, array.ravel())))
    if len(numbers) > 50:
        lines = textwrap.wrap(
            numbers, 96, initial_indent=" " * 8, subsequent_indent=" " * 8, break_on_hyphens=False
        )
        numbers = "\n".join(["", *lines, "    "])
    return f'np.array([{numbers}], "{array.dtype}").reshape({array.shape})'


def _versions(backend: str) -> dict[str, str]:
    return {
        "tvm": toolchain_version(backend),
        "numpy": f"NumPy {np.__version__}",
        "python": f"Python {platform.python_version()}",
        "machine": f"{platform.system()} {platform.machine()} ({host_cpu(backend)})",
    }
