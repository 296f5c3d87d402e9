"""Helpers that tests in several layers use."""

import contextlib
import importlib.util
import io
import json
import os
import signal
import subprocess
import sys
import time
import venv
import warnings
from pathlib import Path
from unittest import mock

import pytest

import relay_gym.cli
from relay_gym.compilers.runtime import pool as pools

ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared"

USUAL_VARIABLES = {}
"""Our environment variables, as conftest.py sets them for all tests."""
_USUAL_POOL = pools.current_pool()


def require(condition, reason):
    """Skip for want of something optional, except in CI, where everything must run."""
    if not condition:
        if os.environ.get("CI"):
            pytest.fail(reason)
        pytest.skip(reason, allow_module_level=True)


def shared(relative):
    """A path in the outside test data."""
    path = SHARED / relative
    require(path.exists(), f"the outside test data ../shared/{relative} is absent")
    return path


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return state.stdout.strip()[:1] not in ("", "Z")


def our_variables():
    return {name: value for name, value in os.environ.items() if name.startswith("RELAY_GYM_")}


def cli(*arguments, status=0, cwd=".", own_process=False, **options):
    """Run `relay-gym`, and check its exit status and that it has no traceback.

    It runs in this process, which has imported everything and has its workers, and so saves
    seconds. It gets a new Python for `own_process`, for an option of `subprocess.run` such as
    `env`, and where the test has changed one of our environment variables.
    """
    words = list(map(str, arguments))
    if own_process or options or our_variables() != USUAL_VARIABLES:
        command = [sys.executable, "-m", "relay_gym.cli", *words]
        result = subprocess.run(command, capture_output=True, text=True, cwd=cwd, **options)
    else:
        with contextlib.chdir(cwd):
            result = _run_here(words)
    assert result.returncode == status, result.stdout + result.stderr
    assert "Traceback" not in result.stderr, result.stderr
    return result


def _run_here(words):
    """Call the command's `main`, and undo what it sets for the whole process."""
    out, err = io.StringIO(), io.StringIO()
    with (
        contextlib.ExitStack() as undo,
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        mock.patch.object(sys, "argv", ["relay-gym", *words]),
        mock.patch.object(pools, "use_pool", _use_kept_pool),
        mock.patch.object(warnings, "formatwarning", warnings.formatwarning),
        warnings.catch_warnings(),
        pytest.raises(SystemExit) as ended,
    ):
        for number in (signal.SIGINT, signal.SIGTERM):
            undo.callback(signal.signal, number, signal.getsignal(number))
        warnings.simplefilter("ignore", DeprecationWarning)
        warnings.showwarning = lambda *about: err.write(warnings.formatwarning(*about[:4]))
        relay_gym.cli.main()
    return subprocess.CompletedProcess(words, ended.value.code or 0, out.getvalue(), err.getvalue())


def _use_kept_pool(pool, use_pool=pools.use_pool):
    """Commands get the usual pool's workers, so that TVM is not imported for each."""
    if isinstance(pool, pools.LocalPool):
        for name in ("_lock", "_servers", "_idle", "_workers"):
            setattr(pool, name, getattr(_USUAL_POOL, name))
        pool.close = lambda: None
    return use_pool(pool)


def cli_json(*arguments, **options):
    """The records that a command prints under `--json`."""
    return [json.loads(line) for line in cli(*arguments, "--json", **options).stdout.splitlines()]


def other_build(folder):
    """A bare Python with our TVM, in which `FuseTransposeMatmul` does nothing."""
    venv.create(folder, symlinks=True)
    [packages] = folder.glob("lib/python*/site-packages")
    ours = Path(importlib.util.find_spec("tvm").origin).parents[1]
    for pattern in ("tvm*", "apache_tvm*", "numpy*", "ml_dtypes*", "typing_extensions*"):
        for path in ours.glob(pattern):
            (packages / path.name).symlink_to(path)
    (packages / "sitecustomize.py").write_text(
        "import tvm.relax\n"
        "tvm.__version__ += '+mine'\n"
        "tvm.relax.transform.FuseTransposeMatmul = lambda: lambda module: module\n"
    )
    return folder / "bin" / "python"
