import copy
import dataclasses
import inspect

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import relay_gym
from relay_gym import trace
from relay_gym.graph.tracing import TraceError
from relay_gym.graph.tracing.nesting import leaves

IMAGE, SEQUENCE = (2, 4, 6, 7), (2, 5, 8)


def data(seed, shape=SEQUENCE):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def check(program, shape=SEQUENCE):
    """Trace on one input and compare on another, so that nothing frozen can pass."""
    graph = trace(program, data(1, shape))
    wanted = [tensor for tensor in leaves(program(data(2, shape))) if tensor is not None]
    got = relay_gym.evaluate(graph, {graph.inputs[0].name: data(2, shape).numpy()})
    for a, b in zip(got, wanted, strict=True):
        np.testing.assert_allclose(a, b.detach().numpy(), rtol=1e-4, atol=2e-5, strict=True)
    return graph


def prepared(module):
    """In eval mode, with no weight left at a neutral 0 or 1."""
    for seed, (name, tensor) in enumerate(module.state_dict().items()):
        if tensor.is_floating_point():
            values = data(seed, tensor.shape) / 3
            tensor.copy_(values.abs() + 0.5 if "var" in name else values)
    return module.eval()


def ids(x, limit=5):
    return (x.abs() * 10).long() % limit


ACTIVATIONS = (
    "ReLU ReLU6 LeakyReLU PReLU ELU SELU CELU GELU SiLU Mish Hardswish Hardsigmoid Hardtanh "
    "Softplus Softsign Tanh Sigmoid LogSigmoid Tanhshrink Softshrink Hardshrink GLU Dropout"
)
MODULES = {
    **{name: (getattr(nn, name), SEQUENCE) for name in ACTIVATIONS.split()},
    "conv1d": (lambda: nn.Conv1d(5, 3, 2, padding="same", dilation=3), SEQUENCE),
    "conv2d": (lambda: nn.Conv2d(4, 6, (3, 2), 2, (1, 0), groups=2), IMAGE),
    "conv2d unbatched": (lambda: nn.Conv2d(2, 3, 3, padding=1, padding_mode="circular"), SEQUENCE),
    "conv3d": (lambda: nn.Conv3d(2, 3, 2, bias=False), IMAGE),
    "transposed": (lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), IMAGE),
    "weight norm": (lambda: nn.utils.parametrizations.weight_norm(nn.Conv1d(5, 3, 2)), SEQUENCE),
    "batch norm": (lambda: nn.BatchNorm2d(4), IMAGE),
    "batch statistics": (
        lambda: nn.BatchNorm1d(5, affine=False, track_running_stats=False),
        SEQUENCE,
    ),
    "layer norm": (lambda: nn.LayerNorm((5, 8)), SEQUENCE),
    "group norm": (lambda: nn.GroupNorm(2, 4), IMAGE),
    "instance norm": (lambda: nn.InstanceNorm2d(4, affine=True), IMAGE),
    "rms norm": (lambda: nn.RMSNorm(8), SEQUENCE),
    "local norm": (lambda: nn.LocalResponseNorm(3), IMAGE),
    "channel prelu": (lambda: nn.PReLU(4), IMAGE),
    "max pool": (lambda: nn.MaxPool2d(2, 2, 1, ceil_mode=True), IMAGE),
    "max pool 1d": (lambda: nn.MaxPool1d(3, dilation=2), SEQUENCE),
    "avg pool": (lambda: nn.AvgPool2d(3, 2, 1, ceil_mode=True), IMAGE),
    "avg pool unbatched": (lambda: nn.AvgPool2d(3, 1, 1, count_include_pad=False), SEQUENCE),
    "adaptive": (
        lambda: nn.Sequential(nn.AdaptiveAvgPool2d((4, 5)), nn.AdaptiveMaxPool2d(1)),
        IMAGE,
    ),
    "adaptive 1d": (
        lambda: nn.Sequential(nn.AdaptiveMaxPool1d(3), nn.AdaptiveAvgPool1d(1)),
        SEQUENCE,
    ),
    "shuffles": (lambda: nn.Sequential(nn.ChannelShuffle(2), nn.PixelShuffle(2)), IMAGE),
    "unfold": (lambda: nn.Sequential(nn.Unfold(2), nn.Fold((6, 7), 2)), IMAGE),
    "lstm": (lambda: nn.LSTM(8, 4, 2, batch_first=True, bidirectional=True), SEQUENCE),
    "gru": (lambda: nn.GRU(8, 4), SEQUENCE),
    "rnn": (lambda: nn.RNN(8, 4), SEQUENCE),
    "lstm cell": (lambda: nn.LSTMCell(8, 4), (3, 8)),
    "gru cell": (lambda: nn.GRUCell(8, 4), (3, 8)),
    "encoder": (
        lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2),
        SEQUENCE,
    ),
}

