"""Make `fixtures/` with the first release. `make_v1_fixtures` adds `fixtures/v1/`.

Install a checkout of commit 7c111d1 with real Relay, and run this in `tests/`:

    python -m release.make_fixtures CHECKOUT [PART ...]

The fixtures hold on any x86-64 CPU with AVX2: targets and threads are fixed, no reward measures
time, and floats are compared with a tolerance.
"""

import contextlib
import importlib
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import manual
import relay_gym
from relay_gym import wrappers
from relay_gym.agents import cost_model
from relay_gym.agents.evaluation import evaluate_run
from relay_gym.agents.runs import Settings, load_policy
from relay_gym.agents.training import train
from relay_gym.benchmarks import get_dataset, list_datasets, tpugraphs
from relay_gym.envs.state import save_states
from relay_gym.graph.operators import OPERATORS, OPSETS
from release import pinning
from release.pinning import FIXTURES
from support import cli, cli_json

RELEASE = "7c111d1"
STORED = FIXTURES / "stored"

NETWORK = """
def @main(%x: Tensor[(1, 8, 6, 6), float32], %w: Tensor[(8, 8, 3, 3), float32],
          %b: Tensor[(8), float32], %u: Tensor[(12, 72), float32]) {
  %0 = nn.relu(nn.bias_add(nn.conv2d(%x, %w, padding=[1, 1]), %b));
  nn.dense(nn.batch_flatten(nn.max_pool2d(%0, pool_size=[2, 2], strides=[2, 2])), %u)
}"""
COUNTED = {"reward": "kernels", "target": "llvm", "threads": 1}
SMALL = {"max_nodes": 24, "max_configurable": 4, "sample": 6}


def case(env, seed, steps=None, **options):
    return {"env": f"{env}-v0", "seed": seed, "steps": steps, "options": options}


EPISODES = {
    "build": case("GraphBuild", 0),
    "build-all": case("GraphBuild", 1, opset="all", max_ops=12, reward="validity,diversity=0.5"),
    "build-listed": case("GraphBuild", 2, opset=["nn.dense", "add"], max_ops=4, bounds={"dim": 8}),
    "build-untyped": case("GraphBuild", 3, type_masks=False, reward="validity"),
    "build-extending": case("GraphBuild", 4, benchmark="generator://constrained-v0/7", max_ops=16),
    "build-passes": case("GraphBuild", 5, opset="all", max_ops=12, reward="passes"),
    "build-coverage": case("GraphBuild", 6, max_ops=8, reward="coverage"),
    "build-pipeline": case("GraphBuild", 7, max_ops=3, max_passes=3, reward="compile,faults"),
    "build-relay": case("GraphBuild", 8, max_ops=8, max_passes=2, reward="passes", backend="relay"),
    "optimize": case("Optimize", 0, 0, target="llvm", threads=1),
    "optimize-network": case("Optimize", 1, benchmark="network.relay", **COUNTED),
    "optimize-avx2": case(
        "Optimize",
        2,
        benchmark="network.relay",
        reward="memory,kernels",
        target="llvm -mcpu=haswell",
        threads=2,
    ),
    "optimize-dense": case("Optimize", 3, benchmark="graphs/0.relay", dense=True, **COUNTED),
    "optimize-operators": case("Optimize", 4, 0, benchmark="operators.relay", **COUNTED),
    "optimize-relay": case("Optimize", 5, benchmark="network.relay", backend="relay", **COUNTED),
    "layout": case("Layout", 0),
    "layout-search": case("Layout", 1, task="search"),
    "layout-cropped": case("Layout", 2, max_nodes=6, max_configurable=2, sample=5),
}
SWEEPS = {
    "common": case("GraphBuild", 0, max_ops=16),
    "all": case("GraphBuild", 0, max_ops=16, opset="all"),
    "untyped": case("GraphBuild", 0, opset="all", type_masks=False),
    "layout": case("Layout", 0, **SMALL),
}
RUNS = {
    "build": {"options": {"max_ops": 3}},
    "optimize": {"options": COUNTED, "benchmarks": "graphs"},
    "layout": {"options": SMALL},
}
CAMPAIGN = ["--out", "campaign", "--opset", "nn.layer_norm,exp", "--seed", "1", "--workers", "1"]


def write(name, entries):
    """JSON with one line for each entry."""
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    (FIXTURES / f"{name}.json").write_text(f"{{\n{lines}\n}}\n")


def look_up(path, name):
    return getattr(importlib.import_module(path), name, None)


def mentioned_words(checkout):
    """The words in the manual's code: an attribute is public only if it is among them."""
    notebooks = [json.loads(path.read_text()) for path in checkout.glob("notebooks/*.ipynb")]
    cells = [
        "".join(c["source"]) for n in notebooks for c in n["cells"] if c["cell_type"] == "code"
    ]
    programs = [*map(manual.examples, manual.pages(checkout)), *cells]
    prose = "\n".join(page.read_text() for page in manual.pages(checkout))
    spans = re.findall(r"`([^`]+)`", re.sub(r"(?s)```.*?```", "", prose))
    return set(re.findall(r"\b[a-zA-Z]\w*", " ".join(spans + programs)))


