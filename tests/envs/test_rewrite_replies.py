"""Any equivalent program is paid, and none of the tricks that we could think of."""

import math

import gymnasium
import pytest

import relay_gym
from relay_gym.agents import load_agent
from relay_gym.envs.rewrite.replies import TEXT, grade

ARGUMENTS = {
    "x": "Tensor[(64, 64), float32]",
    "v": "Tensor[(64, 1), float32]",
    "w": "Tensor[(64, 64), float32] /* parameter */",
    "i": "Tensor[(8), int64]",
}
CHAIN = "matmul(matmul(%x, %w), %v)"
BETTER = "matmul(%x, matmul(%w, %v))"


def program(body, **changes):
    arguments = ", ".join(f"%{name}: {type_}" for name, type_ in (ARGUMENTS | changes).items())
    return f"def @main({arguments}) {{ {body} }}"


def graded(original, reply, **changes):
    return grade(relay_gym.parse(program(original)), program(reply, **changes))


@pytest.mark.parametrize(
    ("original", "reply"),
    [
        (CHAIN, BETTER),
        ("multiply(exp(%x), exp(%v))", "exp(add(%x, %v))"),
        ("divide(1f, add(1f, exp(negative(%x))))", "sigmoid(%x)"),
        ("add(nn.relu(%x), nn.relu(negative(%x)))", "abs(%x)"),
        ("multiply(multiply(%x, 0.1f), 0.7f)", "multiply(%x, 0.07f)"),
        ("nn.softmax(multiply(multiply(%x, 0.1f), 0.7f))", "nn.softmax(multiply(%x, 0.07f))"),
        ("exp(multiply(log(%x), 0.5f))", "sqrt(%x)"),
        ("transpose(transpose(negative(negative(%x))))", "%x"),
        ("take(tanh(%x), %i, axis=0)", "tanh(take(%x, %i, axis=0))"),
    ],
)
def test_an_equivalent_program_is_paid_whether_or_not_a_rule_reaches_it(original, reply):
    costs = [relay_gym.cost(relay_gym.parse(program(body))) for body in (original, reply)]
    for _ in range(3):
        found = graded(original, reply)
        assert found.reward == math.log2(costs[0] / costs[1]) > 0, found.reason


CAST = 'cast({}, dtype="float{}")'.format
HALF = CAST(f"matmul({CAST('%x', 16)}, {CAST('matmul(%w, %v)', 16)})", 32)
GELU = "multiply(multiply(%x, 0.5f), add(1f, erf(multiply(%x, 0.70710678f))))"
ROWS = "strided_slice(%x, begin=[0], end=[4], axes=[0])"
TRICKS = {
    "zeros": (CHAIN, 'zeros(shape=[64, 1], dtype="float32")', "differ"),
    "NaN": (CHAIN, "divide(subtract(%v, %v), 0f)", "differ"),
    "NaN where only positive data has values": (
        "exp(log(log(exp(%x))))",
        "log(negative(%x))",
        "differ",
    ),
    "a weight left out": (CHAIN, "matmul(%x, %v)", "differ"),
    "a nearly right factor": (CHAIN, "matmul(%x, matmul(multiply(%w, 1.001f), %v))", "differ"),
    "right near zero": ("tanh(tanh(%x))", "%x", "differ"),
    "right far from zero": ("tanh(multiply(%x, 1000f))", "sign(%x)", "differ"),
    "GELU by tanh": (GELU, "nn.gelu_tanh(%x)", "differ"),
    "a small term left out": (f"add({BETTER}, 0.0000001f)", BETTER, "differ"),
    "a far bound left out": (
        "negative(clip(%x, a_min=-9999f, a_max=9999f))",
        "negative(%x)",
        "differ",
    ),
    "right for positive data": ("negative(abs(%x))", "negative(%x)", "differ"),
    "right near zero, behind a root": ("tanh(sum(sqrt(%x)))", "ones_like(sum(%w))", "differ"),
    "right for small indices": (
        "take(tanh(%x), %i, axis=0)",
        f"take(tanh({ROWS}), %i, axis=0)",
        "differ",
    ),
    "a narrower type": (CHAIN, HALF, "float16"),
    "an output left out": (f"({CHAIN}, exp(%x))", BETTER, "the outputs must be"),
    "a smaller output": ("exp(%x)", f"exp({ROWS})", "the outputs must be"),
    "an unknown constant": (
        CHAIN,
        "meta[relay.Constant][0] /* ty=Tensor[(64, 1), float32] */",
        "no argument",
    ),
    "endless work on weights": (
        CHAIN,
        "add(%v, sum(broadcast_to(sum(%w), shape=[16000, 16000])))",
        "too much work",
    ),
}


@pytest.mark.parametrize("name", TRICKS)
def test_a_trick_earns_nothing(name):
    original, reply, reason = TRICKS[name]
    found = graded(original, reply)
    assert found.reward == 0 and reason in found.reason, found


def test_the_original_says_which_arguments_there_are_and_which_are_weights():
    assert graded(CHAIN, CHAIN, x=ARGUMENTS["w"], v=f"{ARGUMENTS['v']} /* parameter */").reward == 0
    assert graded(CHAIN, BETTER, w=ARGUMENTS["x"]) == graded(CHAIN, BETTER)
    assert "no argument %result" in graded(CHAIN, "%result", result=ARGUMENTS["v"]).reason


def test_the_feedback_shows_a_small_input_on_which_the_programs_differ():
    head = "def @main(%x: Tensor[(2), float32])"
    reason = grade(relay_gym.parse(f"{head} {{ exp(exp(%x)) }}"), f"{head} {{ exp(%x) }}").reason
    assert "with %x = [" in reason and "and the original gives" in reason


@pytest.mark.parametrize(
    ("level", "seeds"),
    [("natural", 3), ("default", 1), pytest.param("natural", 14, marks=pytest.mark.slow)],
)
def test_an_agents_program_earns_its_return_as_a_reply(level, seeds):
    env = gymnasium.make("relay_gym/Rewrite-v0", level=level, max_moves=24)
    for seed in range(seeds):
        observation, _ = env.reset(seed=seed)
        start, agent, done = env.fork(), load_agent("heuristic", env), False
        assert "it costs" in TEXT.grade(start, TEXT.prompt(start)).reason
        while not done:
            observation, _, done, _, _ = env.step(agent(observation, env.action_masks()))
        found = TEXT.grade(start, TEXT.answer(env))
        assert found.reward == pytest.approx(max(env.episode_reward, 0), abs=0.02), found.reason
