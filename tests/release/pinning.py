"""What is pinned of a name, a command, a graph, an episode and a policy.

`make_fixtures` calls these functions in the release, and the tests call them again in today's code.
"""

import dataclasses
import enum
import hashlib
import inspect
import json
from collections.abc import Mapping
from pathlib import Path

import gymnasium
import numpy as np
import typer

import relay_gym.cli

FIXTURES = Path(__file__).with_name("fixtures")
RELEASES = ".", "v1"
"""The folders in `FIXTURES`: of the first release, and of the one that brought each task's v1."""
FOLDER_URI = "file:///FOLDER"
"""Stands in stored episodes for the folder that holds them."""


def fixture(name):
    return json.loads((FIXTURES / f"{name}.json").read_text())


def digest(content):
    return hashlib.sha256(repr(content).encode()).hexdigest()[:12]


def plain(value):
    """A default or a constant as JSON. A record becomes a dict, so that it may gain fields."""
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, str | int | float | None):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if hasattr(type(value), "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return list(map(plain, value))
    return str(value) if isinstance(value, Path) and not value.is_absolute() else "<object>"


def parameters(function):
    """The names that go by position, in order, and a record of each parameter."""
    try:
        signature = inspect.signature(function).parameters.values()
    except ValueError:  # It is written in C.
        signature = ()
    found = {"positional": [], "parameters": {}}
    for each in signature:
        name = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, each.name)
        record = found["parameters"][name] = {}
        if each.kind <= each.VAR_POSITIONAL:
            found["positional"].append(name)
        if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
            record["named"] = True
        if each.default is not each.empty or name.startswith("*"):
            record["default"] = plain(each.default)
    return found


def described(thing):
    """A public object. Of a class: its constructor, its bases and the members that we wrote."""
    if not callable(thing):
        return {"value": dict.fromkeys(thing, True) if isinstance(thing, Mapping) else plain(thing)}
    if not isinstance(thing, type):
        return parameters(thing)
    members = {}
    for base in reversed(thing.__mro__):
        if base.__module__.startswith("relay_gym"):
            for name in [*inspect.get_annotations(base), *vars(base)]:
                member = getattr(thing, name, None)
                if inspect.isfunction(member) or inspect.ismethod(member):
                    members[name] = parameters(member)
                else:
                    members[name] = {"value": member.value} if isinstance(member, enum.Enum) else {}
    bases = {base.__name__: True for base in thing.__mro__[1:]}
    constructor = {} if issubclass(thing, enum.Enum) else parameters(thing)
    return constructor | {"bases": bases, "members": members}


def commands(command=None, path="relay-gym"):
    """Each command with its arguments and every spelling of its flags, as `parameters` has them."""
    command = command or typer.main.get_command(relay_gym.cli.build_app())
    found = {"positional": [], "parameters": {}}
    for each in command.params:
        record = {"several": each.multiple or each.nargs != 1}
        record |= {} if each.required else {"default": plain(each.default)}
        if each.param_type_name == "argument":
            found["positional"].append(f"argument {len(found['positional']) + 1}")
            found["parameters"][found["positional"][-1]] = record
        else:
            for flag in [*each.opts, *each.secondary_opts]:
                found["parameters"][flag] = record | {"switch": each.is_flag}
    below = getattr(command, "commands", {})
    return {path: found} | {
        key: value
        for name in below
        for key, value in commands(below[name], f"{path} {name}").items()
    }


