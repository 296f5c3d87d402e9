import os

import gymnasium
import numpy as np
import pytest

from relay_gym.compilers.coverage import CoverageUnavailable
from relay_gym.envs.build.goal_observation import PARTS
from relay_gym.envs.replay import replay
from relay_gym.graph.text import parse
from support import require

require(os.uname().machine == "x86_64", "coverage needs x86-64")
pytestmark = pytest.mark.slow  # The first use of coverage disassembles TVM's libraries.

GOAL = {"wanted": [["FuseOps", "exp"]]}


def program(body):
    return parse(f"def @main(%x: Tensor[(2, 2), float32]) {{ {body} }}")


def started(**options):
    env = gymnasium.make("relay_gym/GraphBuild-v1", reward="blocks", **options).unwrapped
    return env, env.reset(seed=0, options={"goal": GOAL, "benchmark": program("exp(%x)")})[0]


def test_new_code_is_paid_and_shown_and_more_of_the_same_hardly_is():
    env, first = started()
    twin = env.fork()
    seen, novel, _, _, info = env.multistep(env.actions_for(program("nn.softmax(exp(%x))")))
    _, repeated, *_ = twin.multistep(twin.actions_for(program("exp(exp(exp(%x)))")))
    assert novel == pytest.approx(info["blocks"] / 1000)
    assert novel > 2 * repeated > 0
    assert seen in env.observation_space
    assert first["coverage"][0, PARTS.index("target/")] > 0.5 and not first["coverage"][1].any()
    assert seen["coverage"][1, PARTS.index("s_tir/transform/")] > 0


def test_a_fork_and_a_replay_earn_the_same():
    env = gymnasium.make("relay_gym/GraphBuild-v1", reward="blocks", level="easy").unwrapped
    env.reset(seed=1)
    actions, twin = [action for _, _, action in env.demonstration()], env.fork()
    (seen, reward, *_), (seen_too, again, *_) = env.multistep(actions), twin.multistep(actions)
    assert reward > 0 and again == pytest.approx(reward, abs=env.reward_margin)
    np.testing.assert_allclose(seen["coverage"], seen_too["coverage"], atol=0.05)
    assert replay(env.state).reproduced


def test_the_chosen_passes_are_paid_at_the_end():
    env, _ = started(max_passes=1, passes=["FuseOps"])
    assert env.step(0)[1] == 0
    env.step(np.flatnonzero(env.action_masks())[-1])
    seen, reward, is_over, *_ = env.step(np.flatnonzero(env.action_masks())[-1])
    assert is_over and reward > 1
    assert seen["coverage"][1].argmax() == PARTS.index("relax/transform/")


def test_it_says_where_coverage_is_not_possible_and_the_default_needs_none(monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    with pytest.raises(CoverageUnavailable, match=r"reward blocks needs coverage: .* x86-64"):
        gymnasium.make("relay_gym/GraphBuild-v1", reward={"progress": 1, "blocks": 0.1})
    assert "coverage" not in gymnasium.make("relay_gym/GraphBuild-v1").observation_space.spaces
