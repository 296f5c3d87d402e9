import io
import os
import pickle
import shutil
import subprocess
import sys
import tracemalloc
import zipfile

import numpy as np
import pytest
from tpugraphs_files import layout_arrays, write

import relay_gym
from relay_gym.benchmarks import get_benchmark, get_dataset, tpugraphs
from relay_gym.benchmarks.tpugraphs import cache, find_files, read
from support import ROOT, shared


@pytest.fixture(autouse=True)
def entries(tmp_path, monkeypatch):
    """Lists the files in a cache that starts empty."""
    monkeypatch.setenv("RELAY_GYM_CACHE", str(tmp_path / "cache"))
    return lambda: sorted(p for p in (tmp_path / "cache").glob("*/*") if p.is_file())


def assert_reads_as_numpy_does(path):
    graph, raw = read(path), dict(np.load(path))
    configs = raw["config_feat"][:, None] if "config_feat" in raw else raw["node_config_feat"]
    np.testing.assert_array_equal(graph.node_features, raw["node_feat"])
    np.testing.assert_array_equal(graph.opcodes, raw["node_opcode"])
    np.testing.assert_array_equal(graph.edges.ravel(), raw["edge_index"].ravel())
    np.testing.assert_array_equal(graph.configurable, raw.get("node_config_ids", []))
    assert np.array_equal(graph.configs(graph.config_of_row), configs)
    assert np.array_equal(graph.config_of_row[graph.first_row], np.arange(graph.num_configs))
    least = {}
    times = raw["config_runtime"] / raw.get("config_runtime_normalizers", 1)
    for row, time in zip(configs, times, strict=True):
        least.setdefault(row.tobytes(), []).append(time or np.inf)
    assert np.nan_to_num(graph.runtimes, nan=np.inf).tolist() == [min(t) for t in least.values()]
    assert graph.labelled == raw["config_runtime"].any()


def test_every_real_file_reads_as_numpy_does():
    files = find_files(shared("tpugraphs"))
    assert len(files) == 28
    for file in files:
        assert_reads_as_numpy_does(file.path)


def test_widths_come_from_the_file():
    graph = read(shared("tpugraphs/derived/cleaned_alexnet.npz"))
    assert (graph.widths, graph.num_rows, graph.num_configs) == ((70, 10), 47712, 29905)


@pytest.mark.parametrize(("values", "unit"), [(2, 1), (9, 1), (100, 1), (100, 0.125)])
def test_any_number_of_distinct_settings(tmp_path, values, unit):
    arrays = layout_arrays(nodes=120, configurable=100, configs=800)
    slots = np.random.default_rng(0).integers(values, size=(800, 100, 4))
    arrays["node_config_feat"][..., :4] = slots * unit
    assert_reads_as_numpy_does(write(tmp_path / "g.npz", arrays))


@pytest.mark.parametrize(
    "save",
    [
        np.asfortranarray,
        lambda array: array.astype(array.dtype.newbyteorder(">")),
        lambda array: array.astype(np.float64),
        lambda array: array.astype(np.int64),
    ],
)
def test_arrays_as_people_save_them(tmp_path, save):
    np.savez(tmp_path / "g.npz", **{key: save(value) for key, value in layout_arrays().items()})
    assert_reads_as_numpy_does(tmp_path / "g.npz")


def test_a_graph_with_no_edges_and_nothing_to_configure(tmp_path):
    path = write(tmp_path / "g.npz", layout_arrays(1, 0), edge_index=[], node_splits=None)
    assert_reads_as_numpy_does(path)
    assert read(path).num_configs == 1


def test_a_run_time_of_zero_is_no_measurement(tmp_path):
    arrays = layout_arrays(configs=4)
    arrays["node_config_feat"][3] = arrays["node_config_feat"][0]
    graph = read(write(tmp_path / "g.npz", arrays, config_runtime=np.array([0, 0, 7, 9])))
    np.testing.assert_array_equal(graph.runtimes, [9, np.nan, 7])
    assert graph.measured.tolist() == [0, 2]


