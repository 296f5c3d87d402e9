import json
import time

import gymnasium
import numpy as np
import pytest

from relay_gym import to_relay
from relay_gym.compilers.backends.relax import BACKEND
from relay_gym.core.errors import UsageError
from relay_gym.envs.build.passes_explained import EXPLANATIONS
from relay_gym.envs.build.replies import grade, pose
from relay_gym.envs.written_programs import signature
from relay_gym.graph.operators import OPERATORS
from relay_gym.graph.text.printer import listing

X = "%x: Tensor[(2, 3), float32]"
GOAL = {
    "wanted": [["FuseOps", "exp"], ["FuseOps", "tanh"]],
    "avoid": [],
    "start": f"def @main({X}) {{ nn.softmax(%x) }}",
    "budget": 2,
}


def program(body, arguments=X):
    return f"def @main({arguments}) {{ {body} }}"


GOOD = program("tanh(exp(nn.softmax(%x)))")


@pytest.mark.parametrize("seed", range(6))
def test_a_reply_earns_what_the_episode_does(seed):
    env, rng = gymnasium.make("relay_gym/GraphBuild-v1"), np.random.default_rng(seed)
    env.reset(seed=seed)
    goal = json.loads(json.dumps(pose(env)))
    solution = [action for *_, action in env.demonstration()]
    assert grade(goal, goal["prompt"]).reward == 0
    for actions in solution, solution[: len(solution) // 2]:
        episode = env.fork()
        over = episode.multistep(actions)[2]
        while not over:
            over = episode.step(rng.choice(np.flatnonzero(episode.action_masks())))[2]
        grades = grade(goal, [to_relay(episode.graph), listing(episode.graph)[0]])
        assert [each.reward for each in grades] == pytest.approx([episode.episode_reward] * 2)
        assert episode.episode_reward == pytest.approx(1) or actions is not solution


@pytest.mark.parametrize(
    "reply",
    [
        GOOD,
        f"Here it is:\n{GOOD}\nThat should do.",
        f"\ufeffFirst\r\n```\r\n{GOAL['start']}\r\n```\r\nthen\r\n```relay\r\n{GOOD}\r\n```\r\n{{}}",
        f"```rust\n{GOOD}",
        f"A draft:\n```\n{GOAL['start']}\n```\nBetter:\n{GOOD}",
        f"<think>Perhaps {GOAL['start']}, or def @main({X}) {{ exp(</think>\n{GOOD}",
        pytest.param(f"<think>{'Hm. ' * 50_000}</think>{GOOD}", id="long thoughts"),
        f"<think>{GOOD}</think> That was it.",
        f"{GOOD}\nThe set {{exp, tanh}} is fused /* in def @main(%x), as fn(%y) {{ %y }} is.",
        f"I extend def @main({X}) as follows. {GOOD} Here def @main(%x) uses {{exp}}.",
        f"{GOAL['start']}\n{GOOD}",
        f"def @main({X}) {{ exp(\nNo, again:\n{GOOD}",
        f"```\ndef @f(%y) {{ exp(%y) }}\n// }}\n{program('tanh(@f(nn.softmax(%x)))')}\n```",
        f"fn({X}) {{ // {{\n tanh(exp(nn.softmax(%x))) }} and so {{on}}",
    ],
)
def test_the_last_program_counts_however_it_is_wrapped(reply):
    assert grade(GOAL, reply) == (1, "the goal is met")


_DOUBLING = "".join(f"%{n + 1} = (%{n}, %{n}); " for n in range(60))
_HUGE = "meta[relay.Constant][0] /* ty=Tensor[(99999, 99999, 2, 3), float32] */"
TRICKS = {
    "softmax is missing": program("tanh(exp(%x))"),
    "missing or changed": program("tanh(exp(nn.softmax(%x, axis=0)))"),
    "is missing or": GOOD.replace("(2, 3)", "(1, 1)"),
    "the budget is 2": program("tanh(exp(abs(nn.softmax(%x))))"),
    "3 operations": program("%0 = fn(%y) { abs(exp(%y)) }; tanh(%0(nn.softmax(%x)))"),
    "neither an input": program("(nn.softmax(%x), tanh(exp(%y)))", f"{X}, {X.replace('x', 'y')}"),
    "the limits are": program(f"add(nn.softmax(%x), {_HUGE})"),
    "elements": program("tile(nn.softmax(%x), reps=[9999, 9999])"),
    "limited to 20,000": program(f"%0 = nn.softmax(%x); {_DOUBLING} %60"),
    "nesting": program("exp(" * 9999 + "%x" + ")" * 9999),
    "the limit is 100,000": GOOD * 100_000,
    "no program": "```python\nraise SystemExit\n```",
    "does not rewrite exp": GOAL["start"],
    "FuseOps does not": f"```\n{GOOD}\n```\n{GOAL['start']}",
    "the end of the text": f"{GOOD} {GOOD[:-2]}",
    "holds no": "fn(" * 33_000,
}


@pytest.mark.parametrize("reason", TRICKS)
def test_a_trick_is_quickly_paid_nothing(reason):
    began = time.process_time()
    result = grade(GOAL, TRICKS[reason])
    assert result.reward == 0 and reason in result.reason
    assert time.process_time() - began < 2


def test_batches_and_bad_arguments():
    strict = GOAL | {"avoid": [["FuseOps", "tanh"]], "wanted": [["FuseOps", "exp"]]}
    assert grade([GOAL, strict], [GOOD, GOOD]) == [
        (1, "the goal is met"),
        (0.05, f"FuseOps should not rewrite tanh(exp): it looks for {EXPLANATIONS['FuseOps'][0]}"),
    ]
    for goal, reply in ([GOAL], [GOOD] * 2), (GOAL, None), ({"wanted": GOAL["wanted"]}, GOOD):
        with pytest.raises(UsageError):
            grade(goal, reply)
    with pytest.raises(UsageError, match="has goals"):
        pose(gymnasium.make("relay_gym/Layout-v0"))


M = "%x: Tensor[(4, 4), float32], %w: Tensor[(4, 4), float32], %v: Tensor[(4, 1), float32]"
IMAGE = "%x: Tensor[(1, 2, 3, 3), float32], %w: Tensor[(2, 2, 1, 1), float32]"
FILTER = "meta[relay.Constant][0] /* ty=Tensor[(2, 2, 1, 1), float32] */"
NORM = ", ".join(f"meta[relay.Constant][{i}] /* ty=Tensor[(2), float32] */" for i in range(1, 5))
BLOCKED = 'layout_transform({}, src_layout="{}", dst_layout="{}")'.format
AS_EXPLAINED = {
    "AdjustMatmulOrder": ("matmul", "matmul(matmul(%x, %w), %v)", M),
    "CombineParallelMatmul": ("matmul", "(matmul(%x, %w), matmul(%x, %v))", M),
    "ConvertLayout": ("tanh", "tanh(nn.conv2d(%x, %w))", IMAGE),
    "DataflowUseInplaceCalls": ("nn.relu", "nn.relu(exp(%x))", M),
    "DecomposeOpsForInference": ("nn.batch_norm", f"nn.batch_norm(%x, {NORM}).0", IMAGE),
    "DispatchSortScan": ("sort", "sort(%x)", M),
    "EliminateCommonSubexpr": ("exp", "add(exp(%x), exp(%x))", M),
    "ExpandMatmulOfSum": ("matmul", "matmul(%x, add(%x, %w))", M),
    "FastMathTransform": ("erf", "erf(%x)", M),
    "FoldBatchnormToConv2D": (
        "nn.batch_norm",
        f"nn.batch_norm(nn.conv2d(%x, {FILTER}), {NORM}).0",
        IMAGE,
    ),
    "FuseOps": ("tanh", "tanh(exp(%x))", M),
    "FuseOpsByPattern": ("tanh", "tanh(matmul(%x, %w))", M),
    "FuseTransposeMatmul": ("matmul", "matmul(%x, transpose(%w))", M),
    "OptimizeLayoutTransform": (
        "layout_transform",
        BLOCKED(BLOCKED("%x", "NCHW", "NCHW2c"), "NCHW2c", "NCHW"),
        IMAGE,
    ),
    "RemoveRedundantReshape": ("reshape", "reshape(%x, newshape=[4, 4])", M),
    "ReorderPermuteDimsAfterConcat": (
        "concatenate",
        "concatenate((transpose(%x), transpose(%w)))",
        M,
    ),
    "ReorderTakeAfterMatmul": (
        "take",
        'matmul(%x, take(%w, argmax(%x, axis=[0]), axis=1, mode="fast"))',
        M,
    ),
    "RewriteDataflowReshape": ("reshape", "tanh(reshape(exp(%x), newshape=[16]))", M),
    "ToMixedPrecision": ("matmul", "matmul(%x, %w)", M),
}


@pytest.mark.parametrize("name", BACKEND.effect_passes)
def test_a_pass_rewrites_what_its_explanation_says(name):
    operator, body, arguments = AS_EXPLAINED[name]
    start = program("negative(%x)", arguments)
    goal = {"wanted": [[name, operator]], "start": start, "budget": 4}
    assert grade(goal, program(f"(negative(%x), {body})", arguments)) == (1, "the goal is met")
    assert EXPLANATIONS[name].looks_for in grade(goal, start).reason


def test_a_prompt_explains_its_passes_and_operators():
    env = gymnasium.make("relay_gym/GraphBuild-v1")
    for seed in range(8):
        env.reset(seed=seed)
        prompt = pose(env)["prompt"]
        assert all(EXPLANATIONS[name].looks_for in prompt for name in env.goal.passes)
        assert all(signature(operator) in prompt for _, operator in env.goal.wanted)
    assert signature("clip") == "clip(x, a_min=..., a_max=...)"
    assert signature("concatenate") == "concatenate((a, b, ...), axis=0)"
    assert all(signature(name).startswith(f"{name}(") for name in OPERATORS)
