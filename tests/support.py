"""Helpers that tests in several layers use."""

import importlib.util
import json
import os
import subprocess
import sys
import time
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared"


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


def cli(*arguments, status=0, **options):
    """Run `relay-gym` as a user would, and check its exit status and that it has no traceback."""
    command = [sys.executable, "-m", "relay_gym.cli", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == status, result.stdout + result.stderr
    assert "Traceback" not in result.stderr, result.stderr
    return result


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