ATTENTION = prepared(nn.MultiheadAttention(8, 2, batch_first=True))
DECODER = prepared(nn.TransformerDecoderLayer(8, 2, 16, batch_first=True))
ENCODER = prepared(MODULES["encoder"][0]())
TABLE = prepared(nn.Embedding(5, 3, padding_idx=0))
sdpa = F.scaled_dot_product_attention


def padding(x):
    return (x[..., 0] > 0) & (torch.arange(5) > 2)


FUNCTIONS = {
    "arithmetic": lambda x: (1 - x, 2 / x, x.add(x, alpha=2), x**2, 2**x, x.abs().rsqrt(), x % 0.7),
    "integers": lambda x: (
        ids(x) // -2,
        ids(x) / 2,
        ids(x).div(2, rounding_mode="trunc"),
        ids(x) > 1.5,
    ),
    "logic": lambda x: ((x > 0) & ~(x > 1), torch.where(x > 0, x, 0), x.isnan(), (x > 0).any(1)),
    "clamps": lambda x: (x.clamp(0), x.clamp(x[0], x[1]), x.masked_fill(x > 0, 2), x.nan_to_num()),
    "composed": lambda x: (x.lerp(x.exp(), 0.3), x.addcmul(x, x), x.sigmoid().logit(), x.round()),
    "reductions": lambda x: (
        x.sum(),
        x.mean((0, 2), True),
        x.amax(1),
        x.max(),
        x.prod(0),
        x.max(x[0]),
    ),
    "statistics": lambda x: (x.var(1), x.std(), torch.var_mean(x, 0), x.logsumexp(1), x.cumsum(1)),
    "positions": lambda x: (x.max(1), x.min(-1, keepdim=True), x.argmax(), x.argmin(0)),
    "inverses": lambda x: ((x / 4).asin(), (x / 4).acos(), x.atan(), x.atan2(x[0]), x.sinh()),
    "bits": lambda x: (ids(x) & 3, ids(x) | 4, ~ids(x) ^ 6, ids(x) << 2, ids(x) >> 1),
    "sorts": lambda x: (x.sort(), x.argsort(1, True), ids(x).sort(stable=True, descending=True)),
    "tops": lambda x: (x.topk(3), x.topk(2, 1, largest=False), x.sum().topk(1), x.sum().sort()),
    "searches": lambda x: (
        torch.bucketize(x, torch.arange(3.0), right=True),
        torch.searchsorted(x[0, 0].sort().values, x, side="right", out_int32=True),
    ),
    "norms": lambda x: (F.normalize(x), x.norm(1, dim=1), F.cosine_similarity(x, x.exp())),
    "products": lambda x: (
        x @ x.mT,
        x @ x[0, 0],
        torch.einsum("bij,bkj->bki", x, x),
        x[0].t() @ x[1],
    ),
    "scaled products": lambda x: (x.baddbmm(x @ x.mT, x, beta=2, alpha=3), x[0, 0].outer(x[1, 0])),
    "softmaxes": lambda x: (x.softmax(1), x.log_softmax(-1), F.gelu(x, approximate="tanh")),
    "shapes": lambda x: (
        x.permute(2, 0, 1).reshape(4, -1),
        x[0, ::2, None, -3:],
        x.expand(2, -1, -1, -1),
    ),
    "parts": lambda x: (x.chunk(3, 2), x.split([1, 4], 1), x.unbind(), torch.stack([x, x], -1)),
    "rearranging": lambda x: (
        x.flip(1),
        x.sum().flip(0),
        x.sum().repeat(2, 2),
        x.roll((2, 1), (-1, 1)),
        x.repeat(1, 2, 1),
        x.repeat_interleave(2, 1),
    ),
    "odd views": lambda x: (
        x.diagonal(1, 1, 2),
        x.unfold(2, 3, 2),
        x.as_strided((3, 3), (2, 5), 1),
    ),
    "indices": lambda x: (
        x[:, ids(x[0, 0])],
        x[[1, 0], :, [2, -1]],
        x[:, torch.arange(5) > 2],
        x.tril(),
    ),
    "gathers": lambda x: (
        x.gather(1, ids(x)),
        x.gather(-1, ids(x[:1, :2])),
        x.index_select(2, ids(x[0, 0])),
        F.one_hot(ids(x), 5),
    ),
    "scatters": lambda x: (
        x.scatter_add(1, ids(x), x),
        x.scatter(1, ids(x[:, :1]), 2.0),
        x.index_add(1, ids(x[0, :, 0]), x, alpha=2),
        [x.scatter_reduce(1, ids(x), x, how, include_self=False) for how in ("mean", "amax")],
    ),
    "scalars": lambda x: (
        x.sum().gather(0, ids(x.max(), 1)),
        x.sum().index_select(0, ids(x[0, 0], 1)[:1]),
    ),
    "nan positions": lambda x: x.log().argmax(1),
    "factories": lambda x: (
        x.new_ones(8) + torch.arange(8) * torch.full_like(x, 2) * x + torch.tensor(1.0)
    ),
    "empty parts": lambda x: torch.cat([torch.tensor([]), x[:, :0], x], 1),
    "pads": lambda x: [
        F.pad(x, (2, -1), value=3),
        *(F.pad(x, (1, 2), m) for m in ("reflect", "replicate")),
    ],
    "resizes": lambda x: [
        F.interpolate(x[None], mode=mode, **size)
        for mode in ("nearest", "nearest-exact", "bilinear", "bicubic", "area")
        for size in ({"scale_factor": 2}, {"scale_factor": 1.7}, {"size": (3, 11)})
    ],
    "aligned resizes": lambda x: (
        F.interpolate(x[None], scale_factor=2, mode="bilinear", align_corners=True),
        F.interpolate(x, 5, mode="linear"),
    ),
    "losses": lambda x: (F.mse_loss(x, x.exp()), F.cross_entropy(x, ids(x[:, 0]))),
    "embedding": lambda x: TABLE(ids(x)),
    "attention": lambda x: (sdpa(x, x, x), sdpa(x, x, x, is_causal=True, scale=0.3)),
    "masked attention": lambda x: (sdpa(x, x, x, x[..., :5] > 1), sdpa(x, x, x, x[..., :5])),
    "grouped attention": lambda x: sdpa(x.repeat(1, 2, 1, 1), x[None], x[None], enable_gqa=True),
    "multi-head attention": lambda x: ATTENTION(x, x, x, key_padding_mask=padding(x)),
    "padded encoder": lambda x: ENCODER(x, src_key_padding_mask=padding(x)),
    "decoder": lambda x: DECODER(x, x, nn.Transformer.generate_square_subsequent_mask(5)),
}


