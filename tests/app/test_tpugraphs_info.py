import json

from tpugraphs_files import write

from support import cli, cli_json, shared


def test_info_describes_each_graph():
    lines = cli_json("tpugraphs", "info", shared("tpugraphs/npz/layout/xla/random"))
    keys = ("split", "nodes", "configurable", "configs", "unique_configs", "labelled")
    assert [[line[key] for key in keys] for line in lines] == [
        ["test", 490, 38, 1000, 1000, False],
        ["train", 1277, 62, 20, 1, True],
    ]


def test_info_prints_a_table():
    header, line = cli(
        "tpugraphs", "info", shared("tpugraphs/npz/tile/xla/valid")
    ).stdout.splitlines()
    assert dict(zip(header.split(), line.split(), strict=True))["unique_configs"] == "8"


def test_info_goes_on_after_a_bad_file(tmp_path):
    write(tmp_path / "bad.npz", edge_index=None)
    write(tmp_path / "good.npz")
    result = cli("tpugraphs", "info", tmp_path, "--json", status=2)
    assert "bad.npz: the key edge_index is missing" in result.stderr
    assert json.loads(result.stdout)["file"] == str(tmp_path / "good.npz")
