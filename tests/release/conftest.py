import shutil

import pytest

from release.pinning import FIXTURES, FOLDER_URI


def working_copy(release, tmp_path, monkeypatch):
    folder = shutil.copytree(FIXTURES / release / "stored", tmp_path / "stored")
    for path in [*folder.rglob("*.jsonl"), *folder.rglob("*.csv")]:
        path.write_bytes(path.read_bytes().replace(FOLDER_URI.encode(), folder.as_uri().encode()))
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """A copy of what the first release stored, as the working folder."""
    return working_copy(".", tmp_path, monkeypatch)


@pytest.fixture
def stored_v1(tmp_path, monkeypatch):
    """The same for the release that brought each task's v1."""
    return working_copy("v1", tmp_path, monkeypatch)