def test_conversion_holds_no_whole_array_and_is_compact(tmp_path, entries):
    path = tmp_path / "g.npz"
    np.savez(path, **layout_arrays(nodes=600, configurable=500, configs=3000))
    tracemalloc.start()
    graph = read(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    whole = 3000 * 500 * 18 * 4
    assert peak < whole / 4
    assert entries()[0].stat().st_size < whole / 50
    assert not graph.runtimes.flags.writeable
    assert len(pickle.dumps(graph)) < 1000
    assert np.array_equal(pickle.loads(pickle.dumps(graph)).configs(7), graph.configs([7]))


def test_the_cache_is_keyed_by_content(tmp_path, entries, monkeypatch):
    path = write(tmp_path / "g.npz")
    before, first = path.stat(), read(path)
    with monkeypatch.context() as patch:
        patch.delattr(cache, "convert")
        assert read(shutil.copy(path, tmp_path / "copy.npz")).path.name == "copy.npz"
    write(path, layout_arrays(seed=1))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert not np.array_equal(read(path).runtimes, first.runtimes)
    assert len(entries()) == 2


def test_a_large_file_is_hashed_once_until_it_changes(tmp_path, monkeypatch):
    path, arrays = tmp_path / "g.npz", layout_arrays(nodes=2000)
    np.savez(path, **arrays)
    before, first = path.stat(), read(path)
    with monkeypatch.context() as patch:
        patch.delattr(cache.hashlib, "file_digest")
        assert np.array_equal(read(path).runtimes, first.runtimes)
    np.savez(path, **arrays | {"config_runtime": arrays["config_runtime"] + 1})
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert np.array_equal(read(path).runtimes, first.runtimes + 1)


@pytest.mark.parametrize("kept", [0, 5, 3000, -3])
def test_a_damaged_entry_is_made_again(tmp_path, entries, kept):
    read(write(tmp_path / "g.npz"))
    entries()[0].write_bytes(entries()[0].read_bytes()[:kept])
    assert_reads_as_numpy_does(tmp_path / "g.npz")


def python(code, *arguments):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    where = {"cwd": ROOT / "tests", "env": os.environ | {"OPENBLAS_NUM_THREADS": "1"}}
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, **where)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_a_full_disk_damages_nothing(tmp_path, entries):
    read(write(tmp_path / "old.npz", layout_arrays(seed=1)))
    before = entries()
    code = """if True:
        import resource, sys
        from relay_gym import Error
        from relay_gym.benchmarks.tpugraphs import read
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        try:
            read(sys.argv[1])
        except Error as error:
            print(error)
    """
    message = python(code, write(tmp_path / "g.npz", layout_arrays(600, 500)))
    assert "cannot write" in message and "RELAY_GYM_CACHE" in message
    assert entries() == before
    assert_reads_as_numpy_does(tmp_path / "g.npz")


def test_a_cache_folder_that_cannot_be_written(tmp_path, monkeypatch):
    path = write(tmp_path / "g.npz")
    monkeypatch.setenv("RELAY_GYM_CACHE", str(path))  # Permissions would not stop root.
    with pytest.raises(relay_gym.Error, match=r"cannot write .*RELAY_GYM_CACHE"):
        read(path)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        *[({key: None}, f"{key} is missing") for key in layout_arrays() if key != "node_splits"],
        ({"edge_index": [[0, 12]]}, "edge_index holds 12, out of the range"),
        ({"edge_index": [[-1, 2]]}, "edge_index holds -1"),
        ({"edge_index": [[0.5, 2]]}, "edge_index holds 0.5"),
        ({"edge_index": [[0, 1, 2]]}, r"edge_index has the shape \(1, 3\), not \(any, 2\)"),
        ({"node_config_ids": [0, 1, 2, 99]}, "node_config_ids holds 99"),
        ({"node_config_ids": [0, 1]}, "node_config_feat has the shape"),
        ({"node_splits": [[0, 13]]}, "node_splits holds 13"),
        ({"node_opcode": np.full(12, 300)}, "node_opcode holds 300"),
        ({"config_runtime": np.ones(29)}, "config_runtime has the shape"),
        ({"config_runtime": np.full(30, -1)}, "negative"),
        ({"node_feat": np.full((12, 3), np.nan)}, "node_feat holds a value that is not a finite"),
        ({"node_feat": np.full((12, 3), None)}, "node_feat holds object"),
        ({"node_config_feat": np.zeros((0, 4, 18))}, "node_config_feat is empty"),
    ],
)
def test_a_bad_array_names_the_file_and_the_cause(tmp_path, entries, changes, cause):
    with pytest.raises(relay_gym.Error, match=f"bad.npz: .*{cause}"):
        read(write(tmp_path / "bad.npz", **changes))
    assert not entries()


def test_a_truncated_file(tmp_path):
    path = write(tmp_path / "cut.npz")
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(relay_gym.Error, match=r"cut\.npz: it is truncated"):
        read(path)


