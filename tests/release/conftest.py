import shutil

import pytest

from release.pinning import FIXTURES, FOLDER_URI


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """A copy of what the first release stored, as the working folder."""
    folder = shutil.copytree(FIXTURES / "stored", tmp_path / "stored")
    for path in [*folder.rglob("*.jsonl"), *folder.rglob("*.csv")]:
        path.write_bytes(path.read_bytes().replace(FOLDER_URI.encode(), folder.as_uri().encode()))
    monkeypatch.chdir(folder)
    return folder
