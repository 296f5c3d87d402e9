"""Draw an episode of each task for the manual, and all four together for the README."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from relay_gym.agents import load_agent
from relay_gym.agents.learning.rollouts import Rollout, one_by_one, play
from relay_gym.graph import picture

FOLDER = Path(__file__).parents[1] / "docs" / "images"


def episode(task: str, agent: str, seed: int, **options: Any) -> Rollout:
    env = gymnasium.make(f"relay_gym/{task}", **options)
    rollout = Rollout.start(env, seed)
    play(one_by_one(load_agent(agent, env)), [rollout])
    return rollout


def graph_build(axes: Axes) -> None:
    env = episode("GraphBuild-v1", "search", 3, split="valid").env
    graph, goal = env.graph, env.goal
    env.reset(seed=3)
    canvas = FigureCanvasAgg(picture.draw(graph, range(len(env.graph.nodes), len(graph.nodes))))
    canvas.figure.set_dpi(200)
    canvas.draw()
    pixels = np.asarray(canvas.buffer_rgba())[..., :3]
    rows, columns = np.nonzero((pixels < 250).any(2))
    axes.imshow(pixels[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1])
    axes.set(title="GraphBuild: add operations (red) that passes rewrite", xticks=[], yticks=[])
    axes.set_xlabel("\n".join(f"{name} must rewrite {op}" for name, op in goal.wanted))
    axes.set_frame_on(False)


def rewrite(axes: Axes) -> None:
    rollout = episode("Rewrite-v0", "heuristic", 0, split="valid")
    axes.plot(2.0 ** -np.cumsum([0, *rollout.rewards[1::2]]), drawstyle="steps-post")
    axes.set(title="Rewrite: make a program cheaper", ylim=0)
    axes.set(xlabel="rules applied by the heuristic", ylabel="cost, as a share of the first")


def optimize(axes: Axes) -> None:
    kernel = "benchmark://kernels-v0/resnet18-shortcut-14"
    options = {
        "benchmark": kernel,
        "reward": "kernels",
        "threads": 2,
        "target": "llvm -mcpu=haswell",
    }
    state = episode("Optimize-v1", "heuristic", 0, **options).env.draft
    profile, tiling = state.kernels[0].profile, dict(state.plan.schedules)[state.kernels[0].key]
    height, width = tiling.rows, tiling.vectors * tiling.lanes
    height, width = (width, height) if tiling.algorithm == "transposed" else (height, width)
    rows, columns = np.indices((profile.rows, profile.columns))
    tiles = rows // height, columns // width
    shared = tiles[tiling.split == "columns"]
    thread = (shared > shared.max() / 2) * (tiling.split != "none")
    axes.imshow(2 * thread + sum(tiles) % 2, cmap="tab20", vmax=20, aspect="auto")
    axes.set(title="Optimize: choose how each kernel runs", ylabel="pixels of a convolution")
    axes.set_xlabel(f"channels, in register tiles of {height} x {width}, coloured by thread")


def layout(axes: Axes) -> None:
    graph = "tpugraphs://layout-cpu-families/valid/bottleneck000"
    env = episode("Layout-v1", "search", 0, benchmark=graph).env
    times = env._episode.runtimes / env._episode.runtimes.min()
    picks = [*env.observe("picks")]
    axes.plot(times, ".", color="0.75", label="not measured")
    axes.plot(picks, times[picks], "o", color="C3", label="the agent's 8 picks")
    axes.set(title="Layout: find a fast configuration", xlabel="configurations of one graph")
    axes.set_ylabel("run time over the best")
    axes.legend(loc="upper right")


def save(name: str, size: tuple[float, float], *panels: Callable[[Axes], None]) -> None:
    figure = Figure(figsize=size, dpi=100, layout="constrained")
    side = round(len(panels) ** 0.5)
    for panel, axes in zip(panels, figure.subplots(side, side, squeeze=False).flat, strict=True):
        panel(axes)
    FOLDER.mkdir(exist_ok=True)
    figure.savefig(FOLDER / f"{name}.png")


if __name__ == "__main__":
    tasks = graph_build, rewrite, optimize, layout
    for task in tasks:
        save(task.__name__.replace("_", "-"), (7, 4.2), task)
    save("tasks", (11, 7), *tasks)
