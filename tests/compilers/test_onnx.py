"""ONNX models, wherever a file of Relay text goes."""

import random
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.reference import ReferenceEvaluator

import relay_gym
from relay_gym.benchmarks import get_dataset
from relay_gym.compilers import loading
from relay_gym.compilers.backends import Pipeline
from relay_gym.core.errors import FormatError, UsageError
from relay_gym.graph.sizes import resized
from relay_gym.graph.text import UnsupportedConstruct
from relay_gym.graph.text.syntax import MAX_OPERATORS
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
    options = ["--inputs", tmp_path / "x.npz", "--out", tmp_path / "small.relay"]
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


def checked(path, **dims):
    return loading.check(loading.source_of(path, dims).read(), Pipeline())


def test_a_model_that_tvm_cannot_build_loads_and_fails_its_check(tmp_path):
    text = """g (float[n] x) => (float[n] y) <int64 zero = {0}, int64 one = {1}> {
      shape = Shape(x)  n = Gather(shape, zero)  places = Range(zero, n, one)
      offsets = Cast <to = 1> (places)  y = Mul(x, offsets)
    }"""
    path = write(tmp_path / "m.onnx", text)
    assert_agrees_with_onnx_runtime(relay_gym.load(path, {"n": 5}), path)
    assert checked(path, n=5).verdict == "compile-error"
    assert "your own module" in cli("reduce", path, "--out", tmp_path / "r.relay", status=2).stderr


def test_sizes_at_which_a_model_is_invalid_are_no_fault_of_tvm(tmp_path):
    text = "g (float[1, 2, h, w] x) => (float[1, 3] y) { f = Flatten(x)  [last] y = MatMul(f, m) }"
    path = write(tmp_path / "m.onnx", text, m=np.ones((32, 3), "f"))
    [record] = cli_json("check", path, status=1)
    assert record["verdict"] == "unsupported"
    assert "'last'" in record["message"]
    assert "--dim h=N --dim w=N" in record["message"]


IMAGE = "float[1, 4, 6, 6] x"
MISREAD = {
    'y = Resize <antialias = 1, mode = "linear"> (x, , , sizes)': {"sizes": [1, 4, 3, 3]},
    'y = AveragePool <kernel_shape = [2, 2], dilations = [2, 2], auto_pad = "SAME_UPPER"> (x)': {},
    "a, y, b = BatchNormalization <training_mode = 1> (x, v, v, v, v)": {"v": [1.0, 2, 3, 4]},
    "y = ConvTranspose <output_shape = [14, 14], strides = [2, 2]> (x, w)": {
        "w": np.arange(36.0).reshape(4, 1, 3, 3)
    },
    "a, y = Dropout(x)": {},
    "y = Dropout(x, ratio, training)": {"ratio": 0.5, "training": True},
    "z = Sub(x, x)  a, y, b = DynamicQuantizeLinear(z)": {},
    "z = Sub(x, x)  i = Div(x, z)  y = IsInf <detect_negative = 0> (i)": {},
    "a, y, b = LayerNormalization(x, v)": {"v": np.ones(6)},
    "z = Sub(x, x)  y = MeanVarianceNormalization(z)": {},
    'y = Pad <mode = "wrap"> (x, pads)': {"pads": [0, 0, 0, -1, 0, 0, 0, 2]},
}


@pytest.mark.parametrize("nodes", MISREAD, ids=lambda nodes: nodes.split("= ")[1][:12])
def test_what_the_importer_misreads_loads_rightly_or_is_refused(tmp_path, nodes):
    arrays = {name: np.asarray(data) for name, data in MISREAD[nodes].items()}
    arrays = {name: x.astype("f") if x.dtype == float else x for name, x in arrays.items()}
    model = onnx.load(write(tmp_path / "m.onnx", f"g ({IMAGE}) => (y) {{ {nodes} }}", **arrays))
    model.graph.node[-1].name = "suspect"
    onnx.save(model := onnx.shape_inference.infer_shapes(model), tmp_path / "m.onnx")
    try:
        graph = relay_gym.load(tmp_path / "m.onnx")
    except relay_gym.Error as error:
        assert "node 'suspect'" in str(error)
        return
    inputs = relay_gym.random_inputs(graph)
    [got] = relay_gym.evaluate(graph, inputs)
    judges = ReferenceEvaluator(model), onnxruntime.InferenceSession(tmp_path / "m.onnx")
    with np.errstate(all="ignore"):  # ONNX's reference cannot crop, and its runtime pads wrongly.
        [wanted] = judges["Pad" in nodes].run(None, inputs)
    np.testing.assert_allclose(got, wanted, rtol=1e-3, atol=1e-4, strict=True)


