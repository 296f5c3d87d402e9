"""Debian 12's own Python is 3.11.2, whose `re` mishandles a possessive quantifier on a group."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import relay_gym
from support import ROOT

SYSTEM_PYTHON = Path("/usr/bin/python3")


@pytest.mark.slow
def test_the_parsers_tests_pass_on_the_systems_python():
    if not SYSTEM_PYTHON.exists():
        pytest.skip(f"there is no {SYSTEM_PYTHON}")
    ask = "import sysconfig; print(sysconfig.get_config_var('SOABI'))"
    abi = subprocess.check_output([SYSTEM_PYTHON, "-c", ask], text=True).strip()
    if abi != sysconfig.get_config_var("SOABI"):
        pytest.skip(f"{SYSTEM_PYTHON} is {abi}, and cannot load this environment's packages")
    paths = [str(Path(relay_gym.__file__).parents[1]), *(p for p in sys.path if "-packages" in p)]
    result = subprocess.run(
        [SYSTEM_PYTHON, "-m", "pytest", "-qx", "-pno:cacheprovider", "graph/test_relay_text.py"],
        cwd=ROOT / "tests",
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
