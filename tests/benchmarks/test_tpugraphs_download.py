import http.server
import io
import re
import tarfile
import threading
import zlib

import pytest
from tpugraphs_files import write

import relay_gym
from relay_gym.benchmarks.tpugraphs import find_files
from relay_gym.benchmarks.tpugraphs.download import download
from support import cli_json

FOLDER = "npz/tile/xla/valid"


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        if self.path != "/npz_tile_xla_valid.tar":
            return self.send_error(404)
        size, edition = len(server.archive), f'"{zlib.crc32(server.archive)}"'
        asked = re.match(r"bytes=(\d+)-", self.headers.get("Range", ""))
        resumes = asked and server.ranges and self.headers["If-Range"] == edition
        start = int(asked[1]) if resumes else 0
        server.starts.append(start)
        self.send_response(206 if resumes else 200)
        if resumes:
            self.send_header("Content-Range", f"bytes {start}-{size - 1}/{size}")
        self.send_header("Content-Length", str(size - start))
        self.send_header("ETag", edition)
        self.end_headers()
        self.wfile.write(server.archive[start : server.cut])
        server.cut = None
        return None

    def log_message(self, *arguments):
        pass


def tar(members):
    """Each member is its content, or the target of a link."""
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            if isinstance(content, str):
                member.type, member.linkname = tarfile.SYMTYPE, content
                archive.addfile(member)
            else:
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.archive = tar({f"{FOLDER}/a.npz": b"a" * 5000, f"./{FOLDER}/b.npz": b"b" * 5000})
        server.ranges, server.cut, server.starts = True, None, []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def fetch(server, folder, **options):
    files = download("tile-xla", "valid", folder, server.url, **options)
    return {path.name: path.read_bytes() for path in files}


WHOLE = {"a.npz": b"a" * 5000, "b.npz": b"b" * 5000}


def test_the_command_fills_a_tree_that_can_be_read(server, tmp_path):
    server.archive = tar({f"{FOLDER}/g.npz": write(tmp_path / "g.npz").read_bytes()})
    options = ("--split", "valid", "--out", tmp_path / "data", "--url", server.url)
    assert cli_json("tpugraphs", "download", "tile-xla", *options)[0]["files"] == 1
    [file] = find_files(tmp_path / "data")
    assert (file.collection, file.split, file.load().num_nodes) == ("tile-xla", "valid", 12)


def test_progress_and_no_second_fetch_unless_a_file_is_lost(server, tmp_path):
    seen = []
    assert fetch(server, tmp_path, progress=lambda *both: seen.append(both)) == WHOLE
    assert (seen[0], seen[-1]) == ((0, len(server.archive)), (len(server.archive),) * 2)
    assert fetch(server, tmp_path) == WHOLE and server.starts == [0]
    (tmp_path / FOLDER / "a.npz").unlink()
    assert fetch(server, tmp_path) == WHOLE
    assert not list(tmp_path.rglob("*.part"))


@pytest.mark.parametrize(("ranges", "start"), [(True, 6999), (False, 0)])
def test_resume(server, tmp_path, ranges, start):
    server.ranges, server.cut = ranges, 7000
    with pytest.raises(relay_gym.Error, match=r"broke off at byte 7000.*resume"):
        fetch(server, tmp_path)
    assert not list(tmp_path.rglob("*.npz"))
    assert fetch(server, tmp_path) == WHOLE and server.starts == [0, start]


def test_an_archive_that_changed_meanwhile_starts_again(server, tmp_path):
    server.cut = 3000
    with pytest.raises(relay_gym.Error):
        fetch(server, tmp_path)
    server.archive = tar({f"{FOLDER}/a.npz": b"new" * 3000})
    assert fetch(server, tmp_path) == {"a.npz": b"new" * 3000}


@pytest.mark.parametrize("kind", ["parent", "absolute", "link", "page", "cut", "empty"])
def test_a_bad_archive_writes_nothing(server, tmp_path, kind):
    server.archive = {
        "parent": tar({f"{FOLDER}/a.npz": b"a", "../outside.npz": b"x"}),
        "absolute": tar({str(tmp_path / "outside.npz"): b"x"}),
        "link": tar({"npz": str(tmp_path), "npz/outside.npz": b"x"}),
        "page": b"<html>Please sign in</html>",
        "cut": server.archive[:5632],
        "empty": tar({"README": b"x"}),
    }[kind]
    with pytest.raises(relay_gym.Error, match=r"npz_tile_xla_valid\.tar is no usable archive"):
        fetch(server, tmp_path / "data")
    assert [path.name for path in tmp_path.iterdir()] == ["data"]
    assert not list(tmp_path.rglob("*.npz"))


def test_a_link_out_of_the_folder_is_not_followed(server, tmp_path):
    for name in ("data", "elsewhere"):
        (tmp_path / name).mkdir()
    (tmp_path / "data/npz").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(relay_gym.Error, match="a link leads"):
        fetch(server, tmp_path / "data")
    assert not list((tmp_path / "elsewhere").iterdir())


def test_what_the_server_lacks(server, tmp_path):
    with pytest.raises(relay_gym.Error, match=r"npz_tile_xla_test\.tar: HTTP Error 404"):
        download("tile-xla", "test", tmp_path, server.url)
    with pytest.raises(relay_gym.Error, match="Did you mean 'tile-xla'"):
        download("tile", "test", tmp_path, server.url)


def test_a_strangers_file_is_kept_and_an_equal_one_is_no_obstacle(server, tmp_path):
    (tmp_path / FOLDER).mkdir(parents=True)
    (tmp_path / FOLDER / "a.npz").write_bytes(WHOLE["a.npz"])
    (mine := tmp_path / FOLDER / "b.npz").write_bytes(b"mine")
    with pytest.raises(relay_gym.Error, match=r"b\.npz would be replaced"):
        fetch(server, tmp_path)
    assert mine.rename(tmp_path / "moved").read_bytes() == b"mine"
    assert fetch(server, tmp_path) == WHOLE