@pytest.mark.parametrize("name", MODULES)
def test_a_module_gives_pytorchs_output(name):
    make, shape = MODULES[name]
    check(prepared(make()), shape)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_gives_pytorchs_output(name):
    check(FUNCTIONS[name])


@pytest.mark.parametrize(
    ("function", "operator"),
    [
        (F.gelu, "nn.gelu"),
        (nn.GELU("tanh"), "nn.gelu_tanh"),
        (F.silu, "nn.silu"),
        (nn.RMSNorm(8), "nn.rms_norm"),
        (torch.asinh, "asinh"),
        (lambda x: x.cumsum(1), "cumsum"),
        (lambda x: x.topk(2), "topk"),
        (lambda x: x.sort().values, "sort"),
        (lambda x: x.repeat(1, 2, 1), "tile"),
    ],
)
def test_a_function_that_graphs_have_becomes_that_operator(function, operator):
    assert [node.op for node in check(function).nodes] == [operator]


@pytest.mark.parametrize(
    "program",
    [
        lambda i: TABLE(i),
        lambda i: TABLE.weight[i],
        lambda i: TABLE.weight.index_select(0, i),
        lambda i: TABLE.weight.gather(0, i[None]),
        lambda i: F.one_hot(i, 5),
        lambda i: torch.zeros(5).scatter(0, i, 1),
    ],
)
def test_an_index_past_the_table_is_an_error_as_in_pytorch(program):
    graph = trace(program, torch.tensor([0, 1]))
    [got] = relay_gym.evaluate(graph, {"i": [4, 0]})
    np.testing.assert_array_equal(got, program(torch.tensor([4, 0])).detach())
    for compute in (relay_gym.evaluate, relay_gym.run):
        with pytest.raises(relay_gym.Error, match="index 5 for an axis of size 5"):
            compute(graph, {"i": [5, 0]})


