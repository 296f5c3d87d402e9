"""An agent's episodes as a Minari data set."""

from __future__ import annotations

import json
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from relay_gym.agents.loading import Agent, load_agent
from relay_gym.agents.scoring import Start, act, held_out, make_env, usual_dataset
from relay_gym.core.errors import UsageError
from relay_gym.core.ownership import claim_folder
from relay_gym.core.storage import PathLike, storage_errors
from relay_gym.envs.base import MaskedEnv

_MARK = {"format": "relay-gym episodes", "version": 1}


class Collected(NamedTuple):
    episodes: int
    steps: int
    mean_return: float


def collect(
    env: str,
    agent: PathLike | Agent,
    episodes: int,
    out: PathLike,
    seed: int = 0,
    *,
    split: str = "train",
    options: Mapping[str, Any] | None = None,
    benchmarks: str | None = None,
    listener: Callable[[float, str], None] = lambda done, status: None,
) -> Collected:
    """Play the episodes that `score` would, and write them to `out/data`.

    Each observation's mask is in `infos["action_mask"]`.
    """
    try:
        import h5py  # noqa: F401  (Minari itself asks for it only when it writes)
        import minari
        from minari.data_collector import EpisodeBuffer
        from minari.dataset.minari_storage import MinariStorage
    except ImportError:
        raise UsageError(
            "collect needs Minari, the `minari` extra: pip install 'relay-gym[minari]'"
        ) from None

    out, returns = Path(out).expanduser(), []
    with (
        make_env(env, split, options) as made,
        claim_folder(out, ["data/*" if (out / "data").is_dir() else "data"], _is_ours),
        storage_errors("write", out),
        tempfile.TemporaryDirectory(prefix=".partial-", dir=out) as scratch,
    ):
        starts = held_out(split, episodes, seed, benchmarks or usual_dataset(made, options))
        name = "a function" if callable(agent) else os.fspath(agent)
        player = agent if callable(agent) else load_agent(agent, made, seed)

        def played() -> Iterator[Any]:
            for done, start in enumerate(starts):
                listener(done / episodes, f"{done} episodes")
                yield EpisodeBuffer(**_episode(made, name, player, start))
                returns.append(made.episode_reward)

        new = Path(scratch, "data").absolute()  # Minari cannot size up a relative one.
        storage = MinariStorage.new(new, made.observation_space, made.action_space, made.spec)
        about = {"dataset_id": _id(out), "algorithm_name": name, "relay_gym": _MARK}
        storage.update_metadata(about | {"minari_version": minari.__version__})
        storage.update_episodes(played())
        result = Collected(episodes, int(storage.total_steps), float(np.mean(returns)))
        if (out / "data").exists():
            (out / "data").rename(Path(scratch, "old"))
        new.rename(out / "data")
    return result


def _episode(env: MaskedEnv, name: str, agent: Agent, start: Start) -> dict[str, Any]:
    """The fields of Minari's `EpisodeBuffer`."""
    observations = [env.reset(seed=start.seed, benchmark=start.benchmark)[0]]
    masks, steps, over = [env.action_masks()], [], False
    while not over:
        shown = {key: array.copy() for key, array in observations[-1].items()}
        observation, reward, terminated, truncated, _ = env.step(act(agent, name, shown, env))
        observations.append(observation)
        masks.append(env.action_masks())
        steps.append((reward, terminated, truncated))
        over = terminated or truncated
    rewards, terminations, truncations = map(np.array, zip(*steps, strict=True))
    return {
        "seed": start.seed,
        "options": start.benchmark and {"benchmark": start.benchmark.uri},
        "observations": {key: np.stack([each[key] for each in observations]) for key in shown},
        "actions": np.array(env.state.actions),
        "rewards": rewards,
        "terminations": terminations,
        "truncations": truncations,
        "infos": {"action_mask": np.stack(masks)},
    }


def _id(folder: Path) -> str:
    """The folder's name, as far as Minari takes it for an id."""
    name = re.sub(r"[^-\w]", "_", folder.resolve().name)
    return name if re.fullmatch(r".+-v\d+", name) else f"{name}-v0"


def _is_ours(path: Path) -> bool:
    try:
        marked = json.loads(path.with_name("metadata.json").read_bytes())["relay_gym"] == _MARK
    except (ValueError, TypeError, KeyError):
        return False
    return bool(marked) and path.name in ("metadata.json", "main_data.hdf5")
