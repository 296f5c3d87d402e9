"""ONNX models, wherever a file of Relay text goes."""

import random
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest

import relay_gym
from relay_gym.benchmarks import get_dataset
from relay_gym.core.errors import FormatError
from relay_gym.graph.sizes import resized
from relay_gym.graph.text import UnsupportedConstruct
from support import ROOT, cli, cli_json


def write(path, text, external=False, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]>\n{text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(v, k) for k, v in weights.items())
    onnx.save(model, path, save_as_external_data=external, location="data", size_threshold=0)
    return path


def network(path, external=False):
    text = """g (float[batch, 2, 6, 6] "input.1") => (float[batch, 5] y)
    <float low = {0}, float high = {6}> {
      c = Conv <pads = [1, 1, 1, 1]> ("input.1", "conv.weight")
      r = Clip(c, low, high)
      f = Flatten(r)
      y = MatMul(f, w)
    }"""
    rng = np.random.default_rng(0)
    shapes = {"conv.weight": (4, 2, 3, 3), "w": (144, 5)}
    return write(path, text, external, **{k: rng.random(v, "f") - 0.5 for k, v in shapes.items()})


def assert_agrees_with_onnx_runtime(graph, path, inputs=None, run=relay_gym.evaluate):
    inputs = inputs or relay_gym.random_inputs(graph)
    expected = onnxruntime.InferenceSession(path).run(None, inputs)
    for got, wanted in zip(run(graph, inputs), expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-3, atol=1e-4, strict=True)


@pytest.mark.parametrize("external", [False, True])
def test_a_model_keeps_its_names_weights_and_unknown_sizes(tmp_path, external):
    path = network(tmp_path / "net.onnx", external)
    assert relay_gym.load(path).dims == {"batch": 2}
    graph = relay_gym.load(path, dims={"batch": 4})
    assert [(v.name, v.shape) for v in graph.inputs] == [("input.1", (4, 2, 6, 6))]
    assert [v.name for v in graph.parameters] == ["conv.weight", "w"]
    relay_gym.save(graph, tmp_path / "net.relay")
    for each in (graph, resized(graph, {"batch": 7}), relay_gym.load(tmp_path / "net.relay")):
        assert_agrees_with_onnx_runtime(each, path)


@pytest.mark.slow
def test_a_model_goes_where_relay_text_goes(tmp_path):
    path = network(tmp_path / "net.onnx")
    assert [line["verdict"] for line in cli_json("check", tmp_path, "--dim", "batch=3")] == ["ok"]
    assert [each.graph for each in get_dataset(tmp_path)] == [relay_gym.load(path)]
    options = ["--seconds", 0, "--threads", 1, "--dim", "batch=1", "--out", tmp_path / "best"]
    [record] = cli_json("optimize", path, *options)
    assert record["verdict"] == "ok"
    assert relay_gym.benchmarks.get_benchmark(record["benchmark"]).graph.inputs[0].shape[0] == 1


def test_a_fault_of_the_build_is_reduced(tmp_path):
    text = "g (float[3] x) => (float[3] y) { a = Neg(x)\n b = Relu(a)\n y = Tanh(b) }"
    np.savez(tmp_path / "x.npz", x=np.array([1, np.nan, 2], "f"))
    options = ["--strict-nan", "--inputs", tmp_path / "x.npz", "--out", tmp_path / "small.relay"]
    [record] = cli_json("reduce", write(tmp_path / "m.onnx", text), *options)
    assert record["ops_after"] < record["ops_before"]


@pytest.mark.slow
def test_faults_of_the_importer_are_reported_as_such(tmp_path):
    wrong = """g (float[1, 1, 3, 3] x, float[1, 2, 3, 3] w) => (float[1, 2, 10, 8] y) {
      a = Relu(x)
      b = ConvTranspose <output_shape = [10, 8], strides = [3, 2]> (a, w)
      y = Neg(b)
    }"""
    failing = (
        "g (float[2] x) => (float[2] y) { c = Constant <value_float = 2.0> ()\n y = Mul(x, c) }"
    )
    paths = write(tmp_path / "a.onnx", wrong), write(tmp_path / "b.onnx", failing)
    first, second = (line["signature"] for line in cli_json("check", *paths, status=1))
    assert first == "wrong-result in import: ConvTranspose"
    assert second.startswith("compile-error in import: ValueError: no value in Constant")
    assert "importer" in cli("reduce", paths[0], "--out", tmp_path / "r.relay", status=2).stderr


def test_a_weight_that_the_importer_must_see_becomes_a_constant(tmp_path):
    text = """g (float[3] x) => (float[5] y) <int64 at = {7}, int64[2] pads = {1, 1}> {
      fill = Gather(table, at)
      y = Pad(x, pads, fill)
    }"""
    path = write(tmp_path / "m.onnx", text, table=np.arange(30, dtype="f"))
    assert_agrees_with_onnx_runtime(relay_gym.load(path), path)


def test_token_ids_are_drawn_within_their_table(tmp_path):
    text = "g (int64[1, 9] ids) => (float[1, 9, 12] y) { y = Gather(table, ids) }"
    path = write(tmp_path / "m.onnx", text, table=np.arange(24, dtype="f").reshape(2, 12))
    assert relay_gym.check(relay_gym.load(path)).verdict == "ok"