def test_large_nodes_are_read_rightly_after_a_trial_on_small_tensors(tmp_path):
    text = """g (float[40, 30, 60] x) => (float[40, 30, 60] y, float scale) {
      a, mean = LayerNormalization(x, v)  b = Div(a, v)  c = Softmax <axis = 1> (b)
      y = Add(c, mean)  zeros = Sub(x, x)  q, scale, zero = DynamicQuantizeLinear(zeros)
    }"""
    path = write(tmp_path / "m.onnx", text, v=np.linspace(1, 2, 60, dtype="f"))
    assert_agrees_with_onnx_runtime(relay_gym.load(path), path)


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER", "VALID"])
@pytest.mark.parametrize("op", ["Conv", "ConvTranspose", "MaxPool", "AveragePool"])
def test_auto_pad_is_read(tmp_path, op, mode):
    text = f"""g (float[1, 2, 7, 6] x) => (float[1, 2, h, w] y) {{
      y = {op} <auto_pad = "{mode}", kernel_shape = [2, 3], strides = [2, 2]>
        ({"x, k" if "Conv" in op else "x"})
    }}"""
    path = write(tmp_path / "m.onnx", text, k=np.arange(24, dtype="f").reshape(2, 2, 2, 3))
    assert_agrees_with_onnx_runtime(relay_gym.load(path), path)


def test_each_unnamed_size_is_its_own_and_a_guess_is_known(tmp_path):
    text = 'g (float[?, 3, ?, "a + 1"] "x:0") => (float[?, 3, ?, ?] y) { y = Relu("x:0") }'
    path = write(tmp_path / "m.onnx", text)
    graph = relay_gym.load(path, {"x:0_0": 1, "x:0_2": 9, "a + 1": 8})
    assert graph.inputs[0].shape == (1, 3, 9, 8)
    relay_gym.save(graph, tmp_path / "m.relay")
    assert relay_gym.load(tmp_path / "m.relay", graph.dims) == graph
    assert relay_gym.load(path, {"?": 5, "x:0_0": 1}).inputs[0].shape == (1, 3, 5, 2)
    with pytest.raises(UsageError, match=r"with --dim x:0_2=N --dim 'a \+ 1=N'"):
        loading.source_of(path, {"x:0_0": 1}).read().require_sizes()


def test_a_size_that_matters_only_when_it_is_large_is_fixed(tmp_path):
    text = """g (float[n] x) => (float[n] y) <int64[1] least = {100}> {
      shape = Shape(x)  most = Max(shape, least)  scale = Cast <to = 1> (most)  y = Div(x, scale)
    }"""
    assert relay_gym.load(write(tmp_path / "m.onnx", text)).dims == {}


