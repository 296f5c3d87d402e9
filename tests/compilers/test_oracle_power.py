"""The oracle must pass what is right, and nothing that is plainly wrong."""

import math

import numpy as np
import pytest
import torch
from spoiling import rounded_at_every_step, spoilt

import relay_gym
from relay_gym.compilers.oracle import Expectation, Judgement, acceptance, judge
from relay_gym.compilers.oracle.acceptance import Acceptance
from relay_gym.compilers.oracle.arguments import choose_arguments
from relay_gym.graph.choices import Bounds
from relay_gym.graph.generators import generate
from relay_gym.graph.inputs import with_inputs
from relay_gym.graph.ir import DTYPES

FAST = relay_gym.Pipeline(opt_level=0)


def for_check(graph):
    expected = Expectation(graph, choose_arguments(graph))
    return expected, expected.arguments


def for_optimize(graph):
    expected = Acceptance(graph)
    return expected, expected.trial.arguments


@pytest.mark.parametrize("oracle", [for_check, for_optimize])
@pytest.mark.parametrize("dtype", DTYPES)
def test_no_spoilt_output_of_a_generated_graph_is_ok(dtype, oracle):
    samples = generate(opset="all-v1", max_ops=6, bounds=Bounds(dtypes=(dtype,)))
    right, wrong = [], []
    for _, sample in zip(range(12), samples, strict=False):
        expected, arguments = oracle(sample.graph)
        outputs = rounded_at_every_step(sample.graph, arguments)
        right.append(expected.judge(outputs).verdict)
        wrong += [expected.judge(bad).verdict for _, _, bad in spoilt(outputs)]
    assert "wrong-result" not in right
    assert right.count("ok") >= 10
    assert "ok" not in wrong
    assert wrong.count("wrong-result") > 0.8 * len(wrong) > 10


def lowest(x):
    return torch.finfo(x.dtype).min


def penalty(x, hidden):
    return hidden.to(x.dtype) * lowest(x)


CAUSAL = torch.ones(6, 6, dtype=torch.bool).tril()
MASKINGS = {
    "infinity": lambda s, m: s.masked_fill(m == 0, -math.inf).softmax(-1),
    "infinity, then scaled": lambda s, m: (s.masked_fill(m == 0, -math.inf) / 3).softmax(-1),
    "lowest": lambda s, m: s.masked_fill(m == 0, lowest(s)).softmax(-1),
    "added": lambda s, m: (s + (1.0 - m.to(s.dtype)) * lowest(s)).softmax(-1),
    "ten thousand": lambda s, m: (s + (1.0 - m.to(s.dtype)) * -1e4).softmax(-1),
    "two that overflow": lambda s, m: (s + penalty(s, m == 0) + penalty(s, ~CAUSAL)).softmax(-1),
    "widened": lambda s, m: (s + penalty(s, m == 0)).softmax(-1, torch.float32).to(s.dtype),
    "logarithm": lambda s, m: (s + (m != 0).to(s.dtype).log()).log_softmax(-1).exp(),
    "by hand": lambda s, m: ((t := s + penalty(s, m == 0)) - t.logsumexp(-1, True)).exp(),
    "sdpa": None,
}


def transformer(masking, dtype):
    """Two layers. It returns its logits, and its last keys as a cache would."""

    def forward(x, mask, w):
        mask = mask[:, None, :]
        for _ in range(2):
            keys = torch.nn.functional.layer_norm(x, (8,)) @ w / 4
            if masking is None:
                x = x + torch.nn.functional.scaled_dot_product_attention(
                    x, keys, keys, (mask != 0) & CAUSAL
                )
            else:
                x = x + masking(x @ keys.mT / 4, mask) @ keys
        return x, keys

    x, w = torch.ones(2, 6, 8, dtype=dtype), torch.ones(8, 8, dtype=dtype)
    return relay_gym.trace(forward, x, torch.ones(2, 6, dtype=torch.int64), w)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("name", MASKINGS)
def test_what_lies_behind_a_mask_is_judged(name, dtype):
    graph = transformer(MASKINGS[name], dtype)
    mask = np.array([[1, 1, 1, 1, 0, 0], [1, 0, 1, 1, 1, 1]])
    expected = Expectation(graph, choose_arguments(graph) | {"mask": mask})
    logits, keys = outputs = rounded_at_every_step(graph, expected.arguments)
    assert (expected.judge(outputs).verdict, expected.share_judged(outputs)) == ("ok", 1)
    filled = [[np.full_like(logits, number), keys] for number in (1000, np.nan)]
    verdicts = [expected.judge(bad).verdict for bad in filled + [s[2] for s in spoilt(outputs)]]
    assert verdicts[:2] == ["wrong-result"] * 2
    assert "ok" not in verdicts
    assert dtype == torch.float16 or set(verdicts) == {"wrong-result"}


@pytest.mark.parametrize("name", ["added", "ten thousand", "sdpa"])
def test_check_chooses_data_that_suits_a_mask(name):
    report = relay_gym.check(transformer(MASKINGS[name], torch.float32), FAST)
    assert (report.verdict, report.judged) == ("ok", 1)