def test_an_integer_mask_is_drawn_so_that_the_model_stays_finite(tmp_path):
    text = """g (float[4, 16] x, int64[4, 16] mask) => (float[4, 16] y)
    <float one = {1}, float lowest = {-3.4028235e38}> {
      kept = Cast <to = 1> (mask)
      dropped = Sub(one, kept)
      penalty = Mul(dropped, lowest)
      scores = Add(x, penalty)
      s = Softmax(scores)
      a = Exp(s)  b = Exp(a)  c = Log(b)  d = Log(c)  y = Neg(d)
    }"""
    assert relay_gym.check(relay_gym.load(write(tmp_path / "m.onnx", text))).verdict == "ok"


def test_a_model_with_functions_of_its_own_is_read(tmp_path):
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 20, "mine": 1]>
    g (float[3] x) => (float[3] y) { y = mine.Twice(x) }
    <domain: "mine", opset_import: ["": 20]> Twice (a) => (b) { b = Add(a, a) }""")
    onnx.save(model, path := tmp_path / "m.onnx")
    assert_agrees_with_onnx_runtime(relay_gym.load(path), path)


@pytest.mark.parametrize(
    ("text", "kind", "cause"),
    [
        ("g (float[2, 2] x) => (float y) { y = Det(x) }", UnsupportedConstruct, "Det"),
        ("g (bfloat16[2] x) => (bfloat16[2] y) { y = Neg(x) }", UnsupportedConstruct, "bfloat16"),
        ("g (float[2] x) => (int64[1, n] y) { y = NonZero(x) }", UnsupportedConstruct, "nonzero"),
        ("g (float x) => (int64[0] y) { y = Shape(x) }", UnsupportedConstruct, "without elements"),
        ("g (float[2] x) => (float[2] y) { y = Add(x, z) }", FormatError, "not a valid ONNX"),
        (
            "g (float[2] x, float[3] z) => (float[2] y) { y = Add(x, z) }",
            FormatError,
            "not a valid",
        ),
    ],
)
def test_a_refusal_names_its_cause(tmp_path, text, kind, cause):
    with pytest.raises(kind, match=cause):
        relay_gym.load(write(tmp_path / "m.onnx", text))


def test_a_damaged_file_gets_one_of_our_errors(tmp_path):
    text = "g (float[n, 3] x) => (float[n, 3] y) { a = Softmax <axis = 1> (x)\n y = Mul(a, w) }"
    path = write(tmp_path / "m.onnx", text, w=np.ones(3, "f"))
    whole, rng, refused = path.read_bytes(), random.Random(0), 0
    for content in (b"", whole[: len(whole) // 2], b"version https://git-lfs.github.com/spec/v1\n"):
        path.write_bytes(content)
        with pytest.raises(FormatError, match=r"m\.onnx is not a whole ONNX model"):
            relay_gym.load(path)
    for _ in range(40):
        changed = bytearray(whole)
        changed[rng.randrange(len(whole))] = rng.randrange(256)
        path.write_bytes(changed)
        try:
            relay_gym.load(path)
        except relay_gym.Error:
            refused += 1
    assert refused > 20


@pytest.mark.parametrize("way", ["parent", "absolute", "link", "missing", "short"])
def test_external_data_lies_whole_beside_the_model(tmp_path, way):
    (folder := tmp_path / "model").mkdir()
    path = network(folder / "net.onnx", external=True)
    outside = (folder / "data").rename(tmp_path / "data")
    if way == "link":
        (folder / "data").symlink_to(outside)
    if way == "short":
        (folder / "data").write_bytes(outside.read_bytes()[:-8])
    model = onnx.load(path, load_external_data=False)
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        if entry.key == "location":
            entry.value = {"parent": "../data", "absolute": str(outside)}.get(way, "data")
    path.write_bytes(model.SerializeToString())
    with pytest.raises(FormatError, match=r"net\.onnx"):
        relay_gym.load(path)


def test_a_missing_extra_is_named(tmp_path):
    program = "import sys, relay_gym; sys.modules['onnx'] = None; relay_gym.load('m.onnx')"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "needs the onnx extra: pip install 'relay-gym[onnx]'" in result.stderr


@pytest.mark.slow
def test_a_sample_of_the_node_tests_agrees():
    command = [sys.executable, ROOT / "perf/importing.py", "nodes", "--quick"]
    rows = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert [row.endswith("| met |") for row in rows] == [True, True], rows


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", ["resnet18", "mobilenet-v2"])
def test_what_pytorch_exports_agrees_with_onnx_runtime(tmp_path, name):
    import torch

    from relay_gym.benchmarks.suites import models

    module, [image] = models.build(name)
    torch.onnx.export(module, (image[..., :64, :64],), path := tmp_path / "m.onnx", dynamo=False)
    assert_agrees_with_onnx_runtime(relay_gym.load(path), path)


@pytest.mark.download
def test_minilm_is_checked_and_optimised():
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    graph = relay_gym.load(path, dims={"batch_size": 1, "sequence_length": 5})
    inputs = {
        "input_ids": np.array([[101, 1037, 6251, 1012, 102]]),
        "attention_mask": np.array([[1, 1, 1, 1, 0]]),
        "token_type_ids": np.zeros((1, 5), "int64"),
    }
    assert_agrees_with_onnx_runtime(graph, path, inputs, relay_gym.run)
    assert cli_json("check", path)[0]["verdict"] == "ok"
    assert cli_json("optimize", path, "--seconds", 0)[0]["verdict"] == "ok"