def test_a_node_that_the_importer_lacks_is_read_by_its_definition(tmp_path):
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 23]>
    g (float[1, 2, 3, 4] x, float[1, 3, 2] cos, float[1, 3, 2] sin) => (float[1, 2, 3, 4] y)
    <bool[3, 3] mask = {1, 0, 0, 1, 1, 0, 1, 0, 1}> {
      q = RotaryEmbedding(x, cos, sin)  y = Attention(q, q, x, mask)
    }""")
    onnx.save(model, path := tmp_path / "m.onnx")
    assert_agrees_with_onnx_runtime(relay_gym.load(path), path)


def test_an_initializer_that_is_also_an_input_can_be_given(tmp_path):
    text = """g (float[2, 3] x, float[3] bias, int64[1] flat) => (float[6] y) {
      a = Add(x, bias)  y = Reshape(a, flat)
    }"""
    path = write(tmp_path / "m.onnx", text, bias=np.ones(3, "f"), flat=np.array([-1]))
    graph, x = relay_gym.load(path), np.ones((2, 3), "f")
    for inputs in ({"x": x}, {"x": x, "bias": np.arange(3, dtype="f")}):
        assert_agrees_with_onnx_runtime(graph, path, inputs, relay_gym.run)
    assert checked(path).verdict == "ok"


def test_a_negative_index_counts_from_the_end(tmp_path):
    text = "g (int64[3] ids) => (float[3, 4] y) { y = Gather(table, ids) }"
    path = write(tmp_path / "m.onnx", text, table=np.arange(20, dtype="f").reshape(5, 4))
    inputs = {"ids": np.array([-1, -5, 4])}
    assert_agrees_with_onnx_runtime(relay_gym.load(path), path, inputs, relay_gym.run)


@pytest.mark.slow
def test_a_library_needs_its_sizes_and_refuses_a_token_id_past_its_table(tmp_path):
    table, out = np.arange(20, dtype="f").reshape(5, 4), tmp_path / "best"
    text = "g (int64[n] ids) => (float[n, 4] y) { y = Gather(table, ids) }"
    command = ["optimize", write(tmp_path / "m.onnx", text, table=table), "--seconds", 0]
    assert "--dim n=N" in cli(*command, status=2).stderr
    cli(*command, "--dim", "n=3", "--threads", 1, "--out", out)
    model = relay_gym.load_library(out)
    np.testing.assert_array_equal(model(ids=np.array([-1, -5, 4]))[0], table[[-1, -5, 4]])
    for bad in (5, -6):
        with pytest.raises(ValueError, match="out of range"):
            model(ids=np.array([0, bad, 1]))


def test_a_model_of_too_many_operators_is_refused(tmp_path):
    model = onnx.load(write(tmp_path / "m.onnx", "g (float x) => (float y) { y = Neg(x) }"))
    model.graph.node.extend([model.graph.node[0]] * MAX_OPERATORS)
    onnx.save(model, tmp_path / "m.onnx")
    with pytest.raises(FormatError, match="limited to 100,000 operators"):
        relay_gym.load(tmp_path / "m.onnx")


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
        (
            "g (float[2] x, int32 axis) => (float[2] y) { [total] y = CumSum(x, axis) }",
            UnsupportedConstruct,
            "CumSum node 'total'",
        ),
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


@pytest.mark.slow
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


def test_links_in_a_hugging_face_cache_are_followed(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots/main/onnx"
    blobs.mkdir()
    snapshot.mkdir(parents=True)
    graph = relay_gym.load(network(snapshot / "net.onnx", external=True))
    for index, file in enumerate(list(snapshot.iterdir())):
        file.rename(blobs / str(index))
        file.symlink_to(f"../../../blobs/{index}")
    assert relay_gym.load(snapshot / "net.onnx") == graph


def test_a_missing_extra_is_named(tmp_path):
    program = "import sys, relay_gym; sys.modules['onnx'] = None; relay_gym.load('m.onnx')"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "needs the onnx extra: pip install 'relay-gym[onnx]'" in result.stderr


@pytest.mark.slow
def test_a_sample_of_the_node_tests_agrees():
    command = [sys.executable, ROOT / "perf/importing.py", "nodes", "--quick"]
    rows = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert [row.endswith("| met |") for row in rows] == [True, True], rows


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", ["resnet18", "mobilenet-v2"])
def test_what_pytorch_exports_agrees_with_onnx_runtime(tmp_path, name):
    import torch

    from relay_gym.benchmarks.suites import models

    module, [image] = models.build(name)
    torch.onnx.export(module, (image[..., :64, :64],), path := tmp_path / "m.onnx", dynamo=False)
    assert_agrees_with_onnx_runtime(relay_gym.load(path), path)


@pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning", "ignore:ONNX Prep"
)
def test_a_masked_transformer_with_dynamic_shapes_agrees_with_onnx_runtime(tmp_path):
    import torch

    class Encoder(torch.nn.TransformerEncoderLayer):
        def forward(self, x, mask):
            places = torch.arange(x.shape[1])
            return super().forward(x + places[:, None], places > places[:, None], mask)

    torch.manual_seed(0)
    x, mask = torch.randn(3, 5, 8), torch.arange(5) >= torch.tensor([[5], [2], [3]])
    axes = dict.fromkeys(("x", "mask"), {0: "batch", 1: "length"})  # noqa: RUF024
    options = {"input_names": list(axes), "dynamic_axes": axes, "dynamo": False}
    module, path = Encoder(8, 2, 16, batch_first=True).eval(), tmp_path / "m.onnx"
    torch.onnx.export(module, (x, mask), path, **options)
    graph = relay_gym.load(path, {"batch": 3, "length": 5})
    assert_agrees_with_onnx_runtime(graph, path, {"x": x.numpy(), "mask": mask.numpy()})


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
    sizes = ["--dim", "batch_size=1", "--dim", "sequence_length=5"]
    assert cli_json("optimize", path, "--seconds", 0, *sizes)[0]["verdict"] == "ok"
