"""Small TpuGraphs files for tests."""

import numpy as np


def layout_arrays(nodes=12, configurable=4, configs=30, seed=0):
    """A chain whose run time grows with each configurable node's first slot."""
    rng = np.random.default_rng(seed)
    settings = np.full((configs, configurable, 18), -1, np.float32)
    settings[..., :2] = rng.integers(5, size=(configs, configurable, 2))
    return {
        "node_feat": rng.integers(100, size=(nodes, 140)).astype(np.float32),
        "node_opcode": rng.integers(120, size=nodes, dtype=np.uint8),
        "edge_index": np.stack([np.arange(1, nodes), np.arange(nodes - 1)], axis=1),
        "node_config_ids": np.sort(rng.choice(nodes, configurable, replace=False)),
        "node_config_feat": settings,
        "node_splits": np.array([[0, nodes]]),
        "config_runtime": 10**10 + 1000 * settings[..., 0].sum(1).astype(int) + np.arange(configs),
    }


def write(path, arrays=None, **changes):
    """Write the arrays, with some replaced, and without those that are None."""
    arrays = {**(arrays or layout_arrays()), **changes}
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez_compressed(path, **{key: value for key, value in arrays.items() if value is not None})
    return path
