import gymnasium
import numpy as np
import pytest
from torch_geometric.data import Batch
from torch_geometric.nn import GINEConv, Linear

import relay_gym
from relay_gym.core.errors import UsageError
from relay_gym.wrappers import GraphObservation, TextInterface, to_pyg
from toy_env import Digits

CASES = {
    "GraphBuild-v0": {},
    "GraphBuild-v1": {"reward": "success"},
    "Optimize-v0": {"benchmark": "benchmark://kernels-v0/resnet18-shortcut-14", "threads": 1},
    "Rewrite-v0": {},
    "Layout-v0": {},
    "Layout-v1": {"sample": 16},
}


@pytest.mark.parametrize("name", CASES)
def test_observations_fit_their_space_and_a_graph_network(name):
    env = GraphObservation(gymnasium.make(f"relay_gym/{name}", **CASES[name]))
    seen = [env.reset(seed=0)[0], env.fork().multistep([])[0]]
    for _ in range(1 if name == "Optimize-v0" else 6):
        seen.append(env.step(np.flatnonzero(env.action_masks())[-1])[0])
    assert all(each in env.observation_space for each in seen)
    batch, width = Batch.from_data_list(list(map(to_pyg, seen))), len(env.columns)
    layer = GINEConv(Linear(width, 4), edge_dim=1)
    assert batch.validate() and len(batch["edges"]) == len(seen)
    assert layer(batch.x, batch.edge_index, batch.edge_attr).shape == (batch.num_nodes, 4)


def test_a_long_program_is_whole_and_its_nodes_know_their_actions():
    builder = relay_gym.GraphBuilder()
    value = x = builder.input("x", (2, 4))
    for _ in range(200):
        value = builder.call("subtract", value, x)
    env = gymnasium.make("relay_gym/GraphBuild-v0", benchmark=builder.build(), opset="all")
    env = GraphObservation(env)
    env.reset(seed=0)
    nodes, places, links = env.step(env.unwrapped.action_names.index("tanh"))[0]["graph"]
    assert (len(nodes), len(links)) == (201, 400)
    assert np.hstack([links, places])[-2:].tolist() == [[199, 200, 0], [0, 200, 1]]
    last = {name: n for name, n in zip(env.columns, nodes[-1], strict=True) if n}
    assert env.operators[int(last.pop("operator"))] == "subtract"
    env.step(int(last.pop("action")))
    assert env.unwrapped.graph.nodes[-1].inputs == (value,)
    ones = dict.fromkeys(["is_output", "log_dim-2", "result", "float32"], 1)
    assert last == ones | {"rank": 2, "log_size": 3, "log_dim-1": 2}


def test_a_recorded_graph_is_whole():
    env = GraphObservation(gymnasium.make("relay_gym/Layout-v0", max_nodes=2))
    data, whole = to_pyg(env.reset(seed=0)[0]["graph"]), env.observe("graph")
    assert data.x[:, 0].tolist() == whole.opcodes.tolist() and data.num_nodes > 2
    assert data.x[:, 1].nonzero().ravel().tolist() == sorted(whole.configurable)
    assert sorted(data.edge_index.flip(0).T.tolist()) == sorted(whole.edges.tolist())


def test_wrong_arguments_are_named():
    env = gymnasium.make("relay_gym/Layout-v0")
    with pytest.raises(UsageError, match="not to a Text"):
        GraphObservation(TextInterface(env))
    with pytest.raises(UsageError, match="one of relay-gym's environments"):
        GraphObservation(Digits())
    with pytest.raises(UsageError, match="of GraphObservation"):
        to_pyg(env.reset(seed=0)[0])
