import dataclasses

import numpy as np
import pytest
from tpugraphs_files import layout_arrays, write

from relay_gym.agents import cost_model, load_agent, runs
from relay_gym.agents.evaluation import evaluate_run
from relay_gym.agents.scoring import score
from relay_gym.agents.training import train
from relay_gym.benchmarks.tpugraphs import find_files, kendall_tau, read
from relay_gym.core.errors import UsageError
from relay_gym.envs.layout import LayoutEnv
from relay_gym.envs.layout.observation import Sample
from relay_gym.envs.layout_search import LayoutSearchEnv
from support import shared

NAMES = ("random", "heuristic", "search", "pretrained")
VALID = "tpugraphs://layout-cpu-families/valid"


@pytest.mark.slow
@pytest.mark.parametrize("budget", [1, 8])
def test_each_agent_beats_chance_on_the_whole_valid_split(budget):
    """Chance earns exactly 0. A sample is a whole graph, so the seed only orders its rows."""
    count, options = len(find_files(VALID)), {"budget": budget}
    for each in score("Layout-v1", NAMES[1:], count, split="valid", options=options):
        assert each.low > 0.3, each.agent


@pytest.mark.parametrize("task", ["search", "rank"])
@pytest.mark.parametrize(
    "name",
    [
        "derived/cleaned_alexnet.npz",
        "derived/tile/fusion.205_11d55dfd21d1a19c.npz",
        "derived/tile/reshape.37_24aa8731e7561309.npz",
        "npz/layout/xla/default/train/unet3d.npz",
    ],
)
def test_agents_need_only_the_observation_on_any_file(name, task):
    options = {"task": task, "sample": 12}
    env = LayoutSearchEnv(shared(f"tpugraphs/{name}"), **options)
    for agent in (load_agent(each, LayoutSearchEnv(**options)) for each in NAMES):
        (seen, _), done = env.reset(seed=0), False
        while not done:
            seen, _, done, _, info = env.step(agent(seen, env.action_masks()))
            assert "masked_action" not in info


@pytest.mark.parametrize("name", NAMES[1:])
def test_an_agent_carries_nothing_from_one_episode_to_another(name):
    """So one agent can play several environments in turn."""
    envs = [LayoutSearchEnv(find_files(VALID)[n].path, sample=32) for n in (0, 0, -1)]
    seen, agent = [env.reset(seed=n)[0] for n, env in enumerate(envs)], load_agent(name, envs[0])
    for _ in range(4):
        for n, env in enumerate(envs):
            action = agent(seen[n], env.action_masks())
            assert action == load_agent(name, env)(seen[n], env.action_masks())
            seen[n] = env.step(action)[0]


def test_the_model_scores_an_observation_as_it_scores_the_file():
    model, file = cost_model.pretrained_model(), find_files(VALID)[-1]
    env = LayoutSearchEnv(file.path, task="rank", sample=16)
    seen, _ = env.reset(seed=0)
    rows = [env.fork().step(action)[4]["row"] for action in range(1, 17)]
    expected = model.scores(file.load(), rows)
    np.testing.assert_allclose(model.sample_scores(Sample.of(seen)), expected, rtol=1e-4)
    assert model.act(seen, env.action_masks()) == 1 + expected.argmin()


def test_measurements_overrule_a_prior_that_knows_nothing(tmp_path):
    graph = read(write(tmp_path / "g.npz", layout_arrays(configs=200)))
    known = np.where(np.arange(graph.num_configs) < 60, graph.runtimes, np.nan)
    model = cost_model.pretrained_model()
    scores = model.fitted_scores(dataclasses.replace(graph, runtimes=known))
    assert kendall_tau(scores[60:], graph.runtimes[60:]) > 0.85
    unmeasured = dataclasses.replace(graph, runtimes=known * np.nan)
    assert np.array_equal(model.fitted_scores(unmeasured), model.scores(graph))


@pytest.mark.parametrize("method", ["scores", "fitted_scores"])
def test_configurations_are_named_as_in_numpy_and_a_missing_one_is_refused(tmp_path, method):
    graph = read(write(tmp_path / "g.npz", layout_arrays(configs=20)))
    scores = getattr(cost_model.pretrained_model(), method)
    for same in (slice(0, 6), np.arange(graph.num_configs) < 6):
        assert np.array_equal(scores(graph, same), scores(graph, range(6)))
    assert scores(graph, []).shape == (0,)
    for wrong in ([0, 10**6], [0.5], [[0, 1]], [True]):
        with pytest.raises(UsageError, match="has the configurations 0 to"):
            scores(graph, wrong)


@pytest.mark.slow
def test_a_few_noisy_measurements_do_not_spoil_a_good_prior():
    model, gains = cost_model.pretrained_model(), []
    for graph in (file.load() for file in find_files(VALID)):
        known = np.where(np.arange(graph.num_configs) < 50, graph.runtimes, np.nan)
        scores = (
            model.scores(graph),
            model.fitted_scores(dataclasses.replace(graph, runtimes=known)),
        )
        before, after = (kendall_tau(each[50:], graph.runtimes[50:]) for each in scores)
        gains.append(after - before)
    assert np.mean(gains) > 0


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("factor", [-1, 0, 1e36])
def test_absurd_sizes_give_finite_scores(tmp_path, factor):
    arrays = layout_arrays()
    graph = read(write(tmp_path / "g.npz", arrays, node_feat=factor * arrays["node_feat"]))
    assert np.isfinite(cost_model.pretrained_model().fitted_scores(graph)).all()


def test_the_agent_refuses_layout_v0():
    env, agent = LayoutEnv(), cost_model.model_agent(cost_model.pretrained_model())
    with pytest.raises(UsageError, match="no observation of Layout-v1"):
        agent(env.reset(seed=0)[0], env.action_masks())


def test_an_agent_is_trained_and_evaluated(tmp_path):
    train(runs.Settings.of("Layout-v1", steps=64, options={"sample": 8}, n_envs=4), tmp_path)
    results = evaluate_run(tmp_path, episodes=4)
    assert (results["env_id"], results["steps"]) == ("relay_gym/Layout-v1", 64)