def test_a_row_that_is_all_masked_is_judged_too():
    for name in ("sdpa", "added"):
        graph = transformer(MASKINGS[name], torch.float32)
        mask = np.array([[0, 0, 1, 1, 1, 1], [0] * 6])
        expected = Expectation(graph, choose_arguments(graph) | {"mask": mask})
        outputs = rounded_at_every_step(graph, expected.arguments)
        assert expected.judge(outputs).verdict == "ok"
        assert {expected.judge(s[2]).verdict for s in spoilt(outputs)} == {"wrong-result"}


def test_check_chooses_indices_that_lie_within_their_table():
    graph = relay_gym.parse(
        "def @main(%x: Tensor[(2), float32], %i: Tensor[(50), int64]) { gather(%x, %i, axis=0) }"
    )
    assert set(choose_arguments(graph)["i"]) == {0, 1}


def program(body, dtype, shape):
    return relay_gym.parse(f"def @main(%x: Tensor[{shape}, {dtype}]) {{ {body} }}")


def test_an_output_that_cannot_be_judged_is_not_made_up_for_by_another():
    graph = program("(exp(abs(%x) + 100f), abs(%x))", "float32", (4,))
    report = relay_gym.check(graph, FAST)
    assert (report.verdict, report.judged) == ("inconclusive", 0.5)
    assert "output 0" in report.message


@pytest.mark.parametrize(
    ("body", "shape"),
    [
        ("nn.softmax(%x)", (4, 512)),
        ("nn.softmax(%x)", (1, 32000)),
        ("nn.avg_pool2d(%x, pool_size=[56, 56])", (1, 8, 56, 56)),
        ("nn.global_avg_pool2d(%x)", (1, 8, 56, 56)),
    ],
)
@pytest.mark.parametrize("oracle", [for_check, for_optimize])
def test_small_float16_results_are_not_taken_for_zeros(body, shape, oracle):
    graph = program(body, "float16", shape)
    expected, arguments = oracle(graph)
    outputs = rounded_at_every_step(graph, arguments)
    assert expected.judge(outputs).verdict == "ok"
    assert {expected.judge(s[2]).verdict for s in spoilt(outputs)} == {"wrong-result"}


def test_a_float16_sum_that_stalls_is_wrong():
    graph, ones = program("nn.dense(%x, %x)", "float16", (2, 4096)), np.ones((2, 4096), "float16")
    assert judge(graph, {"x": ones}, [np.full((2, 2), 2048, "float16")]).verdict == "wrong-result"
    assert judge(graph, {"x": ones}, [np.full((2, 2), 4096, "float16")]).verdict == "ok"


@pytest.mark.parametrize(("mean", "size"), [(50000, 2), (3000, 256), (200, 256)])
def test_a_norm_is_held_to_the_two_pass_formula(mean, size):
    graph = relay_gym.parse(f"""
    def @main(%x: Tensor[(1, 2, {size}), float32], %w: Tensor[(2), float32]) {{
      nn.group_norm(%x, %w, %w, num_groups=1)
    }}""")
    x = (mean + np.random.default_rng(0).normal(size=(1, 2, size))).astype("float32")
    w = np.ones(2, "float32")
    two_passes = (x - x.mean()) / np.sqrt(((x - x.mean()) ** 2).mean() + 1e-5) + 1
    assert not judge(graph, {"x": x, "w": w}, [two_passes]).verdict.is_fault
    assert relay_gym.check(graph, FAST, inputs={"x": x, "w": w}).verdict == "wrong-result"


@pytest.mark.parametrize("name", MASKINGS)
def test_only_a_right_program_is_accepted_without_bounds(name, monkeypatch):
    mask = np.array([[1, 1, 1, 1, 0, 0], [1, 0, 1, 1, 1, 1]])
    graph = with_inputs(transformer(MASKINGS[name], torch.float32), {"mask": mask})
    expected, arguments = for_optimize(graph)
    logits, keys = outputs = rounded_at_every_step(graph, arguments)
    with monkeypatch.context() as patch:
        patch.delattr(Expectation, "bounds")
        assert expected.judge(outputs) == ("ok", "")
    assert 0 < expected.error(outputs) < 1e-5
    logits[1, 2, 3] += 1e-3
    assert expected.judge([logits, keys]).verdict == "wrong-result"


def test_masks_in_an_output_do_not_excuse_the_numbers_beside_them():
    graph = relay_gym.trace(lambda x: (x @ x.T).masked_fill(CAUSAL, -1e9), torch.ones(6, 8))
    expected, arguments = for_optimize(graph)
    [scores] = rounded_at_every_step(graph, arguments)
    assert expected.judge([scores]).verdict == "ok"
    assert expected.judge([np.where(CAUSAL, scores, 0)]).verdict == "wrong-result"


