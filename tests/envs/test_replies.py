import json
import time

import gymnasium
import numpy as np
import pytest

from relay_gym import to_relay
from relay_gym.core.errors import UsageError
from relay_gym.envs.build.replies import grade, pose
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
        (0.05, "FuseOps should not rewrite tanh"),
    ]
    for goal, reply in ([GOAL], [GOOD] * 2), (GOAL, None), ({"wanted": GOAL["wanted"]}, GOOD):
        with pytest.raises(UsageError):
            grade(goal, reply)
    with pytest.raises(UsageError, match="has goals"):
        pose(gymnasium.make("relay_gym/Layout-v0"))
