"""Measure a generator's run: how much of it TVM accepts, and how diverse that part is."""

from __future__ import annotations

import concurrent.futures
import contextlib
import io
import itertools
import re
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from relay_gym.compilers.backends.running import infer_types, toolchain_version
from relay_gym.compilers.runtime.pool import current_pool
from relay_gym.compilers.runtime.tasks import Verdict
from relay_gym.core.ownership import begins_with, checksum, claim_file, claim_folder
from relay_gym.core.storage import write_file
from relay_gym.graph.diversity import Diversity
from relay_gym.graph.generators import Sample
from relay_gym.graph.operators import get_opset
from relay_gym.graph.text import to_relay
from relay_gym.graph.text.printer import is_printed

PICTURE = "diversity.png"
_BATCH = 32
_is_our_picture = begins_with(rb"\x89PNG.{8}IHDR\0\0\x02\xbc\0\0\x01\x90.{17}Software\0Matplotlib")
"""How a plot of 700 by 400 pixels begins."""


class Survey:
    """The measures of the samples seen so far. Only those that TVM accepts count as diverse."""

    def __init__(self, opset: str | Iterable[str], backend: str) -> None:
        self._diversity = Diversity(get_opset(opset))
        self._backend, self._judge = backend, toolchain_version(backend)
        self._graphs = self._passed = self._operators = 0
        self._seconds = 0.0
        self._curve = [(0, 0.0, 0.0)]

    def run(
        self,
        samples: Iterator[Sample],
        count: int,
        folder: Path | None = None,
        listener: Callable[[float, str], None] = lambda done, status: None,
    ) -> None:
        """Take `count` samples, and write each as Relay text into `folder`."""
        with concurrent.futures.ThreadPoolExecutor(current_pool().size) as threads:
            for first in range(0, count, _BATCH):
                began = time.perf_counter()
                batch = list(itertools.islice(samples, min(_BATCH, count - first)))
                self._seconds += time.perf_counter() - began
                for sample, passed in zip(batch, threads.map(self._passes, batch), strict=True):
                    if folder is not None:
                        path = folder / _name(self._graphs, count)
                        write_file(path, to_relay(sample.graph))
                    self._add(sample, passed)
                _, vertex, edge = self._curve[-1]
                status = f"{self._passed} valid, vertex diversity {vertex:.3f}, edge {edge:.3f}"
                listener(self._graphs, status)

    @contextlib.contextmanager
    def writing(self, folder: Path, count: int, title: str) -> Iterator[None]:
        """Hold a folder for `count` graphs and the picture, in place of an earlier run's."""
        with claim_folder(folder, [PICTURE], _is_our_picture):
            earlier = _generated_in(folder)
            for path in _in_the_way(folder, count):
                claim_file(path, earlier.__contains__)
            for path in earlier:
                path.unlink()
            write_file(folder / PICTURE, self.picture(title))
            try:
                yield
            finally:
                checksums = " ".join(map(_checksum, _in_the_way(folder, count)))
                write_file(folder / PICTURE, self.picture(title, checksums))

    def results(self) -> dict[str, Any]:
        """`ms_per_graph` is the time to generate one, without TVM's to judge it."""
        return {
            "graphs": self._graphs,
            "operators": self._operators,
            "backend": self._backend,
            "judged_by": self._judge,
            "pass_rate": self._passed / self._graphs,
            "op_coverage": self._diversity.op_coverage,
            "vertex_diversity": self._diversity.vertex_diversity,
            "edge_diversity": self._diversity.edge_diversity,
            "ms_per_graph": 1000 * self._seconds / self._graphs,
        }

    def picture(self, title: str, checksums: str | None = None) -> bytes:
        """A PNG of diversity against operators generated. It lists the graphs' `checksums`."""
        from matplotlib.figure import Figure

        figure = Figure(figsize=(7, 4), dpi=100, layout="constrained")
        axes = figure.add_subplot(xlabel="operators generated", ylabel="diversity")
        operators, vertex, edge = zip(*self._curve, strict=True)
        axes.plot(operators, edge, label=f"edge diversity: {edge[-1]:.3f}")
        axes.plot(operators, vertex, label=f"vertex diversity: {vertex[-1]:.3f}")
        axes.set_title(title, parse_math=False)
        axes.set_ylim(bottom=0)
        axes.legend()
        listed = None if checksums is None else f"{checksums}."
        figure.savefig(png := io.BytesIO(), format="png", metadata={"Graphs": listed})
        return png.getvalue()

    def _passes(self, sample: Sample) -> bool:
        """An ill-typed program has no lowering to Relax, so only real Relay gets to judge one."""
        if sample.error and self._backend != "relay":
            return False
        return infer_types(sample.graph, self._backend).verdict is Verdict.OK

    def _add(self, sample: Sample, passed: bool) -> None:
        self._graphs += 1
        self._passed += passed
        self._operators += len(sample.graph.nodes)
        if passed:
            self._diversity.add(sample.graph)
        measures = self._diversity.vertex_diversity, self._diversity.edge_diversity
        self._curve.append((self._operators, *measures))


def _in_the_way(folder: Path, count: int) -> list[Path]:
    """The files under the names of `count` graphs, or of their weights."""
    number = "[0-9]" * len(str(count - 1))
    files = (path for end in ("", ".npz") for path in folder.glob(f"{number}.relay{end}"))
    return sorted(path for path in files if int(path.name.partition(".")[0]) < count)


def _generated_in(folder: Path) -> set[Path]:
    """The files that a run wrote, and that are still as it left them.

    The picture lists them. If it does not, as after a kill, they are the unbroken run of numbered
    files that are laid out as `to_relay` does it.
    """
    if not (folder / PICTURE).exists():
        return set()
    listed = re.search(rb"tEXtGraphs\0([0-9a-f ]*)\.", (folder / PICTURE).read_bytes())
    numbered = (path for path in sorted(folder.glob("*.relay")) if path.stem.isdecimal())
    bare = [path for path in numbered if path.is_file() and not Path(f"{path}.npz").exists()]
    if listed:
        checksums = set(listed[1].decode().split())
        return {path for path in bare if _checksum(path) in checksums}
    found: set[Path] = set()
    for path in bare:
        number, width = int(path.stem), len(path.stem)
        follows = not number or path.with_stem(f"{number - 1:0{width}}") in found
        if follows and is_printed(path.read_text(errors="replace")):
            found.add(path)
    return found


def _checksum(path: Path) -> str:
    return checksum(path.name.encode() + path.read_bytes())


def _name(number: int, count: int) -> str:
    return f"{number:0{len(str(count - 1))}}.relay"
