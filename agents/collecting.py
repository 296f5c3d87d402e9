"""An agent's episodes as a Minari data set, or as chat messages."""

from __future__ import annotations

import contextlib
import copy
import json
import os
import re
import shutil
import statistics
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from relay_gym.agents.episodes import Player, Setup, Start
from relay_gym.agents.learning.rollouts import one_by_one, play
from relay_gym.agents.loading import Source, name_of
from relay_gym.agents.recipe import Listener
from relay_gym.agents.scoring.solutions import write_solutions
from relay_gym.core.errors import UsageError
from relay_gym.core.ownership import claim_folder
from relay_gym.core.storage import PathLike, storage_errors
from relay_gym.envs.state import as_json
from relay_gym.wrappers.forking import Env

_MARK = {"format": "relay-gym episodes", "version": 1}
_DATA, _UNFINISHED = "data", "unfinished"
_METADATA, _EPISODES = "metadata.json", "main_data.hdf5"
_RESUME = "relay_gym_unfinished"
"""Until the last episode is written, this entry of the metadata says what is being collected."""


class Collected(NamedTuple):
    episodes: int
    steps: int
    mean_return: float


def collect(
    env: str,
    agent: Source,
    episodes: int,
    out: PathLike,
    seed: int = 0,
    *,
    split: str = "train",
    options: Mapping[str, Any] | None = None,
    benchmarks: str | None = None,
    listener: Listener = lambda done, status: None,
) -> Collected:
    """Play the episodes that `score` would, and write them to `out/data`.

    Each observation's mask is in `infos["action_mask"]`. If it is stopped, the finished episodes
    stay, and the same call goes on from them. They lie in `out/unfinished` while `out/data` holds
    an earlier data set, which only a whole one replaces.

    If `out` ends in ".jsonl", it gets the prompts with the agent's solutions, as chat messages.
    """
    setup = Setup.of(env, options, split, seed, benchmarks)
    if Path(out).suffix.lower() == ".jsonl":
        solved = write_solutions(setup, agent, episodes, out, listener)
        mean = statistics.fmean([each.total for each in solved] or [0])
        return Collected(len(solved), sum(len(each.actions) for each in solved), mean)
    try:
        import h5py  # noqa: F401  (Minari itself asks for it only when it writes)
        import minari  # noqa: F401
    except ImportError:
        raise UsageError("collect needs Minari: pip install 'relay-gym[minari]'") from None
    out = Path(out).expanduser().absolute()
    ours = [f"{name}/*" if (out / name).is_dir() else name for name in (_DATA, _UNFINISHED)]
    with (
        setup.opened(episodes) as (made, starts),
        claim_folder(out, ours, _is_ours),
        storage_errors("write", out),
    ):
        player = Player(name_of(agent), agent, made, seed)
        job = as_json([*setup, player.identity, player.digest()])
        storage = _resumed(out, job, episodes) or _new(out, made, player.name, job)
        try:
            # On its own thread, a write is finished whatever interrupts this one.
            with ThreadPoolExecutor(1) as writer:
                for done in range(storage.total_episodes, episodes):
                    listener(done / episodes, f"{done} episodes")
                    writer.submit(_append, storage, _episode(made, player, starts[done])).result()
        except BaseException:
            if not storage.total_episodes:
                shutil.rmtree(storage.data_path)
            raise
        storage.update_metadata({_RESUME: None})
        result = Collected(episodes, int(storage.total_steps), _mean_return(storage.data_path))
        if storage.data_path.name == _UNFINISHED:
            shutil.rmtree(out / _DATA, ignore_errors=True)
            storage.data_path.rename(out / _DATA)
    return result