@pytest.mark.parametrize("shape", [(10**12, 4, 18), (10**6, 4, 18), (-1, 4, 18), (10**12, 4, 0)])
def test_an_absurd_declared_size(tmp_path, shape):
    header = io.BytesIO()
    fields = {"descr": "<f4", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(header, fields)
    path = write(tmp_path / "big.npz", node_config_feat=None)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("node_config_feat.npy", header.getvalue() + bytes(288))
    with pytest.raises(relay_gym.Error, match=r"big\.npz: node_config_feat declares"):
        read(path)


FUZZ = """
import io, pathlib, random, resource, sys, warnings, zipfile
import numpy as np
from relay_gym import Error
from relay_gym.benchmarks.tpugraphs import read
from tpugraphs_files import layout_arrays

in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + (300 << 20),) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
warnings.simplefilter("error")
rng = random.Random(0)
layout = layout_arrays(5, 2, 4)
tile = {k: v for k, v in layout.items() if not k.startswith("node_config")}
tile |= {"config_feat": np.eye(4), "config_runtime_normalizers": np.ones(4)}

def garbled(data, span):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(min(span, len(data)))
        data[at : at + rng.choice([1, 1, 4])] = rng.choice([b"9", b"\\xff" * 4, rng.randbytes(1)])
    return bytes(data)

def odd(array):
    shape = rng.choice([array.shape, [rng.randrange(5) for _ in range(rng.randrange(4))]])
    value = np.array(rng.choice([0, 1, -1, 0.5, 1e-320, 1e38, 1e300, 2**63, np.nan, np.inf]))
    with warnings.catch_warnings(action="ignore"):
        return np.full(shape, value.astype(rng.choice("? u1 i1 u8 f2 f4 f8 g c8 U2".split())))

outcomes = []
for case in range(1500):
    arrays, kind, file = rng.choice([layout, tile]), case % 4, io.BytesIO()
    victim = rng.choice(list(arrays))
    with zipfile.ZipFile(file, "w", rng.choice([0, 8])) as archive:
        for key, array in arrays.items():
            np.save(member := io.BytesIO(), odd(array) if (key, kind) == (victim, 0) else array)
            span = {1: 128, 2: 10**6}.get(kind) if key == victim else None
            data = garbled(member.getvalue(), span) if span else member.getvalue()
            archive.writestr(zipfile.ZipInfo(key + ".npy"), data, archive.compression)
    data = garbled(file.getvalue()[::-1], 1000)[::-1] if kind == 3 else file.getvalue()
    (path := pathlib.Path(sys.argv[1], f"{case}.npz")).write_bytes(data)
    try:
        graph = read(path)
    except Error as error:
        assert path.name in str(error), error
        outcomes.append(False)
    else:
        assert np.isfinite(graph.configs(graph.config_of_row)).all(), case
        times = graph.runtimes[graph.measured]
        assert np.isfinite(times).all() and (times > 0).all(), case
        outcomes.append(True)
print(sum(outcomes))
"""


@pytest.mark.slow
def test_only_our_error_comes_out_of_garbled_files(tmp_path):
    assert 100 < int(python(FUZZ, tmp_path)) < 1400


@pytest.mark.parametrize(
    "level",
    ["", "npz_all", "npz_all/npz", "npz_all/npz/layout/xla", "npz_all/npz/layout/xla/random"],
)
def test_any_level_of_a_kaggle_tree(tmp_path, monkeypatch, level):
    collection = tmp_path / "data/npz_all/npz/layout/xla/random"
    for name in ("train/a.npz", "valid/b.2x2.npz", "train/._a.npz"):
        write(collection / name)
    (collection / "loop").symlink_to(collection)
    files = find_files(tmp_path / "data" / level)
    assert [(f.collection, f.split, f.name) for f in files] == [
        ("layout-xla-random", "train", "a"),
        ("layout-xla-random", "valid", "b.2x2"),
    ]
    assert find_files(collection / "valid") == find_files(files[1].path) == files[1:]
    monkeypatch.setenv("RELAY_GYM_TPUGRAPHS", str(tmp_path / "data" / level))
    assert get_benchmark("tpugraphs://layout-xla-random/valid/b.2x2").load().path == files[1].path
    assert find_files("tpugraphs://layout-xla-random/valid") == files[1:]
    assert get_dataset(tmp_path / "data" / level).split("valid")[0].uri == files[1].path.as_uri()


def test_listing_opens_no_file_and_sees_new_ones(tmp_path, monkeypatch, entries):
    monkeypatch.setenv("RELAY_GYM_TPUGRAPHS", str(tmp_path / "data"))
    shipped = ["tpugraphs://layout-cpu-families", "tpugraphs://layout-cpu-shipped"]
    assert [dataset.uri for dataset in tpugraphs.datasets()] == shipped
    write(tmp_path / "data/npz/tile/xla/test/a.npz").write_text("not read yet")
    assert len(get_dataset("tpugraphs://tile-xla/test")) == 1
    assert not entries()


def test_what_is_not_there(tmp_path):
    with pytest.raises(relay_gym.Error, match="no file or folder"):
        find_files(tmp_path / "absent")
    with pytest.raises(relay_gym.Error, match=r"holds no \.npz files"):
        find_files(tmp_path)
    with pytest.raises(relay_gym.Error, match="Did you mean 'layout-xla-default'"):
        find_files(shared("tpugraphs"), "layout-xla-defualt")
    with pytest.raises(relay_gym.Error, match="not a file"):
        read(tmp_path)
