"""Make `fixtures/v1/` with the release that brought each task's v1.

Install a checkout of commit 2d17865 with the extra `minari`, and run this in `tests/`:

    python -m release.make_v1_fixtures CHECKOUT [PART ...]

Like the first release's, these fixtures hold on any x86-64 CPU with AVX2.
"""

import contextlib
import shutil
import sys
from pathlib import Path

import numpy as np

import manual
from relay_gym.agents import cost_model, load_agent
from relay_gym.agents.collecting import collect
from relay_gym.agents.evaluation import evaluate_run
from relay_gym.agents.runs import Settings, load_policy
from relay_gym.agents.tiles.model import TABLE, Model
from relay_gym.agents.training import train
from relay_gym.benchmarks import get_dataset
from relay_gym.compilers.tuning.tiled.table import load_table, save_table
from relay_gym.envs.state import save_states
from release import make_fixtures, pinning
from release.make_fixtures import write
from release.pinning import FIXTURES
from support import cli, cli_json

RELEASE = "2d17865"
STORED = FIXTURES / "v1" / "stored"

COUNTED = {"reward": "kernels", "target": "llvm -mcpu=haswell", "threads": 1}
SMALL = {"max_nodes": 24, "max_configurable": 4, "sample": 12, "budget": 2}
KERNEL = "benchmark://kernels-v1/densenet-growth-14"


def case(env, **options):
    return {"env": f"{env}-v1", "options": options}


GOALS = [
    *(case("GraphBuild", level=level) for level in ("easy", "default", "hard")),
    case("GraphBuild", level="hard", split="test", reward="success"),
    case("GraphBuild", split="valid", max_ops=5),
    case("GraphBuild", benchmark="generator://constrained-v0/7"),
]
DESIGNS = [
    case("Optimize", benchmark="graphs/network.relay", **COUNTED),
    case("Optimize", benchmark=KERNEL, **COUNTED),
]
LAYOUTS = [case("Layout"), case("Layout", **SMALL), case("Layout", task="rank", **SMALL)]
RUNS = {
    "goals": {"env": "GraphBuild-v1", "options": {"level": "easy"}},
    "tiles": {
        "env": "Optimize-v1",
        "options": COUNTED | {"baseline": "default"},
        "benchmarks": "graphs",
    },
    "layout": {"env": "Layout-v1", "options": SMALL},
}
CAMPAIGN = ["--out", "campaign", "--opset", "nn.layer_norm,exp", "--seed", "1", "--workers", "1"]


def names(checkout):
    entries = make_fixtures.public_names(checkout)
    for name in (
        "build:GoalBuildEnv",
        "optimize:TiledOptimizeEnv",
        "layout_search:LayoutSearchEnv",
    ):
        entries[f"relay_gym.envs.{name}"]["bases"] = {"Env": True}  # The manual promises no more.
    write("v1/names", entries)
    write("v1/attributes", make_fixtures.attributes(checkout, [GOALS[0], DESIGNS[1], LAYOUTS[0]]))
    write("v1/commands", pinning.commands())


def examples(checkout):
    """Those that the first release's fixtures lack."""
    (FIXTURES / "v1/manual").mkdir(exist_ok=True)
    known = [path.read_text() for path in FIXTURES.glob("manual/*.py")]
    for page in manual.pages(checkout):
        if not any(program.startswith(manual.examples(page)) for program in known):
            (FIXTURES / "v1/manual" / f"{page.stem}.py").write_text(manual.examples(page))


def datasets(checkout):
    make_fixtures.datasets(checkout, "v1", known=pinning.fixture("splits"), most=41)


@contextlib.contextmanager
def storing(*names):
    """Work in `STORED`, without what these names held before."""
    with contextlib.chdir(STORED):
        for name in names:
            shutil.rmtree(name, ignore_errors=True)
        yield
    for path in [*STORED.rglob("*.png"), *STORED.rglob("*.html"), *STORED.rglob("plans.txt")]:
        path.unlink()  # Nothing reads them.
    for path in [*STORED.rglob("*.json*"), *STORED.rglob("*.csv")]:
        content = path.read_bytes()
        path.write_bytes(content.replace(STORED.as_uri().encode(), pinning.FOLDER_URI.encode()))


