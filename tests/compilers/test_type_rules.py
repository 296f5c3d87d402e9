"""Our type rules against real Relay's, on well-typed operations with one or two things changed."""

import itertools
import random

import pytest
from real_relay import require_relay

import relay_gym
from relay_gym.compilers.backends import get_backend
from relay_gym.compilers.backends.interface import Checker
from relay_gym.compilers.backends.running import run_task
from relay_gym.compilers.runtime.tasks import LoweringError
from relay_gym.core.errors import TypeCheckError
from relay_gym.graph.builder import GraphBuilder
from relay_gym.graph.choices import Bounds
from relay_gym.graph.generators import generate
from relay_gym.graph.ir import DTYPES
from relay_gym.graph.operators import OPERATORS, OPSETS
from relay_gym.graph.text import UnsupportedConstruct

F32 = "float32"
BOUNDS = Bounds(dtypes=(F32, "int8", "uint8", "int32", "bool"))
NOT_GENERATED = [
    ("sign", [((3,), F32)], {}),
    ("logical_not", [((3,), "bool")], {}),
    ("logical_and", [((3,), "bool"), ((2, 1), "bool")], {}),
    ("variance", [((2, 3), F32), ((2, 1), F32)], {"axis": (1,)}),
    ("broadcast_to", [((2, 1), F32)], {"shape": (2, 3)}),
]


def well_typed(seed):
    """Each operator once: its name, the types of its operands and its attributes."""
    for name in OPSETS["all-v1"]:
        (node,) = next(generate(opset=[name], max_ops=1, seed=seed, bounds=BOUNDS)).graph.nodes
        yield node.op, [value.type for value in node.inputs], dict(node.attrs)
    for name, types, attrs in NOT_GENERATED:
        yield name, types, OPERATORS[name].complete(attrs)


def other(value, rng):
    """A value of the same kind, or a list of another length."""
    if isinstance(value, bool):
        return not value
    if isinstance(value, int | float):
        return type(value)(rng.choice([value + 1, value - 1, value * 2, value + 4, -value, 0, 1]))
    if not value or rng.random() < 0.25:
        return rng.choice([value[1:], value + (value[-1:] or (1,))])
    at = rng.randrange(len(value))
    return (*value[:at], other(value[at], rng), *value[at + 1 :])


def changed(name, types, attrs, rng):
    types, attrs, at = list(types), dict(attrs), rng.randrange(len(types) or 1)
    what = rng.choice(["dtypes", "one dtype", "dims", "dims"] * bool(types) + list(attrs) * 2)
    if what == "dtypes":
        new = rng.choice(DTYPES)
        types = [(shape, new if old == types[at][1] else old) for shape, old in types]
    elif what in attrs and rng.random() < 0.15 and name not in ("arange", "topk"):
        del attrs[what]
    elif what.endswith("dtype") and what in attrs:
        attrs[what] = rng.choice(DTYPES)
    elif what == "one dtype":
        types[at] = types[at][0], rng.choice(DTYPES)
    elif what == "dims":
        types[at] = tuple(max(dim, 1) for dim in other(types[at][0], rng)), types[at][1]
    elif what.endswith("layout"):
        old = attrs[what] or attrs.get("layout") or attrs.get("data_layout") or "NCHW"
        attrs[what] = rng.choice(["".join(rng.sample(old, len(old)))] * 3 + [old + "4c", old[1:]])
    elif isinstance(attrs[what], str):
        attrs[what] = rng.choice([*OPERATORS[name].attrs[what].options, "other"])
    else:
        attrs[what] = (0,) if attrs[what] is None else other(attrs[what], rng)
    return name, types, attrs


def as_text(name, types, attrs):
    builder = GraphBuilder()
    operands = [builder.input(f"x{i}", *type_) for i, type_ in enumerate(types)]
    return relay_gym.to_relay(builder.build(builder.append(name, operands, attrs, [((), F32)])))


def ours(text):
    try:
        return [value.type for value in relay_gym.parse(text).outputs][:1], ""
    except UnsupportedConstruct as error:
        return "unsupported", str(error)
    except TypeCheckError as error:
        return "invalid", str(error)


def relays(text):
    try:
        outcome = run_task(get_backend("relay").request(Checker.infer, text))
    except LoweringError:  # Its parser refuses an attribute.
        return "invalid"
    return outcome.value[:1] if outcome.verdict == "ok" else "invalid"


def disagreements(seeds):
    for seed in seeds:
        rng = random.Random(seed)
        for case in well_typed(seed):
            for _ in range(rng.choice([1, 1, 2])):
                case = changed(*case, rng)
            found, why = ours(text := as_text(*case))
            if found == "unsupported":
                continue
            if found != "invalid":  # We read some short forms that Relay does not.
                text = get_backend("relay").encode(relay_gym.parse(text))
            if (wanted := relays(text)) not in (found, "invalid"):  # We may accept more.
                yield case, found, why, wanted


def test_relay_reads_each_operator_as_we_print_it_and_gives_it_our_type():
    require_relay()
    for case in well_typed(0):
        graph = relay_gym.parse(as_text(*case))
        assert relays(get_backend("relay").encode(graph)) == [graph.outputs[0].type], case


@pytest.mark.slow
def test_a_program_is_invalid_only_if_relay_rejects_it_and_else_has_relays_type():
    require_relay()
    assert not list(itertools.islice(disagreements(range(3)), 5))
