"""The lowerings that are composed from other operators, where generated graphs do not reach."""

import itertools

import numpy as np
import pytest

import relay_gym
from relay_gym.compilers.backends.running import infer_types
from relay_gym.compilers.runtime.tasks import LoweringError
from relay_gym.graph.generators import generate

F32, F64 = "float32", "float64"
CEIL = {"pool_size": 1, "strides": 3, "padding": (0, 0, 1, 1), "ceil_mode": True}
CASES = [
    ("nn.layer_norm", F64, [(2, 3, 4), (3,), (3,)], {"axis": 1, "center": False}),
    ("nn.group_norm", F64, [(2, 6, 4), (6,), (6,)], {"num_groups": 2, "scale": False}),
    ("nn.group_norm", F32, [(2, 3, 6), (6,), (6,)], {"num_groups": 2, "axis": -1}),
    ("variance", F32, [(2, 3, 4), (2, 1, 4)], {"axis": 1, "unbiased": True}),
    ("nn.avg_pool2d", F32, [(1, 2, 3, 3)], CEIL | {"count_include_pad": True}),
    ("nn.avg_pool2d", F32, [(1, 2, 3, 3)], CEIL),
    ("nn.max_pool2d", F32, [(4, 5, 2)], {"pool_size": 2, "layout": "HWC"}),
    ("nn.max_pool2d", F32, [(4, 5, 2, 1)], {"pool_size": 2, "layout": "HWCN"}),
    ("nn.adaptive_max_pool2d", F32, [(1, 2, 7, 3)], {"output_size": (3, 5)}),
    ("nn.pad", F32, [(3, 4), ()], {"pad_width": [(1, -1), (-2, 2)]}),
    ("strided_slice", F32, [(3, 4)], {"begin": [1, 1], "end": [-1, 2], "slice_mode": "size"}),
    ("strided_slice", F32, [(3, 4)], {"begin": [9], "end": [-9], "strides": [-2]}),
    ("sum", F32, [(3, 4)], {"axis": (0, 1), "exclude": True}),
    ("clip", "int8", [(9,)], {"a_min": 1, "a_max": float("inf")}),
    ("where", "int8", [(9,), (9,), (2, 9)], {}),
    ("where", F32, [(3, 1), (4,), ()], {}),
    ("round", F32, [(4,)], {}),
]


def test_what_is_well_typed_by_chance_is_lowered():
    """These have operands and attributes that the typed generator never chooses."""
    samples = generate("random", max_ops=1, bounds={"dtypes": [F32, "int32"]})
    for graph in itertools.islice((s.graph for s in samples if not s.error), 600):
        assert infer_types(graph).verdict in ("ok", "unsupported"), relay_gym.to_relay(graph)


def test_composed_lowerings_agree_with_the_reference():
    builder = relay_gym.GraphBuilder()
    for case, (op, dtype, shapes, attrs) in enumerate(CASES):
        operands = [builder.input(f"x{case}_{i}", shape, dtype) for i, shape in enumerate(shapes)]
        builder.add(op, *operands, **attrs)
    graph = builder.build()
    inputs = relay_gym.random_inputs(graph) | {graph.inputs[-1].name: [0.5, 1.5, 2.5, -2.5]}
    compiled, expected = (
        relay_gym.run(graph, inputs, opt_level=0),
        relay_gym.evaluate(graph, inputs),
    )
    for case, got, wanted in zip(CASES, compiled, expected, strict=True):
        np.testing.assert_allclose(
            got, wanted, rtol=1e-5, atol=1e-6, strict=True, err_msg=str(case)
        )


def test_a_gap_of_relax_is_unsupported():
    graph = relay_gym.parse("""def @main(%x: Tensor[(1, 1, 3), float32]) {
      nn.conv1d_transpose(%x, %x, padding=[1], output_padding=[1])
    }""")
    assert relay_gym.check(graph).verdict == "unsupported"


def test_a_mistake_in_a_lowering_is_our_error_and_no_verdict():
    from relay_gym.compilers.backends.relax import BACKEND, register_lowering

    graph = relay_gym.parse("def @main(%x: Tensor[(2, 3), float32]) { nn.relu(%x) }")
    register_lowering("nn.relu", lambda op, x: op.permute_dims(x))
    try:
        with pytest.raises(LoweringError, match=r"Relax infers Tensor\[\(3, 2\)"):
            relay_gym.check(graph)
    finally:
        BACKEND.user_lowerings.clear()
