import os
import sys

import pytest
from real_relay import require_relay

from relay_gym.compilers.backends.relay import toolchain
from support import cli, cli_json

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it moves the XDG data folder")


@pytest.fixture
def bare(tmp_path):
    """The environment of a machine with no Relay and no package index."""
    usual = {k: v for k, v in os.environ.items() if k != toolchain.SETTING}
    return usual | {"XDG_DATA_HOME": str(tmp_path), "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": ""}


def doctor(env):
    return {record["name"]: record for record in cli_json("doctor", env=env)}


@pytest.mark.slow
def test_doctor_says_how_to_get_relay(bare):
    report = doctor(bare)
    assert report["relax"]["found"]
    assert report["relax"]["detail"].startswith("apache-tvm 0.")
    assert not report["relay"]["found"]
    assert "relay-gym toolchain install relay" in report["relay"]["detail"]


@pytest.mark.slow
def test_doctor_looks_for_a_c_compiler(bare):
    assert doctor(bare)["c-compiler"]["found"]
    assert not doctor(bare | {"PATH": "", "CC": "", "CXX": ""})["c-compiler"]["found"]


@pytest.mark.slow
def test_the_setting_names_another_interpreter(bare):
    require_relay()
    relay = doctor(bare | {toolchain.SETTING: toolchain.relay_interpreter()})["relay"]
    assert relay["found"]
    assert relay["detail"].startswith("TVM 0.19")
    assert relay["detail"].endswith(f"named by {toolchain.SETTING}")


def test_a_setting_that_is_no_program_is_refused(monkeypatch, tmp_path):
    monkeypatch.setenv(toolchain.SETTING, str(tmp_path))
    with pytest.raises(toolchain.ToolchainError, match="not a program"):
        toolchain.relay_interpreter()


@pytest.mark.slow
def test_a_failed_install_leaves_nothing_behind(bare, tmp_path):
    result = cli("toolchain", "install", "relay", "--if-available", env=bare)
    assert "third party" in result.stderr
    assert "pip finds no build" in result.stderr
    assert result.stdout == "Relay is left out\n"
    assert list((tmp_path / "relay-gym").iterdir()) == []


def test_an_installed_relay_is_kept(bare, tmp_path):
    folder = tmp_path / "relay-gym" / toolchain.relay_folder().name
    (folder / "bin").mkdir(parents=True)
    (folder / "bin" / "python").symlink_to(sys.executable)
    (record,) = cli_json("toolchain", "install", "relay", env=bare)
    assert record == {"installed": True, "folder": str(folder), "build": toolchain.PROVENANCE}


def test_an_unknown_toolchain_is_refused():
    assert "Did you mean 'relay'" in cli("toolchain", "install", "relax", status=2).stderr
