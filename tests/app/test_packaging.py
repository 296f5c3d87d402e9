import configparser
import shutil
import subprocess
import sys
import zipfile

import pytest

import relay_gym
from support import ROOT, cli


@pytest.mark.slow
def test_the_wheel_holds_every_file_and_nothing_outside_the_package(tmp_path):
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    folders = dict(
        line.split(" = ") for line in setup["options"]["package_dir"].strip().split("\n")
    )
    expected = set()
    for package, folder in folders.items():
        shutil.copytree(
            ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__")
        )
        files = (path for path in (tmp_path / folder).rglob("*") if path.is_file())
        expected |= {
            f"{package.replace('.', '/')}/{f.relative_to(tmp_path / folder)}" for f in files
        }
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation"]
    subprocess.run(build, cwd=tmp_path, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
    assert setup["metadata"]["version"] == relay_gym.__version__


def test_every_public_name_exists():
    assert all(hasattr(relay_gym, name) for name in dir(relay_gym))
    assert not hasattr(relay_gym, "nothing")


def test_help_loads_nothing_heavy():
    code = "import sys; from relay_gym import cli; cli.build_app(); print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not loaded & {"tvm", "torch", "matplotlib", "scipy", "networkx", "rich"}
    assert "train" in cli("--help").stdout
