from types import SimpleNamespace

import optimize_graphs as graphs
import pytest

from relay_gym.agents.search import greedy_search
from relay_gym.agents.tuning import tune
from relay_gym.agents.tuning.search import finished
from relay_gym.envs.optimize import OptimizeEnv


@pytest.fixture
def env():
    env = OptimizeEnv(graphs.dense(), threads=1)
    env.reset(seed=0)
    return env


def test_with_no_time_the_search_plays_its_guide(env):
    advised = env.fork()
    graphs.play(advised, graphs.advised)
    assert tune(env, 0).state.actions == advised.state.actions
    assert env.state.actions == ()


@pytest.mark.slow
def test_the_search_improves_on_a_poor_guide(monkeypatch):
    """A kernel's time is one over the size of its tile here, and the clock counts races."""

    def no_vectors(draft):
        poor = {"vector_axis:0", "lanes:1", "vectors:1", "row_axis:None"}
        return (
            [2.0 * (str(a) in poor) for a in draft.options] if draft.kernel else draft.heuristic()
        )

    def cost(schedule):
        return 1 / (schedule.width * schedule.rows) if schedule else 2

    def time_schedules(kernel, schedules):
        costs.extend(map(cost, schedules))
        return costs[-len(schedules) :]

    env, reports, costs = OptimizeEnv(graphs.dense(64, 128, 128), target="llvm", threads=1), [], []
    env.reset()
    monkeypatch.setattr(
        "relay_gym.agents.tuning.search.time", SimpleNamespace(monotonic=reports.__len__)
    )
    monkeypatch.setattr(env.draft.space, "time_kernel", time_schedules)
    monkeypatch.setattr(env.draft.measurer, "time_plans", lambda plans: [1.0] * len(plans))
    [(_, first)] = tune(env, 0, no_vectors).draft.plan.schedules
    tuned = tune(env, 40, no_vectors, report=reports.append)
    [(_, best)] = tuned.draft.plan.schedules
    assert tuned.validate() is None and "schedules" in reports[-2]
    assert cost(best) == min(costs) <= cost(first) / 8


def test_greedy_search_finds_the_passes_that_save_kernels():
    env = OptimizeEnv(graphs.dense(), reward="kernels", dense=True, threads=1)
    env.reset()
    found = finished(greedy_search(env, max_steps=2, seed=0).env)
    assert found.draft.phase == "done"
    assert found.draft.measurer.check(found.draft.plan).kernels == 1


def test_an_agent_makes_the_first_plan(env):
    assert (
        tune(env, 0, agent=lambda observation, mask: 0).state.actions == finished(env).state.actions
    )