def content_digest(content, attributes):
    """Of a graph or of measurements: a digest, and a weighted sum over a sample of a graph's data.

    Only the `attributes` of each operator count, since it may gain others. The data is compared
    with a tolerance, since its last bits depend on the CPU.
    """
    if not isinstance(graph := content, relay_gym.Graph):
        fields = "node_features", "opcodes", "edges", "configurable", "runtimes", "config_of_row"
        arrays = [getattr(content, name) for name in fields]
        arrays.append(content.configs(content.measured))
        return [digest([array.astype(float).tolist() for array in arrays]), 0]
    values = [(v.kind, v.name, v.shape, v.dtype, v.data is None) for v in graph.values]
    nodes = [
        (n.op, [v.id for v in n.inputs + n.outputs], [n.attrs[a] for a in attributes[n.op]])
        for n in graph.nodes
    ]
    samples = [v.data.flat[:: 1 + v.size // 64] for v in graph.values if v.data is not None]
    data = np.nan_to_num(np.concatenate([[0.0], *samples]), nan=7, posinf=8, neginf=-8)
    structure = json.dumps([values, nodes, [value.id for value in graph.outputs]])
    return [digest(structure), round(float(data @ np.cos(np.arange(len(data)))), 6)]


def play(env, seed, steps=None):
    """An episode of seeded random actions, or its first `steps`, as arrays over the steps."""
    rng = np.random.RandomState(seed)  # NumPy keeps this stream as it is.
    observation, _ = env.reset(seed=seed)
    rows, action, reward, over = [], -1, 0.0, False
    while True:
        mask = env.action_masks()
        rows.append({"action": action, "mask": mask, **observation, "reward": reward})
        if over or len(rows) - 1 == steps:
            return {key: np.stack([row[key] for row in rows]) for key in rows[0]}
        action = int((rng.random_sample(len(mask)) * mask).argmax())
        observation, reward, over, *_ = env.step(action)


def episode_digest(env, seed):
    """All of an episode that is exact on every CPU."""
    arrays = sorted(play(env, seed).items())
    return digest([hashlib.sha256(a).hexdigest() for _, a in arrays if a.dtype.kind != "f"])


def make(case):
    return gymnasium.make(f"relay_gym/{case['env']}", **case["options"])


def spaces(env):
    boxes = {
        name: [list(box.shape), box.dtype.name, digest([box.low.tolist(), box.high.tolist()])]
        if isinstance(box, gymnasium.spaces.Box)
        else repr(box)
        for name, box in env.observation_space.items()
    }
    names = " | ".join(getattr(env, "action_names", ()))
    return {"observation": boxes, "actions": int(env.action_space.n), "action_names": names}


def opinions(policy, settings):
    """The policy's value, log-probability and entropy at the first steps of an episode."""
    import torch

    env = settings.make_env()
    if settings.benchmarks:
        env.reset(benchmark=relay_gym.benchmarks.get_dataset(settings.benchmarks)[0])
    episode = play(env, 0, steps=12)
    seen = {key: torch.as_tensor(episode[key][:-1]) for key in env.observation_space}
    with torch.no_grad():
        actions = torch.as_tensor(episode["action"][1:])
        results = policy.evaluate_actions(seen, actions, action_masks=episode["mask"][:-1])
    return np.stack([result.numpy().ravel() for result in results])


def logits_and_values(policy, episode):
    """The policy's logits, less their greatest, and its value at each stored step."""
    import torch

    seen = {key: torch.as_tensor(episode[key]) for key in policy.observation_space}
    with torch.no_grad():
        logits = policy.get_distribution(seen, episode["mask"]).distribution.logits.numpy()
        values = policy.predict_values(seen).numpy()
    return np.hstack([np.where(episode["mask"], logits - logits.max(1, keepdims=True), 0), values])


def product(env):
    """What a finished episode of a v1 made: a graph, a plan, or picks that earned a return."""
    if env.spec.name == "GraphBuild":
        return digest(relay_gym.to_relay(env.graph))
    return env.draft.describe() if env.spec.name == "Optimize" else round(env.episode_reward, 6)


def table_digest(races):
    """Of all that `load_table` read."""
    rows = [
        [race.benchmark, race.processor, *race.cpu, race.profile.sizes, *tiling[:10], seconds]
        for race in races
        for tiling, seconds in race.times.items()
    ]
    return [len(races), len(rows), digest(rows)]


def opinions_on_tilings(model, races):
    """For each race: the ranker's scores of its tilings, and the tiling that the policy drafts."""
    return [
        {
            "scores": model.ranker.scores(race.profile, [*race.times], race.cpu).round(6).tolist(),
            "draft": list(model.sample(race.profile, race.cpu)[:10]),
        }
        for race in races
    ]