def _resumed(out: Path, job: Any, episodes: int) -> Any:
    """The storage in which this job was stopped, less any episode that a kill cut short."""
    import h5py
    from minari.dataset.minari_storage import MinariStorage

    for folder in (out / _UNFINISHED, out / _DATA):
        with contextlib.suppress(ValueError, OSError, KeyError, RuntimeError):
            about = MinariStorage.read_raw_metadata(folder)
            if about.get(_RESUME) == job and about["total_episodes"] <= episodes:
                with h5py.File(folder / _EPISODES, "a") as file:
                    file.pop(f"episode_{about['total_episodes']}", None)
                return MinariStorage.read(folder)
    return None


def _new(out: Path, env: Env, agent: str, job: Any) -> Any:
    import minari
    from minari.dataset.minari_storage import MinariStorage

    shutil.rmtree(out / _UNFINISHED, ignore_errors=True)
    _require_room(out, 0)
    folder = out / (_UNFINISHED if (out / _DATA).exists() else _DATA)
    spec = env.spec if isinstance(getattr(env.spec, "entry_point", None), str) else None
    spaces = env.observation_space, env.action_space
    storage = MinariStorage.new(folder, *spaces, spec, jpeg_encoding=False)
    about = {"dataset_id": _id(out), "algorithm_name": agent, "relay_gym": _MARK, _RESUME: job}
    storage.update_metadata(about | {"minari_version": minari.__version__})
    return storage


def _episode(env: Env, player: Player, start: Start) -> dict[str, Any]:
    """The fields of Minari's `EpisodeBuffer`."""
    rollout = start.rollout(env)
    player.begin(start)
    play(one_by_one(lambda seen, mask: player(copy.deepcopy(seen), mask.copy())), [rollout])
    observations, masks, actions, *_ = zip(*rollout.moves, strict=True)
    is_last = np.arange(len(actions)) == len(actions) - 1
    return {
        "seed": start.seed,
        "options": start.benchmark and {"benchmark": start.benchmark.uri},
        "observations": _stacked([*observations, rollout.observation]),
        "actions": np.array(actions),
        "rewards": np.array(rollout.rewards),
        "terminations": is_last & rollout.terminated,
        "truncations": is_last & rollout.truncated,
        "infos": {"action_mask": np.stack([*masks, rollout.mask()])},
    }


def _stacked(observations: Sequence[Any]) -> Any:
    first = observations[0]
    if isinstance(first, Mapping):
        return {key: _stacked([each[key] for each in observations]) for key in first}
    if isinstance(first, tuple):
        return tuple(map(_stacked, zip(*observations, strict=True)))
    return list(observations) if isinstance(first, str) else np.stack(observations)


def _append(storage: Any, episode: dict[str, Any]) -> None:
    from minari.data_collector import EpisodeBuffer

    _require_room(storage.data_path, 4 * _bytes(episode))  # HDF5 pads its chunks.
    storage.update_episodes([EpisodeBuffer(**episode)])


def _bytes(value: Any) -> int:
    if isinstance(value, dict | tuple):
        return sum(map(_bytes, value.values() if isinstance(value, dict) else value))
    return np.asarray(value).nbytes + 4096


def _require_room(folder: Path, size: int) -> None:
    """Raise as a write of so much more would. When one of its own fails, HDF5 crashes."""
    episodes = folder / _EPISODES
    with tempfile.TemporaryFile(dir=folder) as probe:
        written = episodes.stat().st_size if episodes.exists() else 0
        os.posix_fallocate(probe.fileno(), written, size + (1 << 16))


def _mean_return(folder: Path) -> float:
    import h5py

    with h5py.File(folder / _EPISODES) as file:
        return statistics.fmean(episode["rewards"][:].sum() for episode in file.values())


def _id(folder: Path) -> str:
    """The folder's name, as far as Minari takes it for an id."""
    name = re.sub(r"[^-\w]", "_", folder.resolve().name)
    return name if re.fullmatch(r".+-v\d+", name) else f"{name}-v0"


def _is_ours(path: Path) -> bool:
    try:
        marked = json.loads(path.with_name(_METADATA).read_bytes())["relay_gym"] == _MARK
    except (ValueError, TypeError, KeyError):
        return False
    return bool(marked) and path.name in (_METADATA, _EPISODES)