@pytest.mark.slow
def test_sorts_scans_and_indices_are_right_when_compiled():
    def program(x):
        names = "inverses", "bits", "sorts", "tops", "searches", "gathers", "rearranging"
        half, double = x.half(), x.double()
        more = half.cumsum(1), half.sinh(), F.rms_norm(half * 300, [8]), F.rms_norm(double, [8])
        return [FUNCTIONS[name](x) for name in names], more, F.rms_norm(x, x.shape), x.prod(1)

    got = relay_gym.run(trace(program, data(1)), {"x": data(2).numpy()})
    for a, b in zip(got, leaves(program(data(2))), strict=True):
        tolerance = {"float16": 2e-3, "float64": 1e-12}.get(a.dtype.name, 1e-5)
        np.testing.assert_allclose(a, b.numpy(), tolerance, tolerance, strict=True)


def writes(x):
    y = x * 2
    row, flat = y[1], y.view(-1)
    row.add_(1).relu_()
    y[:, ::2, 1] = x[:, :3, 0]
    y.transpose(0, 2)[0] *= 3
    y[y < -1] = 0
    y[:, [0, 2]] -= 1
    y.data.clamp_(max=2)
    y[0].diagonal().zero_()
    torch.exp(x[0, 0], out=y[1, 1])
    out = torch.zeros(3, 8)
    early, top = out + x[0, 0], out[0]
    out[0] = y[0, 0]
    out[1:].fill_(4)
    grown = torch.mul(x, 2, out=torch.empty(0))
    return y, row, flat, early, out, top, grown, x.clone().unsqueeze_(0).transpose_(1, 2)


def test_in_place_writes_reach_every_view():
    check(writes)


def test_rows_that_are_masked_throughout_are_right_when_compiled():
    def program(x):
        mask = x[..., :5] > 1
        return sdpa(x, x, x, mask), sdpa(x, x, x, mask.log()), mask.log().argmax(-1)

    x = data(2)
    assert not (x[..., :5] > 1).any(-1).all()
    got = relay_gym.run(trace(program, data(1)), {"x": x.numpy()})
    for a, b in zip(got, program(x), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5)


def test_high_level_operators_stay_whole_and_parameters_keep_their_names():
    layers = nn.Conv2d(4, 3, 3), nn.BatchNorm2d(3), nn.ReLU(inplace=True), nn.MaxPool2d(2)
    module = prepared(nn.Sequential(*layers, nn.Flatten(), nn.Linear(12, 5), nn.LayerNorm(5)))
    graph = check(module, IMAGE)
    assert [node.op.removeprefix("nn.") for node in graph.nodes] == [
        *("conv2d", "bias_add", "batch_norm", "relu", "max_pool2d"),
        *("reshape", "dense", "bias_add", "layer_norm"),
    ]
    state = {k: v for k, v in module.state_dict().items() if "num_batches" not in k}
    assert [value.name for value in graph.parameters] == list(state)
    for value in graph.parameters:
        np.testing.assert_array_equal(value.data, state[value.name])


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_scripted_module_is_traced_too():
    check(torch.jit.script(prepared(nn.Sequential(nn.Linear(8, 3), nn.ReLU()))))


def test_keyword_examples_and_dataclass_results():
    @dataclasses.dataclass(frozen=True)
    class Result:
        logits: torch.Tensor
        extras: dict

    class Model(nn.Module):
        def forward(self, x, *, mask=None, negate=False):
            x += 1
            return Result(-x if negate else x, {"mask": mask, "none": None})

    example = data(0)
    graph = trace(Model(), example, mask=example > 0, negate=True)
    assert [value.name for value in graph.inputs] == ["x", "mask"]
    assert [node.op for node in graph.nodes] == ["add", "negative"]
    assert len(graph.outputs) == 2
    assert torch.equal(example, data(0))


def test_one_tensor_given_twice_makes_two_inputs():
    example = data(0)
    graph = trace(lambda a, b: a - b, example, example)
    assert graph.nodes[0].inputs == graph.inputs


