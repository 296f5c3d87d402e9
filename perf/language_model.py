"""A small language model in GraphBuild-v1. It needs `transformers`, so `make perf` skips it."""

from __future__ import annotations

import sys
from pathlib import Path

from peers import report, run_parts

sys.path.append(str(Path(__file__).parents[1] / "examples"))


def play(quick: bool) -> None:
    """`examples/play_with_a_language_model.py`: no training, and no examples in the prompt.

    The model can only spell an allowed action. Neither player may take `finish`: where the model
    may, it solves nothing. At `easy`, a goal needs one operator of twelve.
    """
    from play_with_a_language_model import MODEL, compare

    episodes = 2 if quick else 50
    counts = compare(MODEL, episodes, "easy")
    name = f"{MODEL}: solved of {episodes} test goals at `easy`"
    report(name, str(counts[MODEL]), "", None, f"random {counts['random']}")


if __name__ == "__main__":
    run_parts(__doc__, {"play": play})
