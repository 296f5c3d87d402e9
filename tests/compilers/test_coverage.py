import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from relay_gym.compilers.backends import Pipeline
from relay_gym.compilers.coverage import (
    Coverage,
    CoverageUnavailable,
    blocks_reached,
    by_file,
    coverage_if_possible,
    sites_of,
)
from relay_gym.compilers.coverage import sites as tables
from relay_gym.compilers.oracle import check
from relay_gym.compilers.runtime.pool import LocalPool, use_pool
from relay_gym.core.errors import Notice
from relay_gym.graph.text import parse
from support import require
from wrong_passes import wrong_passes

require(os.uname().machine == "x86_64", "coverage needs x86-64")
pytestmark = pytest.mark.slow  # The first use of coverage disassembles TVM's libraries.

CHAIN = parse("def @main(%x: Tensor[(2, 2), float32]) { tanh(exp(%x)) }")
WRONG = parse(
    "def @main(%x: Tensor[(2, 2), float32], %w: Tensor[(2), float32]) {"
    " nn.layer_norm(%x, %w, %w, center=False) }"
)


def test_a_pass_reaches_the_blocks_of_its_own_file():
    def fusing(passes):
        reached = blocks_reached(CHAIN, Pipeline(passes=passes))
        return by_file(sites_of().files, reached)["relax/transform/fuse_tir.cc"].reached

    assert fusing(["FuseOps"]) > 500 + 2 * fusing([])


def test_equal_jobs_reach_nearly_the_same_blocks():
    first, second = blocks_reached(CHAIN), blocks_reached(CHAIN)
    assert len(np.setxor1d(first, second)) < len(first) / 20


def test_the_steady_blocks_hardly_depend_on_the_process():
    here = blocks_reached(WRONG, steady=True)
    with use_pool(LocalPool(1)):
        there = blocks_reached(WRONG, steady=True)
    assert len(np.setxor1d(here, there)) < 50
    assert len(here) > 0.7 * len(blocks_reached(WRONG))


def test_only_new_sites_are_reported_and_python_lines_are_among_them():
    coverage, counts = Coverage(), []
    for passes in [(), (), ("FastMathTransform",)]:
        with coverage.recording() as new:
            check(CHAIN, Pipeline(passes=passes), cache=False)
        counts.append(len(new))
    assert counts[1] < counts[0] / 20
    assert coverage.blocks + coverage.lines == sum(counts)
    assert by_file(coverage.sites.files, np.array(new))["relax/transform/fast_math.py"].reached > 5


def segfault(module):
    import ctypes

    ctypes.string_at(0)


def trap(module):
    import signal

    signal.raise_signal(signal.SIGTRAP)


def own_breakpoint(module):
    import ctypes
    import mmap

    page = mmap.mmap(-1, 4096, prot=mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
    page[:2] = b"\xcc\xc3"
    ctypes.CFUNCTYPE(None)(ctypes.addressof(ctypes.c_char.from_buffer(page)))()


@pytest.mark.parametrize(
    ("transform", "cause"), [(segfault, "SIGSEGV"), (trap, "SIGTRAP"), (own_breakpoint, "SIGTRAP")]
)
def test_a_crash_is_still_a_crash_and_what_came_before_it_counts(transform, cause):
    with wrong_passes(Trouble=transform), Coverage().recording() as new:
        report = check(CHAIN, Pipeline(passes=["Trouble"]), cache=False)
    assert (report.verdict, report.blamed) == ("crash", "pass:Trouble")
    assert cause in report.message
    assert len(new) > 1000


def test_verdicts_stay_the_same():
    with Coverage().recording():
        watched = check(WRONG, cache=False)
    plain = check(WRONG, cache=False)
    assert plain.verdict == "wrong-result"
    assert (watched.signature, watched.message) == (plain.signature, plain.message)


def test_a_damaged_table_is_never_used():
    folder = sites_of().folder
    table = folder / "blocks.npy"
    whole = table.read_bytes()
    damaged = folder / "damaged"
    damaged.write_bytes(whole[:-4] + b"\1\0\0\0")
    damaged.replace(table)
    tables._sites.cache_clear()
    assert sites_of().folder == folder
    assert table.read_bytes() == whole


def test_without_a_c_compiler_a_notice_says_so(tmp_path, monkeypatch):
    monkeypatch.setenv("RELAY_GYM_CACHE", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.warns(Notice, match="without coverage: it needs a C compiler"):
        assert coverage_if_possible("relax") is None
    with pytest.raises(CoverageUnavailable):
        blocks_reached(CHAIN)


def test_a_job_leaves_no_file_of_marks_mapped(tmp_path):
    """With no library to watch, nothing is patched."""
    source = Path(tables.__file__).with_name("worker") / "traps.c"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", tmp_path / "traps.so"], check=True)
    (tmp_path / "sites.json").write_text('{"libraries": [], "lines": {}}')
    (tmp_path / "marks").write_bytes(bytes(8))
    np.save(tmp_path / "blocks.npy", np.zeros(1, "u4"))
    script = """
import gc, os
from relay_gym.compilers.coverage.worker.tracing import traced
gc.disable()
assert traced(os.getcwd(), "marks", "json:loads", {"s": "1"}) == 1
assert os.path.abspath("marks") not in open("/proc/self/maps").read()
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