def public_names(checkout):
    """A description of each name of docs/reference/api.md."""
    public = {pair: look_up(*pair) for pair in manual.public_names(checkout)}
    mentioned, entries = mentioned_words(checkout), {}
    for (path, name), thing in public.items():
        entry = entries[f"{path}:{name}"] = pinning.described(thing)
        if isinstance(thing, type):
            members = entry["members"].items()
            entry["members"] = {k: v for k, v in members if k in mentioned or "value" in v}
            bases = [b for b in thing.__mro__[1:-1] if not b.__module__.startswith("relay_gym")]
            bases += [b for b in thing.__mro__[1:] if any(b is t for t in public.values())]
            entry["bases"] = {
                b.__name__: True for b in bases if b.__name__ not in ("ABC", "Generic")
            }
    return entries


def attributes(checkout, cases):
    """The documented attributes and the named observations of each case's environment."""
    mentioned = mentioned_words(checkout)
    return {
        env.spec.id: {"attributes": sorted(mentioned & set(vars(env))), "views": list(env.views)}
        for env in map(pinning.make, cases)
    }


def names(checkout):
    write("names", public_names(checkout))
    write("attributes", attributes(checkout, map(EPISODES.get, ("build", "optimize", "layout"))))
    write("commands", pinning.commands())


def examples(checkout):
    (FIXTURES / "manual").mkdir(exist_ok=True)
    for page in filter(manual.examples, manual.pages(checkout)):
        (FIXTURES / "manual" / f"{page.stem}.py").write_text(manual.examples(page))


