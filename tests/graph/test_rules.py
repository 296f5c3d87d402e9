"""Every rule against the reference, and the bookkeeping of programs against a fresh start."""

import itertools
import math
import pickle
import random

import numpy as np
import pytest

import relay_gym
from relay_gym.core.errors import UsageError
from relay_gym.graph.generators import generate_graph
from relay_gym.graph.ir import Value
from relay_gym.graph.reference import bind, evaluate_exactly
from relay_gym.graph.rules import RULES, cost, op, register_rule, tensor
from relay_gym.graph.rules.converting import argument, to_graph, to_program
from relay_gym.graph.rules.patterns import Use
from relay_gym.graph.rules.program import Program
from relay_gym.graph.rules.table import current_table
from relay_gym.graph.rules.terms import AGGREGATE, Mismatch, Op, constant
from relay_gym.graph.sizes import resized


def assert_same(graph, original, context=""):
    arguments = bind(original, relay_gym.random_inputs(original))
    results = (evaluate_exactly(each, arguments) for each in (graph, original))
    for got, wanted in zip(*results, strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), context
        finite = np.isfinite(wanted)
        scale = 1 + np.abs(wanted[finite].astype(float)).max(initial=0)
        assert np.allclose(got[finite], wanted[finite], rtol=0, atol=1e-6 * scale), context


