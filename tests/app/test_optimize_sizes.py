"""`optimize --dim n=1,2` builds several sizes into one library."""

import shutil
import subprocess
import sys

import numpy as np
import optimize_graphs as graphs
import pytest

import relay_gym
from relay_gym.envs.replay import replay
from relay_gym.envs.state import load_states
from support import cli, cli_json

PLAIN_TVM = """
import numpy, tvm
main = tvm.relax.VirtualMachine(tvm.runtime.load_module("out/library.so"), tvm.cpu())["main"]
"""
RNG = np.random.default_rng(0)
MAIN = 'def @main(%x: Tensor[(?, 4), float32] /* "n"=2 */)'
EXP = MAIN + " { exp(%x) }"


def layers():
    net = graphs.Network()
    x = net.input("x", (2, 512), symbols=("n", ""))
    x = net.call("nn.relu", net.call("nn.dense", x, net.weight(1024, 512)))
    net.call("nn.dense", x, net.weight(520, 1024))
    return net.build()


def images():
    net = graphs.Network()
    x = net.input("x", (2, 64, 6, 6), symbols=("n", "", "", ""))
    net.convolve(net.call("nn.relu", net.convolve(x, 128, 3)), 1024, 1)
    return net.build()


def optimize(graph, folder, *options, **others):
    relay_gym.save(graph, folder / "a.relay")
    words = "optimize", "a.relay", "--seconds=0", "--threads=1", "--out=out", *options
    return cli_json(*words, cwd=folder, **others)


@pytest.mark.parametrize(
    ("make", "seconds"),
    [(layers, 0), *(pytest.param(*x, marks=pytest.mark.slow) for x in [(images, 0), (layers, 15)])],
)
def test_sizes_share_their_weights(make, seconds, tmp_path):
    graph = make()
    once = sum(weight.data.nbytes for weight in graph.parameters)
    if make is images:  # Winograd's method makes filters larger.
        optimize(graph, tmp_path, "--dim=n=48")
        once = (tmp_path / "out/library.so").stat().st_size
    said = optimize(graph, tmp_path, "--dim=n=1,48", f"--seconds={seconds}")
    assert [each["dims"] for each in said] == [{"n": 1}, {"n": 48}]
    assert (tmp_path / "out/library.so").stat().st_size < 1.15 * once
    programs = [state.benchmark for state in load_states(tmp_path / "out/actions.jsonl")]
    assert programs == [each["benchmark"] for each in said]
    assert len({(tmp_path / f"out/{p.split('/')[-1]}.npz").stat().st_ino for p in programs}) == 1
    model = relay_gym.load_library(tmp_path / "out")
    for shape in model.record["inputs"][0]["shapes"]:
        x = RNG.standard_normal(shape)
        [right] = relay_gym.evaluate(graph, {"x": x})
        np.testing.assert_allclose(model(x)[0], right, atol=1e-4 * abs(right).max())


def test_every_combination_is_picked_by_its_shapes_and_replays_after_a_move(tmp_path):
    net = graphs.Network()
    ids = net.input("ids", (2, 2), "int64", symbols=("batch", "seq"))
    table = net.weight(10, 8)
    net.call("multiply", net.call("take", table, ids, axis=0, mode="fast"), net.input("scale", ()))
    for _ in range(2):  # The second time, it has to know the folder for its own.
        optimize(net.build(), tmp_path, "--dim=batch=1", "--dim=seq=3, 5,3", "--dim=batch=2")
    (tmp_path / "a.relay").unlink()
    model = relay_gym.load_library(moved := shutil.move(tmp_path / "out", tmp_path / "moved"))
    assert model.record["sizes"] == [{"batch": b, "seq": s} for b in (1, 2) for s in (3, 5)]
    for shape in (1, 3), (1, 5), (2, 3), (2, 5):
        data = RNG.integers(10, size=shape)
        np.testing.assert_array_equal(model(data, 2)[0], 2 * table.data[data])
        with pytest.raises(ValueError, match="out of range"):
            model(data + 10, 2)
    with pytest.raises(relay_gym.Error, match=r"\(2, 5\), scale \(\) for batch=2 seq=5.*\(2, 4\)"):
        model(np.zeros((2, 4)), 2)
    states = load_states(moved / "actions.jsonl")
    assert len(states) == 4 and replay(states[-1], tolerance=1e9).reproduced
    assert (moved / "plan.txt").read_text().count("size: batch=") == 4


@pytest.mark.slow
def test_main_picks_the_size_in_plain_tvm(tmp_path):
    optimize(relay_gym.parse(EXP), tmp_path, "--dim=n=2,3")
    code = "for n in 2, 3, 4: print(main(numpy.zeros((n, 4), 'f'))[0].numpy().sum())"
    words = sys.executable, "-c", PLAIN_TVM + code
    done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.split() == ["8.0", "12.0"] and "[(2, 4)] or [(3, 4)]" in done.stderr


def test_the_users_data_is_cut_or_repeated_for_each_size(tmp_path):
    np.savez(tmp_path / "mine.npz", x=np.full((3, 4), 30.1))
    said = optimize(relay_gym.parse(EXP), tmp_path, "--dim=n=2,5", "--inputs=mine.npz")
    assert [each["largest_error"] > 1 for each in said] == [True, True]


def test_one_size_that_fails_leaves_no_library(tmp_path):
    text = MAIN + " { divide(1f, subtract(square(sqrt(%x)), %x)) }"
    [said] = optimize(relay_gym.parse(text), tmp_path, "--dim=n=2,5", status=1)
    assert (said["dims"], said["verdict"]) == ({"n": 5}, "inconclusive")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--dim=n=2,x"], "not 'x'"),
        (["--dim=n=2,0"], "at least 1"),
        (["--dim=n="], "whole number"),
        (["--dim=2,3"], "NAME=VALUE"),
        (["--dim=m=2,3"], "'m'"),
        (["--dim=n=1,2,3,4,5", "--dim=m=1,2,3,4"], "20 combinations"),
        (["--dim=n=2,3", "--env=Optimize-v0"], "several sizes"),
        (["--dim=n=2,3", "--search=random"], "several sizes"),
    ],
)
def test_bad_sizes_are_named(options, message, tmp_path):
    (tmp_path / "a.relay").write_text(EXP)
    assert message in cli("optimize", tmp_path / "a.relay", *options, status=2).stderr