def datasets(checkout, folder=".", known=(), most=100):
    """The splits, and up to `most` graphs, of each dataset that no earlier release has `known`."""
    attributes = {name: list(operator.attrs) for name, operator in OPERATORS.items()}
    write(f"{folder}/operators", attributes)
    graphs, splits = {}, {}
    for dataset in (each for each in list_datasets() if each.uri not in known):
        count = dataset.size or 40
        for part in (dataset, *map(dataset.split, ("train", "valid", "test"))):
            uris = list(itertools.islice(part.benchmark_uris(), count))
            splits[part.uri] = [part.size, count, pinning.digest(uris)]
        for benchmark in itertools.islice(dataset.benchmarks(), 0, count, 1 + count // most):
            graphs[benchmark.uri] = pinning.content_digest(benchmark.load(), attributes)
    write(f"{folder}/splits", splits)
    write(f"{folder}/graphs", graphs)


def programs(checkout):
    """A network with weights, a dataset of tiny graphs, and a graph that has every operator."""
    network, builder = relay_gym.parse(NETWORK), relay_gym.GraphBuilder()
    data = relay_gym.random_inputs(network, 0)
    made = {}
    for value in network.inputs:
        weight = value._replace(kind="parameter", data=data[value.name])
        made[value.id] = builder.adopt(value if value.name == "x" else weight)
    for node in network.nodes:
        operands = [made[value.id] for value in node.inputs]
        made[node.outputs[0].id] = builder.call(node.op, *operands, **node.attrs)
    relay_gym.save(builder.build(), STORED / "network.relay")
    np.savez(FIXTURES / "network.npz", x=data["x"], y=relay_gym.evaluate(network, data)[0])

    for number in range(3):
        text = f"def @main(%x: Tensor[(2, {4 + number}), float32]) {{ exp(abs(%x)) }}"
        relay_gym.save(relay_gym.parse(text), STORED / "graphs" / f"{number}.relay")

    builder = relay_gym.GraphBuilder()
    for name in OPSETS["all"]:
        [node] = next(
            relay_gym.generate(opset=[name], max_ops=1, bounds={"dtypes": ["float32"]})
        ).graph.nodes
        builder.call(name, *map(builder.adopt, node.inputs), **node.attrs)
    relay_gym.save(builder.build(), STORED / "operators.relay")


def episodes(checkout):
    cases, arrays = {}, {}
    with contextlib.chdir(STORED):
        for name, case in EPISODES.items():
            env = pinning.make(case)
            played = pinning.play(env, case["seed"], case["steps"])
            # With the steps last, what stays the same is a run of equal bytes.
            arrays |= {f"{name}/{key}": array.T.copy() for key, array in played.items()}
            cases[name] = case | {"spaces": pinning.spaces(env), "return": env.episode_reward}
    write("episodes", cases)
    np.savez_compressed(FIXTURES / "episodes.npz", **arrays)
    sweeps = {}
    for name, case in SWEEPS.items():
        env = pinning.make(case)
        sweeps[name] = case | {"digests": [pinning.episode_digest(env, seed) for seed in range(40)]}
    write("sweeps", sweeps)


def stored(checkout):
    """One of each format in docs/reference/formats.md, and what the release reads from it."""
    with tempfile.TemporaryDirectory() as name, contextlib.chdir(name):
        folder = Path(name).resolve()
        shutil.copytree(STORED / "graphs", "graphs")
        _store_episodes()
        _store_fault(checkout)
        expected = _store_runs() | _store_layouts()
        expected["campaign"] = cli_json("fuzz", *CAMPAIGN, "--graphs", 4)[0] | {"flags": CAMPAIGN}
        _store_cache()
        for path in [*folder.rglob("*.png"), *folder.rglob("*.html"), *folder.rglob("plans.txt")]:
            path.unlink()  # Nothing reads them.
        for path in [*folder.rglob("*.json*"), *folder.rglob("*.csv")]:
            path.write_bytes(
                path.read_bytes().replace(folder.as_uri().encode(), pinning.FOLDER_URI.encode())
            )
        for part in folder.iterdir():
            shutil.rmtree(STORED / part.name, ignore_errors=True)
        shutil.copytree(folder, STORED, dirs_exist_ok=True)
    write("stored", expected)


def _store_episodes():
    states = []
    for name in ("build-all", "build-coverage", "optimize-network", "layout-search"):
        case = EPISODES[name]
        if case["env"] == "Optimize-v0":
            case = case | {"options": case["options"] | {"benchmark": "graphs/0.relay"}}
        env = pinning.make(case)
        pinning.play(env, case["seed"])
        if name == "build-coverage":  # A second episode has a memory of the first.
            env.reset()
            while env.choice:
                env.step(np.flatnonzero(env.action_masks())[-1])
        states.append(env.state)
    save_states("episodes.jsonl", states)
    save_states("episodes.csv", states)
    env = pinning.make(EPISODES["build-listed"])
    with wrappers.SynchronousSqliteLogger(env, "log.sqlite", observations=["relay"]) as logged:
        pinning.play(logged, 0)


def _store_fault(checkout):
    graph = relay_gym.load(checkout / "docs/faults/expand-matmul-values.relay")
    env = pinning.make(case("Optimize", 0, benchmark=graph, fault_dir="faults", **COUNTED))
    env.reset(seed=0)
    *_, info = env.multistep([env.action_names.index("pass:ExpandMatmulOfSum"), *[0] * 20])
    assert info["verdict"] == "wrong-result"


def _store_runs():
    expected = {}
    for name, keywords in RUNS.items():
        settings, folder = Settings.of(name, steps=1, n_envs=1, **keywords), f"runs/{name}"
        train(settings, folder)
        if name != "optimize":
            shrink(f"{folder}/checkpoint.npz")
        evaluate_run(folder, episodes=2, write=True)
        opinions = pinning.opinions(load_policy(folder), settings)
        expected[folder] = opinions.astype(float).round(6).tolist()
    return expected


def shrink(path):
    """Round the tensors to powers of two, and deflate the archive, to a fifth of its size."""
    with np.load(path) as saved:
        arrays = dict(saved)
    for key, array in arrays.items():
        if key.startswith(("weight/", "exp_avg")):
            arrays[key] = (array.view(np.uint32) & 0xFF800000).view(np.float32)
    np.savez_compressed(path, **arrays)


def _store_layouts():
    shipped = get_dataset("tpugraphs://layout-cpu-shipped")
    model = cost_model.fit(shipped.split("train"), cost_model.Settings(width=8, steps=30))
    model.save("cost-model")
    cli("tpugraphs", "record", STORED / "network.relay", "--out", "recording", "--configs", 4)
    [recorded] = tpugraphs.find_files("recording")
    return {
        "cost-model": model.scores(shipped.split("test")[0].load()).round(6).tolist(),
        "recording": pinning.content_digest(recorded.load(), {}),
    }


def _store_cache():
    environment = os.environ | {"RELAY_GYM_CACHE": str(Path("cache").resolve())}
    cli("check", "graphs/0.relay", env=environment)
    cli("tpugraphs", "info", "recording", env=environment)
    cli("replay", "episodes.jsonl", env=environment)


PARTS = {part.__name__: part for part in (programs, names, examples, datasets, episodes, stored)}


def make(release, parts, checkout, *chosen):
    """Run the chosen parts, or all, after checking that relay_gym is that release."""
    checkout = Path(checkout).resolve()
    if subprocess.run(["git", "diff", "--quiet", release], cwd=checkout).returncode:
        sys.exit(f"{checkout} differs from commit {release}")
    if not Path(relay_gym.__file__).resolve().is_relative_to(checkout):
        sys.exit(f"relay_gym is imported from {relay_gym.__file__}, not from {checkout}")
    with tempfile.TemporaryDirectory() as empty:
        os.environ["RELAY_GYM_CACHE"] = os.environ["RELAY_GYM_TPUGRAPHS"] = empty
        for name in chosen or parts:
            print(name, flush=True)
            parts[name](checkout)


if __name__ == "__main__":
    STORED.mkdir(parents=True, exist_ok=True)
    make(RELEASE, PARTS, *sys.argv[1:])