class Instance:
    """Fills a pattern with random tensors and operators, of which many broadcast."""

    def __init__(self, rng, pattern):
        self.rng, self.bound, self.arguments = rng, {}, []
        self.size = rng.choice([2, 3, 4])
        spatial = "conv" in repr(pattern)
        self.rank = rng.choice([3, 4, 4] if spatial else [2, 2, 3, 4])
        self.has_norm = "name='N'" in repr(pattern)
        self.wild = rng.choice([0.1, 0.4])

    def dim(self):
        return self.rng.choice([1, 1, 1, 2]) if self.rng.random() < self.wild else self.size

    def leaf(self, shape, kind):
        value = Value(0, tuple(shape), "float32", kind, f"v{len(self.arguments)}")
        self.arguments.append(value)
        return argument(value)

    def tensor(self, pattern):
        rng = self.rng
        rank = rng.randint(0, self.rank) if rng.random() < self.wild else self.rank
        shape = [self.dim() for _ in range(rank)]
        if pattern.name == "s" and rank and rng.random() < 0.5:
            shape = [self.size, *[1] * rng.randrange(self.rank)]
        if self.has_norm and pattern.name != "a":
            shape = shape[-1:]
        if pattern.name in "bcdw" and len(shape) == rank and rank > 2 and rng.random() < 0.3:
            shape[2:] = [rng.choice([1, 1, 3])] * (rank - 2)
        if pattern.fixed and rng.random() < 0.4:
            options = [np.full(shape, n) for n in (-1, 0, 1, 2)] + [np.eye(self.size)]
            return constant(rng.choice(options).astype("float32"))
        return self.leaf(shape, "parameter" if pattern.fixed or rng.random() < 0.2 else "input")

    def use(self, pattern, x, *others):
        rng, name = self.rng, self.rng.choice(pattern.operators)
        axis = rng.randrange(-max(x.rank, 1), 0)
        size, n = x.dim(axis), max(min(x.rank - 2, 3), 1)
        window = {
            "strides": (rng.choice([1, 1, 1, 2]),) * n,
            "padding": (rng.randrange(2),) * 2 * n,
        }
        spatial = tuple(range(-n, 0))
        if "conv" in name:
            window |= {"dilation": (rng.choice([1] * 7 + [2]),) * n}
            groups = max(x.dim(-n - 1) // others[0].dim(-n - 1), 1)
            return Use(Op(f"nn.conv{n}d", (*window.items(), ("groups", groups)), spatial))
        if "pool" in name:
            window |= {"ceil_mode": rng.random() < 0.2, "pool_size": rng.randint(1, 3)}
            window |= {"count_include_pad": rng.random() < 0.5} if "avg" in name else {}
            return Use(op(f"{name[:-2]}{n}d", **window)._replace(axes=spatial))
        if name in ("image.resize2d", "nn.upsampling"):
            attrs = {"size": (5, 3)} if "image" in name else {"scale_h": 2, "scale_w": 2}
            return Use(op(name, method="nearest_neighbor", **attrs)._replace(axes=(-2, -1)))
        if name in ("sum", "mean", "max", "min"):
            return Use(Op(name, (), tuple(sorted({axis, rng.choice([axis, axis, -1])}))))
        if name in ("take", AGGREGATE):
            count = self.dim() if name == "take" else size
            indices = constant(np.array([rng.randrange(size) for _ in range(count)]))
            attrs = (("count", size + rng.randrange(2)),) if name == AGGREGATE else ()
            return Use(Op(name, attrs, (axis,)), (indices,))
        if name == "strided_slice":
            start = rng.randrange(size)
            taken = range(start, rng.randint(start + 1, size), rng.choice([1, 1, 1, 2]))
            return Use(x.slice(axis, taken).op) if len(taken) < size else None
        if name == "nn.layer_norm":
            rest = () if others else [self.leaf([size], "parameter") for _ in "gb"]
            attrs = ("center", rng.random() < 0.8), ("scale", rng.random() < 0.8)
            return Use(Op(name, attrs, (axis,)), tuple(rest))
        if name == "concatenate":
            count = rng.randint(1, 2) * pattern.takes_rest
            rest = [self.leaf(x.dims, "input") for _ in range(count)]
            return Use(Op(name, (), (axis,)), tuple(rest))
        if "softmax" in name:
            return Use(Op(name, (), (axis,)))
        if name == "nn.pad":
            widths = [(0, 0), (0, 0), *[(1, 1)] * (x.rank - 2)]
            return Use(op(name, pad_width=widths), (x.like(rng.choice([0, 0, 1])),))
        if name == "transpose":
            swap = [*range(x.rank - 2), x.rank - 1, x.rank - 2]
            order = rng.choice([swap, rng.sample(range(x.rank), x.rank)])
            return Use(Op(name, (("axes", tuple(order)),)))
        if name == "reshape":
            dims, at = list(x.dims), rng.randrange(max(x.rank, 1))
            merged = [*dims[:at], math.prod(dims[at : at + 2]), *dims[at + 2 :]]
            dims = rng.choice([merged, [*dims[:at], 1, *dims[at:]], rng.sample(dims, len(dims))])
            return Use(Op(name, (("newshape", tuple(dims)),)))
        if name == "broadcast_to":
            return Use(op(name, shape=[self.size if d == 1 else d for d in (1, *x.dims)][-4:]))
        return Use(op(name, a_min=-0.5, a_max=0.5) if name == "clip" else op(name))

    def fill(self, pattern):
        if not pattern.operators:
            return self.bound.get(pattern.name) or self.bound.setdefault(
                pattern.name, self.tensor(pattern)
            )
        src = [self.fill(each) for each in pattern.src]
        if not pattern.op and pattern.name not in self.bound:
            self.bound[pattern.name] = self.use(pattern, *src)
        if not (use := pattern.op or self.bound[pattern.name]):
            raise Mismatch
        return use(*src)


def instances(way, seed):
    """Programs whose first output fits the pattern. In some, an inner node is an output too."""
    rng = random.Random(seed)
    for _ in range(20_000):
        instance = Instance(rng, way.pattern)
        try:
            outputs = [root := instance.fill(way.pattern)]
        except Mismatch:
            continue
        if way.takes_sibling:
            outputs.append(root.op(root.src[0], instance.leaf(root.src[1].dims, "parameter")))
        elif rng.random() < 0.2:
            outputs += root.src[:1]
        yield Program(current_table(), instance.arguments).finish(outputs)


def check_rule(name, count):
    for number, way in enumerate(RULES[name]):
        found = (
            (program, move)
            for program in instances(way, count)
            for move in program.moves(program.outputs[0].id)
            if (move.rule, move.way) == (name, number)
        )
        checked = 0
        for checked, (program, move) in enumerate(itertools.islice(found, count), 1):  # noqa: B007
            before, after = to_graph(program), program.copy()
            after.apply(move)
            assert_same(to_graph(after), before, f"{move}: {relay_gym.to_relay(before)}")
            assert program.cost - after.cost >= program.gain(move)
        assert checked >= min(count, 3), f"way {number} is not tested"


@pytest.mark.parametrize("name", RULES)
def test_each_way_of_a_rule_keeps_the_values(name):
    check_rule(name, 3)


@pytest.mark.slow
@pytest.mark.parametrize("name", RULES)
def test_each_way_of_a_rule_keeps_the_values_in_many_cases(name):
    check_rule(name, 40)


def walk(program, rng, steps):
    for _ in range(steps):
        if moves := program.all_moves():
            program.apply(rng.choice(moves))
    return program


@pytest.mark.parametrize("opset", ["common", "all", "all-v1"])
def test_any_graph_survives_random_moves(opset):
    for seed in range(15):
        graph = generate_graph("constrained", seed, opset)
        program = walk(to_program(graph), random.Random(seed), 12)
        after = to_graph(program)
        assert_same(after, graph, f"seed {seed}")
        assert [v.name for v in after.inputs + after.parameters] == [
            v.name for v in graph.inputs + graph.parameters
        ]
        assert cost(after) == program.cost


def layers(dtype="float32", batch=1, symbols=()):
    b = relay_gym.GraphBuilder()
    x = b.input("x", (batch, 6, 8), dtype, symbols)
    b.input("unused", (2,))
    w, v = b.parameter("w", (8, 8), dtype), b.parameter("v", (4, 8), dtype)
    h = b.call(
        "add", b.call("nn.dense", b.call("reshape", x, newshape=(-1, 8)), w), b.constant(1, dtype)
    )
    h = b.call("reshape", b.call("nn.dense", h, v), newshape=(-1, 6, 4))
    both = b.call("concatenate", h, b.call("multiply", h, h), axis=0)
    first = b.call("strided_slice", both, begin=[0], end=[1], axes=[0])
    return b.build([b.call("sum", both, axis=[0]), b.call("mean", h, axis=[0, 1]), first, x, h, h])


@pytest.mark.parametrize("batch", [1, 2])
def test_moves_hold_at_every_value_of_an_unknown_size(batch):
    graph = layers(batch=batch, symbols=("n", "", ""))
    for seed in range(6):
        program = walk(to_program(graph), random.Random(seed), 30)
        assert program.cost != cost(graph)
        for n in (1, 5):
            assert_same(resized(to_graph(program), {"n": n}), resized(graph, {"n": n}))


def test_a_program_stays_as_if_it_were_new():
    program, rng = to_program(layers(batch=2)), random.Random(0)
    for _ in range(60):
        kept, text = program.copy(), relay_gym.to_relay(to_graph(program))
        fresh = to_program(to_graph(walk(program, rng, 1)))
        assert relay_gym.to_relay(to_graph(kept)) == text
        assert (fresh.cost, len(fresh.operations())) == (program.cost, len(program.operations()))
        for id_ in program.operations():
            users = program.users[program.nodes[id_].src[0].id]
            again = program.table.moves(program.names[id_], program.nodes, users)
            assert [*map(str, program.moves(id_))] == [*map(str, again)]
    assert pickle.loads(pickle.dumps(program)).cost == program.cost


@pytest.mark.parametrize("dtype", ["float16", "int32"])
def test_no_rule_touches_integers_or_halves(dtype):
    program = to_program(layers(dtype))
    assert not any(map(program.moves, program.nodes))


@pytest.mark.parametrize("number", [-np.inf, np.nan, -1e9, 1e-12])
def test_no_rule_moves_a_mask_or_the_guard_of_a_pole(number):
    b = relay_gym.GraphBuilder()
    x, y = b.input("x", (4, 4)), b.input("y", (4, 4))
    masked = b.call("add", x, b.constant(np.triu(np.full((4, 4), number)), "float32"))
    program = to_program(b.build([b.call("multiply", b.call("add", masked, y), y)]))
    moves = [move for id_ in program.nodes for move in program.moves(id_)]
    assert [move.rule for move in moves] == (["distribute a scale"] if number == 1e-12 else [])


def test_cost_is_free_for_weights_and_counts_shared_work_once():
    b = relay_gym.GraphBuilder()
    x, w = b.input("x", (64, 64)), b.parameter("w", (64, 64))
    once, again = b.call("nn.matmul", x, w), b.call("matmul", x, w)
    folded = b.call("nn.matmul", x, b.call("exp", b.call("nn.matmul", w, w)))
    one = cost(b.build([once]))
    assert one == cost(b.build([folded])) == cost(b.build([once, again, once]))
    assert 0 < cost(b.build([x])) < one < cost(b.build([once, folded]))
    assert one > 64**3


def test_a_users_rule_goes_both_ways():
    a, b, exp = tensor("a"), tensor("b"), op("exp")
    graph = relay_gym.trace(lambda x, y: np.exp(x) * np.exp(y), np.ones(3), np.ones(3))
    register_rule("product of powers", exp(a) * exp(b), exp(a + b))
    try:
        program = to_program(graph)
        for words, operators in (("product of powers", 2), ("product of powers, backwards", 3)):
            [move] = program.moves(program.outputs[0].id)
            program.apply(move)
            assert (str(move), len(to_graph(program).nodes)) == (words, operators)
    finally:
        RULES.unregister("product of powers")
    with pytest.raises(UsageError, match=r"lacks the variables \['b'\]"):
        register_rule("wrong", exp(a), a + b)
