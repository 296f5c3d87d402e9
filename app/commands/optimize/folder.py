"""The folder of `optimize --out`: the library, and the episodes that made it."""

from __future__ import annotations

import contextlib
import dataclasses
import filecmp
import re
from collections.abc import Sequence
from pathlib import Path

from relay_gym.commands.optimize.searching import Winner
from relay_gym.compilers.tuning.libraries import FORMAT, RECORD, VERSION, Size, export
from relay_gym.compilers.tuning.libraries import LIBRARY as LIBRARY
from relay_gym.core.ownership import begins_with, claim_folder
from relay_gym.core.storage import partial_path, write_file, write_record
from relay_gym.envs.state import EnvState, load_states, save_states
from relay_gym.graph.text import save

ACTIONS, _PLAN = "actions.jsonl", "plan.txt"


def claim(out: Path) -> contextlib.AbstractContextManager[None]:
    return claim_folder(out, (ACTIONS, _PLAN, LIBRARY, RECORD), _is_ours)


def write(out: Path, winners: Sequence[Winner]) -> list[str]:
    """Returns the URI of each size's program."""
    library, fields = export([Size(p.dims, env.draft, p.demands) for p, env, *_ in winners])
    states = [_saved(winner, out) for winner in winners]
    first, *others = (out / f"{state.benchmark}.npz" for state in states)
    for weights in others:
        _link(weights, first)
    plans = [f"size: {w.program.size}\n" * bool(others) + w.env.draft.describe() for w in winners]
    save_states(out / ACTIONS, states)
    write_file(out / _PLAN, "\n\n".join(plans) + "\n")
    write_file(out / LIBRARY, library)
    write_record(out / RECORD, FORMAT, VERSION, fields)
    return [state.benchmark for state in load_states(out / ACTIONS)]


def _saved(winner: Winner, out: Path) -> EnvState:
    """The episode. Its program is saved, without `--inputs`, so that the folder replays."""
    graph, state = winner.program.graph, winner.env.state
    if winner.program.benchmark:
        return state
    graph = graph.with_values(value._replace(data=None) for value in graph.inputs)
    save(graph, out / (name := f"program-{graph.content_hash[:8]}.relay"))
    return dataclasses.replace(state, benchmark=f"./{name}")


def _link(path: Path, twin: Path) -> None:
    """Let equal files share their room on the disk."""
    with contextlib.suppress(OSError):  # There are no weights, or the file system has no links.
        if filecmp.cmp(path, twin, shallow=False):
            (link := partial_path(path, "link")).hardlink_to(twin)
            link.replace(path)


def _is_ours(path: Path) -> bool:
    """The episodes mark the folder, and so are written first. Several each have a program in it."""
    states = load_states(path.with_name(ACTIONS))
    beside = all(re.search(r"/program-\w{8}\.relay$", state.benchmark) for state in states)
    marked = bool(states) and states[0].env_id.startswith("relay_gym/Optimize-")
    starts = {".txt": b"(passes|size): ", ".json": rb'{\s*"format": "relay-gym library"'}
    return (
        marked and (beside or len(states) == 1) and begins_with(starts.get(path.suffix, b""))(path)
    )