def played(case, agent, seed):
    env = pinning.make(case)
    player, (observation, _) = load_agent(agent, env, seed), env.reset(seed=seed)
    over = False
    while not over:
        observation, _, over, *_ = env.step(player(observation, env.action_masks()))
    return env


def episodes(checkout):
    """Each task's episodes, and what each of them made."""
    with storing("graphs"):
        for name in ("network", "second", "third"):
            Path("graphs").mkdir(exist_ok=True)
            for suffix in (".relay", ".relay.npz"):
                shutil.copy(make_fixtures.STORED / f"network{suffix}", f"graphs/{name}{suffix}")
        made, both = {}, ("heuristic", "random")
        for name, cases, agents in [
            ("goals", GOALS, 2 * both),
            ("designs", DESIGNS, both),
            ("layouts", LAYOUTS, both),
        ]:
            envs = [played(c, agent, seed) for c in cases for seed, agent in enumerate(agents)]
            save_states(f"{name}.jsonl", [env.state for env in envs])
            made[name] = list(map(pinning.product, envs))
    write("v1/episodes", made)


def runs(checkout):
    """A run of each task, some steps of an episode, and what its policy makes of them."""
    arrays = {}
    with storing("runs"):
        for name, keywords in RUNS.items():
            settings, folder = Settings.of(steps=1, n_envs=1, **keywords), f"runs/{name}"
            train(settings, folder)
            flatten_moments(f"{folder}/checkpoint.npz")
            if name != "tiles":
                make_fixtures.shrink(f"{folder}/checkpoint.npz")
            evaluate_run(folder, episodes=2, write=True)
            env = settings.make_env()
            env.reset(benchmark=settings.benchmarks and get_dataset(settings.benchmarks)[0])
            episode = {key: array[:-1] for key, array in pinning.play(env, 0, steps=24).items()}
            episode["expected"] = pinning.logits_and_values(load_policy(folder), episode)
            arrays |= {f"{name}/{key}": array for key, array in episode.items()}
    np.savez_compressed(FIXTURES / "v1/policies.npz", **arrays)


def flatten_moments(path):
    """Each of Adam's moments becomes its mean, so that it takes no room in a deflated archive."""
    with np.load(path) as saved:
        arrays = {
            key: np.full_like(array, array.mean()) if key.startswith("exp_avg") else array
            for key, array in saved.items()
        }
    np.savez_compressed(path, **arrays)


def others(checkout):
    """A campaign, a Minari data set, a table and a model of tilings, and a cost model."""
    with storing("campaign", "offline-v0", "tiling-model", "cost-model"):
        [campaign] = cli_json("fuzz", *CAMPAIGN, "--graphs", 4)
        collected = collect("Layout-v1", "heuristic", 2, "offline-v0", options=SMALL)

        save_table("tilings.csv.gz", load_table(TABLE)[::150])
        cli("tilings", "fit", "tilings.csv.gz", "--out", "tiling-model", "--rounds", 0)
        races, model = load_table("tilings.csv.gz"), Model.load("tiling-model")

        families = get_dataset("tpugraphs://layout-cpu-families")
        settings = cost_model.Settings(width=8, steps=10, members=2)
        cost_model.fit(list(families.split("train").benchmarks())[:4], settings).save("cost-model")
        scores = cost_model.CostModel.load("cost-model").scores(families.split("test")[0].load())
    expected = {
        "campaign": campaign | {"flags": CAMPAIGN},
        "offline": collected._asdict(),
        "table": pinning.table_digest(races),
        "tiling-model": pinning.opinions_on_tilings(model, races),
        "cost-model": scores[:32].astype(float).round(6).tolist(),
    }
    write("v1/stored", expected)


PARTS = {part.__name__: part for part in (names, examples, datasets, episodes, runs, others)}

if __name__ == "__main__":
    STORED.mkdir(parents=True, exist_ok=True)
    make_fixtures.make(RELEASE, PARTS, *sys.argv[1:])