def test_control_flow_on_what_no_input_affects_is_followed():
    flag = torch.tensor([1.0, 2.0])
    check(lambda x: x * flag.sum().item() if (flag > 0).all() and x.shape[0] == 2 else x)


@pytest.mark.parametrize(
    ("program", "named"),
    [
        (lambda x: x if x.sum() > 0 else -x, r"bool\(\).*control flow"),
        (lambda x: x * x.max().item(), r"\.item\(\)"),
        (lambda x: x * float(x.max()), r"float\(\)"),
        (lambda x: torch.tensor(x.tolist()), r"\.tolist\(\)"),
        (lambda x: torch.tensor([x.sum(), x.max()]), "list of tensors"),
        (lambda x: torch.Tensor([x.sum()]), "depends on the inputs"),
        (lambda x: torch.from_numpy(x.detach().numpy()), r"\.numpy\(\)"),
        (lambda x: x[:, : x.argmax()], "depends on the inputs"),
        (lambda x: x.tensor_split(ids(x[0, 0, :1]), 2), "depends on the inputs"),
        (lambda x: x if torch.equal(x, x) else -x, "torch.equal"),
        (lambda x: torch.cat([x[0, 0], x[x > 100]]), "depends on the data"),
        (lambda x: x.nonzero(), "nonzero.*depends on the data"),
        (lambda x: F.one_hot(ids(x)), "one_hot"),
        (lambda x: x.mode()[0], "aten.mode"),
        (torch.lgamma, "lgamma"),
        (torch.fft.fft, "fft"),
        (lambda x: x.view(torch.int32), "bits"),
        (copy.deepcopy, "cannot be traced"),
        (lambda x: x.bfloat16(), "bfloat16"),
        (lambda x: x + torch.randn_like(x), "random"),
        (lambda x: F.max_pool1d(x, 2, return_indices=True)[1], "indices"),
        (lambda x: sdpa(x, x, x, dropout_p=0.5), "dropout"),
        (nn.Dropout(), r"dropout.*\.eval\(\)"),
        (nn.InstanceNorm1d(5, track_running_stats=True), r"\.eval\(\)"),
    ],
)
def test_what_cannot_be_traced_is_named(program, named):
    with pytest.raises(TraceError, match=named):
        trace(program, data(0))
    assert not torch.is_inference_mode_enabled()
    assert not torch.compiler.is_compiling()


def test_a_batch_norm_in_training_mode_is_refused_before_it_changes():
    module = nn.BatchNorm1d(5)
    with pytest.raises(TraceError, match=r"\.eval\(\)"):
        trace(module, data(0))
    assert module.num_batches_tracked == 0
    assert not module.running_mean.any()


@pytest.mark.parametrize(
    "call",
    [
        lambda: trace(lambda a, b: a + b, data(0), data(0).numpy()),
        lambda: trace(nn.ReLU(), data(0).numpy()),
        lambda: trace(lambda x: torch.relu(x), data(0).numpy()),
        lambda: trace(lambda x: torch.from_numpy(x), data(0).numpy()),
        lambda: trace(lambda x: x + data(0), data(0).numpy()),
        lambda: trace(lambda x: data(0) + x, data(0).numpy()),
        lambda: trace(lambda x: np.exp(x), data(0)),
        lambda: trace(lambda x: x + np.ones(8), data(0)),
    ],
)
def test_mixing_the_back_ends_is_refused(call):
    with pytest.raises(TraceError, match="NumPy and PyTorch back ends cannot be mixed"):
        call()


@pytest.mark.parametrize("layer", [nn.Linear(7, 2), nn.Linear(8, 2).double(), nn.Conv1d(3, 2, 1)])
def test_a_wrong_shape_or_dtype_fails_at_the_users_line(layer):
    def program(x):
        return layer(x)

    with pytest.raises(TraceError, match="fails on the examples") as caught:
        trace(program, data(0))
    assert str(caught.value).startswith(f"{__file__}:{inspect.getsourcelines(program)[1] + 1}: ")


@pytest.mark.parametrize("example", [torch.ones(5, 6)[1:], torch.ones(6, 4).T])
def test_strides_into_an_example_that_is_a_view_are_refused(example):
    with pytest.raises(TraceError, match="an example is a view"):
        trace(lambda x: (x + 1).as_strided((2, 2), (6, 1), 1), example)
