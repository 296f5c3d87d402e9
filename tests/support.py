"""Helpers that tests in several layers use."""

import json
import os
import subprocess
import sys
import time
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
