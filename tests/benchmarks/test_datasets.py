import copy
import itertools
import pickle
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import relay_gym
from relay_gym.benchmarks import (
    SPLITS,
    NamedDataset,
    NumberedDataset,
    get_benchmark,
    get_dataset,
    list_datasets,
    register_dataset,
    registry,
)
from relay_gym.graph.builder import GraphBuilder


@pytest.fixture(autouse=True)
def _private_registry(monkeypatch):
    yield
    registry.DATASETS.clear()


def relu(size):
    builder = GraphBuilder()
    builder.call("nn.relu", builder.input("x", (size,), "float32"))
    return builder.build()


def in_a_new_process(code, data=b""):
    return subprocess.check_output([sys.executable, "-c", code], input=data).decode().split()


def test_a_dataset_loads_nothing_until_asked_and_then_once():
    loads = []
    dataset = register_dataset(NumberedDataset("lazy-v0", lambda n: loads.append(n) or relu(n)))
    benchmark = next(itertools.islice(dataset.benchmarks(), 3, None))
    assert (benchmark.uri, loads) == ("benchmark://lazy-v0/3", [])
    assert benchmark.graph is get_benchmark("lazy-v0/3").graph
    assert loads == [3]
    assert dataset in list_datasets()


@given(st.sets(st.text("ab/. %é\0😀", min_size=1), max_size=40))
def test_splits_partition_a_finite_dataset_in_any_order(names):
    forward, backward = (
        NamedDataset("d-v0", dict.fromkeys(sorted(names, reverse=reverse), dict))
        for reverse in (False, True)
    )
    parts = [list(forward.split(split).benchmark_uris()) for split in SPLITS]
    assert sorted(itertools.chain(*parts)) == list(forward.benchmark_uris())
    assert parts == [sorted(backward.split(split).benchmark_uris()) for split in SPLITS]
    assert all(parts) or len(names) < 3


def test_splits_partition_an_infinite_dataset():
    whole = get_dataset("generator://constrained-v0")
    parts = [get_dataset(f"{whole.uri}/{split}") for split in SPLITS]
    firsts = [
        itertools.islice(part, count) for part, count in zip(parts, (80, 10, 10), strict=True)
    ]
    assert set(itertools.chain(*firsts)) == set(itertools.islice(whole, 100))
    for seed, part in enumerate(parts):
        drawn = part.random_benchmark(np.random.default_rng(seed))
        assert drawn == part.random_benchmark(seed)
        assert [other for other in parts if drawn in other] == [part]
    with pytest.raises(relay_gym.Error, match="infinite"):
        list(whole)


def test_given_splits_are_kept_and_checked():
    graphs = {"a": relu(1), "b": relu(2)}
    dataset = NamedDataset("d-v0", graphs, splits={"test": ["b"]})
    assert [benchmark.graph for benchmark in dataset.split("test")] == [relu(2)]
    with pytest.raises(relay_gym.Error, match="no benchmarks"):
        dataset.split("train").random_benchmark()
    with pytest.raises(relay_gym.Error, match="both"):
        NamedDataset("d-v0", graphs, splits={"train": ["a"], "test": ["a"]})


def test_a_generated_graph_is_the_same_in_another_process():
    uris = [f"generator://{name}-v0/7" for name in ("constrained", "random", "graphfuzz")]
    code = (
        "from relay_gym.benchmarks import get_benchmark\n"
        f"print(*(get_benchmark(uri).graph.content_hash for uri in {uris}))"
    )
    assert in_a_new_process(code) == [get_benchmark(uri).graph.content_hash for uri in uris]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("generator://constraind-v0/7", "generator://constrained-v0/7"),
        ("generater://constrained-v0/7", "generator://constrained-v0/7"),
        ("constrained-v0/7", "generator://constrained-v0/7"),
        ("generator://constrained-v0/07", "generator://constrained-v0/7"),
        ("generator://constrained-v0/-7", "generator://constrained-v0/7"),
        ("generator://constrained-v0", "generator://constrained-v0/0"),
        ("benchmark://models-v0/resnet81", "benchmark://models-v0/resnet18"),
        ("benchmark://models/resnet18", "benchmark://models-v0/resnet18"),
    ],
)
def test_a_mistyped_uri_suggests_the_nearest(typed, meant):
    with pytest.raises(relay_gym.Error, match=f"Did you mean '{meant}'"):
        get_benchmark(typed)


@pytest.mark.parametrize("junk", [None, 7, "", "://", "file://", "a\0b", "x" * 5000, "memory://0"])
def test_junk_gets_our_error(junk):
    with pytest.raises(relay_gym.Error):
        get_benchmark(junk)


@pytest.mark.parametrize("uri", ["file://x", "a/b"])
def test_some_names_cannot_be_registered(uri):
    with pytest.raises(relay_gym.Error, match="must look like"):
        register_dataset(NumberedDataset(uri, relu))


def test_pickling_carries_a_users_dataset_and_only_names_a_built_in_one():
    dataset = register_dataset(NumberedDataset("squares-v0", lambda n: n * n))
    code = (
        "import pickle, sys; from relay_gym.benchmarks import get_benchmark\n"
        "print(pickle.load(sys.stdin.buffer).load(), get_benchmark('squares-v0/3').load())"
    )
    assert in_a_new_process(code, pickle.dumps(dataset.split("test")[0])) == ["81", "9"]
    built_in = get_dataset("models-v0")
    for benchmark in built_in[0], built_in.split("train")[0]:
        assert pickle.loads(pickle.dumps(benchmark)) == benchmark
        assert len(pickle.dumps(benchmark)) < 400


def test_a_graph_is_a_benchmark_named_by_its_content():
    benchmark = get_benchmark(relu(2))
    assert get_benchmark(benchmark.uri) is get_benchmark(relu(2)) is copy.deepcopy(benchmark)
    assert benchmark != get_benchmark(relu(3))
    data = pickle.dumps(benchmark)
    del benchmark
    benchmark = pickle.loads(data)
    assert get_benchmark(benchmark.uri).graph == relu(2)


def test_other_content_is_not_a_graph():
    with pytest.raises(relay_gym.Error, match="holds a dict, not a Relay graph"):
        _ = NamedDataset("d-v0", {"a": dict})[0].graph


def test_files_and_folders(tmp_path, monkeypatch):
    paths = [tmp_path / "50% a#1.relay", tmp_path / "sub" / "é.relay"]
    for size, path in enumerate([*paths, tmp_path / ".hidden" / "x.relay"], 1):
        relay_gym.save(relu(size), path)
    monkeypatch.chdir(tmp_path)
    dataset = get_dataset(".")
    assert list(dataset.benchmark_uris()) == [path.as_uri() for path in paths]
    for size, path in enumerate(paths, 1):
        for spelling in path, str(path.relative_to(tmp_path)), path.as_uri(), f"file://{path}":
            assert get_benchmark(spelling) in dataset
            assert get_benchmark(spelling).graph == relu(size)
    assert list(get_dataset(dataset.split("train").uri)) == list(dataset.split("train"))
    relay_gym.save(relu(100), paths[0])
    assert get_benchmark(paths[0]).graph == relu(100)
    with pytest.raises(relay_gym.Error, match=r"Did you mean .*é\.relay"):
        get_benchmark("sub/e.relay")
