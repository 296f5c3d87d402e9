"""A plan reads back, and earns what the episode with its choices does."""

import gymnasium
import numpy as np
import optimize_graphs as graphs
import pytest

from relay_gym import parse
from relay_gym.envs.optimize.env import FAULT_REWARD
from relay_gym.envs.optimize.replies import TEXT, actions_of

IMAGES = parse("""
def @main(%x: Tensor[(1, 16, 6, 6), float32], %w: Tensor[(16, 16, 3, 3), float32]) {
  %0 = nn.conv2d(%x, %w, padding=[1, 1]);
  %1 = nn.conv2d(%0, %w, padding=[1, 1]);
  %2 = nn.conv2d(%1, %w);
  nn.conv2d(%2, %w)
}""")


def started(graph, version=1):
    options = {"reward": "kernels", "threads": 1, "passes": ["FoldConstant", "FuseOps"]}
    env = gymnasium.make(f"relay_gym/Optimize-v{version}", benchmark=graph, **options)
    env.reset(seed=0)
    return env


@pytest.mark.parametrize("version", [0, 1])
def test_any_plan_reads_back(version):
    rng, layouts = np.random.default_rng(0), set()
    for graph in IMAGES, graphs.attention():
        start = started(graph, version).draft
        for _ in range(12):
            state = start
            while state.phase != "done":
                state = state.choose(state.options[rng.integers(len(state.options))])
            again = start
            for action in actions_of(start, state.describe()):
                again = again.choose(action)
            assert (again.phase, again.plan) == ("done", state.plan), state.describe()
            layouts.add(state.plan.layouts)
    assert len(layouts) > 2


def test_the_prompts_own_plan_earns_what_the_heuristic_does():
    env = started(graphs.convolutions())
    episode, prompt = env.fork(), TEXT.prompt(env)
    while not episode.step(episode.advice().argmax())[2]:
        pass
    answer = TEXT.answer(episode)
    pasted = f"\ufeff<think>passes: Nope</think>Sure!\r\n{answer}\r\nThat: [is] it.".replace(
        "\n", "\r\n"
    )
    assert answer in prompt and "lanes:" in prompt
    for reply in answer, pasted:
        assert TEXT.grade(env, reply).reward == pytest.approx(episode.episode_reward)
    assert episode.episode_reward > 0 == TEXT.grade(env, "passes: none").reward
    assert not env.state.actions


@pytest.mark.parametrize(
    ("plan", "reason"),
    [
        ("I would tile it.", "holds no plan"),
        ("passes: Nope", "pass:Nope is not allowed. There are: FoldConstant, FuseOps"),
        ("passes: none\nuses: views", "use:views is not allowed"),
        ("passes: none\nuses: kernels\nother [rows=1]: lanes:8", "unknown kernel"),
        ("passes: none\nuses: kernels\n{kernel}: rows:99", "rows:99 is not allowed for dense"),
        ("passes: none\nuses: kernels\n{kernel}: colour:red", "unknown choice 'colour'"),
    ],
)
def test_a_bad_plan_is_told_why_and_earns_less_than_any_good_one(plan, reason):
    grade = TEXT.grade(
        started(graphs.dense()), plan.format(kernel="dense [rows=13 columns=40 terms=32]")
    )
    assert grade.reward == FAULT_REWARD and reason in grade.reason