def test_in_a_hurry_a_large_program_is_either_plainly_right_or_inconclusive(monkeypatch):
    monkeypatch.setattr(acceptance, "_MOST_IN_A_HURRY", 0)
    expected = Acceptance(graph := program("exp(%x)", "float32", (8, 8)))
    (right,) = relay_gym.evaluate(graph, expected.trial.arguments)
    assert expected.judge([right], hurry=True).verdict == "ok"
    assert expected.judge([-right], hurry=True).verdict == "inconclusive"
    assert expected.judge([-right]).verdict.is_fault


def test_a_program_that_is_too_large_for_bounds_is_still_judged(monkeypatch):
    monkeypatch.setattr(acceptance, "_MOST_BOUNDED", 0)
    graph = relay_gym.trace(lambda x: x @ x.T + CAUSAL * -1e9, torch.ones(6, 8))
    expected, arguments = for_optimize(graph)
    [right] = rounded_at_every_step(graph, arguments)
    outputs = right, right[1:], 1.001 * right, np.where(CAUSAL, right, 1.001 * right)
    verdicts = [expected.judge([x]).verdict for x in outputs]
    assert verdicts == ["ok", "wrong-result", "inconclusive", "inconclusive"]


@pytest.mark.parametrize(("layers", "error"), [(1, 2e-5), (30, 3e-4)])
def test_only_a_deep_network_may_have_a_few_stray_elements(layers, error, monkeypatch):
    body = "tanh(nn.dense(" * layers + "%x" + ", %x))" * layers
    graph = with_inputs(program(body, "float32", (40, 40)), {"x": np.eye(40)[::-1] + 0.01})
    expected, arguments = for_optimize(graph)
    [right] = rounded_at_every_step(graph, arguments)
    monkeypatch.setattr(Expectation, "judge", lambda *_: Judgement("not near"))
    few, many = right.copy(), right.copy()
    few[0] *= 1 + error * (np.arange(40) == right[0].argmax())
    many[:2] *= 1 + error
    verdicts = [expected.judge([x]).verdict for x in (right, few, many)]
    assert verdicts == ["ok", "ok" if layers > 1 else "not near", "not near"]


def quantized_network(dynamic):
    """Six layers, each of which rounds its input to 8 bits."""
    lines = []
    for i in range(6):
        scale = f"divide(max(abs(%x{i})), 127f)" if dynamic else "0.03f"
        lines += [
            f"%s{i} = {scale}; %q{i} = qnn.dequantize(qnn.quantize(%x{i}, %s{i}, 0), %s{i}, 0);",
            f"%x{i + 1} = add(nn.dense(%q{i}, %w), sin(%q{i}));",
        ]
    types = "%x0: Tensor[(512, 96), float32], %w: Tensor[(96, 96), float32]"
    return relay_gym.parse(f"def @main({types}) {{ {' '.join(lines)} %x6 }}")


@pytest.mark.parametrize(("dynamic", "bounded"), [(True, 0), (False, math.inf)])
def test_a_quantized_network_is_held_to_the_scatter_of_noisy_runs(dynamic, bounded, monkeypatch):
    monkeypatch.setattr(acceptance, "_MOST_BOUNDED", bounded)
    expected, arguments = for_optimize(graph := quantized_network(dynamic))
    assert expected.judge(relay_gym.run(graph, arguments)).verdict == "ok"
    last_digits = np.random.default_rng(0).choice([1 - 1e-6, 1 + 1e-6], (96, 96))
    [right] = rounded_at_every_step(graph, arguments | {"w": arguments["w"] * last_digits})
    assert judge(graph, arguments, [right]).verdict == "inconclusive"
    verdict, message = expected.judge([right])
    assert verdict == "ok" and "the other way" in message
    wrong = [outputs[0] for _, _, outputs in spoilt([right])]
    wrong += [1.02 * right, 0.98 * right, right + 0.05 * right.std()]
    for place, number in [(-1, 0), ((..., -1), 0), ((3, 4), np.nan), ((3, 4), 100)]:
        wrong.append(right.copy())
        wrong[-1][place] = number
    assert "ok" not in [expected.judge([x]).verdict for x in wrong]


def test_a_program_that_rounding_alone_scrambles_is_never_ok():
    graph = program("sin(multiply(floor(multiply(exp(%x), 1e7f)), 1000f))", "float32", (500,))
    expected, arguments = for_optimize(graph)
    assert expected.judge(rounded_at_every_step(graph, arguments)).verdict == "inconclusive"


@pytest.mark.parametrize("convolve", ["conv2d", "conv3d", "conv_transpose2d"])
def test_winograd_widens_the_bounds_of_each_convolution_that_may_use_it(convolve):
    x = torch.ones(2, 4, *[6] * int(convolve[-2]))
    w = torch.ones(*((4, 5) if "transpose" in convolve else (5, 4)), *[2] * (x.ndim - 4), 3, 3)
    graph = relay_gym.trace(lambda x, w: getattr(torch.nn.functional, convolve)(x, w), x, w)
    plain, wide = (
        Expectation(graph, choose_arguments(graph), winograd=tile).bounds(1).allowed
        for tile in (0, 4)
    )
    assert 2 < wide[graph.outputs[0].id].mean() / plain[graph.outputs[0].id].mean() < 20
