"""Every text file that a command reads goes through `read_text`."""

import pytest

from relay_gym.core.storage import read_text


@pytest.mark.parametrize("text", ["", "é\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_file_is_read_in_silence_even_if_it_is_empty(text, encoding, tmp_path, caplog):
    (tmp_path / "file").write_text(text, encoding)
    assert (read_text(tmp_path / "file"), caplog.records) == (text, [])
