"""GraphBuild-v1: the baselines, the rivals and any further agents, on the same held-out goals."""

from __future__ import annotations

import argparse
import sys

from peers import report

from relay_gym.agents.goals.rivals import rivals
from relay_gym.agents.scoring import score, table

CEILINGS = {"random": 0.05, "best fixed script": 0.1, "every motif": 0.1, "blind heuristic": 0.1}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("agents", nargs="*", help="as `relay-gym score --agent` takes them")
    parser.add_argument("--quick", action="store_true", help="a short run, which proves no target")
    parser.add_argument("--episodes", type=int, default=500)
    parser.add_argument("--split", default="test")
    parser.add_argument("--level", default="default")
    given = parser.parse_args()
    episodes = 10 if given.quick else given.episodes
    named = {name: name for name in ("heuristic", "search", *given.agents)}
    agents = {"random": "random", **rivals(given.level, 4 * episodes), **named}
    options = {"level": given.level}
    scores = score("GraphBuild-v1", agents, episodes, split=given.split, options=options)
    for each in scores:
        ceiling = CEILINGS.get(each.agent) if given.level == "default" else None
        report(
            f"GraphBuild-v1, {each.agent}: solved of {episodes} {given.split} goals",
            f"{each.success_rate:.1%}",
            f"at most {ceiling:.0%}" if ceiling else "",
            ceiling and each.success_rate <= ceiling,
        )
    print(f"\n{table(scores)}\n", file=sys.stderr)


if __name__ == "__main__":
    main()
