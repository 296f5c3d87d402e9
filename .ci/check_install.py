"""Install relay-gym into a clean environment outside the checkout, and use it there.

Usage: check_install.py wheel|git
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SHIPPED = ("GraphBuild-v1", "Rewrite-v0", "Optimize-v1", "Layout-v1")

EPISODES = """
import gymnasium, numpy, relay_gym

assert "site-packages" in relay_gym.__file__
for name in ("GraphBuild", "Optimize", "Layout"):
    env, over = gymnasium.make(f"relay_gym/{name}-v0"), False
    env.reset(seed=0)
    env.action_space.seed(0)
    while not over:
        over = env.step(env.action_space.sample(env.action_masks().astype(numpy.int8)))[2]
    print(f"{name}: an episode returned {env.episode_reward:.2f}")
"""


def main(source: str) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        requirement = f"git+{ROOT.as_uri()}"
        if source == "wheel":  # It is built from a source distribution, which checks that too.
            subprocess.run([sys.executable, "-m", "build", "-q", "-o", folder, ROOT], check=True)
            requirement = str(next(folder.glob("*.whl")))
        venv.create(folder / "venv", with_pip=True)
        environment = os.environ | {"RELAY_GYM_CACHE": str(folder / "cache"), "PYTHONPATH": ""}

        def run(program: str, *arguments: str | Path) -> str:
            command = [folder / "venv" / "bin" / program, *arguments]
            return subprocess.check_output(command, cwd=folder, env=environment, text=True)

        run("pip", "install", "--no-compile", "--constraint", ROOT / "constraints.txt", requirement)
        short = ["--steps", "2000", "--episodes", "8"]
        results = json.loads(run("relay-gym", "train", *short, "--out", "run", "--json"))
        print(f"train: the mean return is {results['mean_return']:.2f}")
        print(run("python", "-c", EPISODES), end="")
        for env in SHIPPED:
            options = ["--env", env, "--agent", "pretrained", "--episodes", "2", "--json"]
            mean = json.loads(run("relay-gym", "score", *options))["mean_return"]
            print(f"{env}: the shipped agent's mean return is {mean:.2f}")
            if not mean > 0:
                sys.exit("that is no better than doing nothing")


if __name__ == "__main__":
    if sys.argv[1:] not in (["wheel"], ["git"]):
        sys.exit(__doc__)
    main(sys.argv[1])
