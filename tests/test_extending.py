"""What the manual promises to those who register operators and back ends."""

import gymnasium
import numpy as np
import optimize_graphs as graphs
import pytest

import relay_gym
from relay_gym.agents.tuning import tune
from relay_gym.compilers.backends import BACKENDS, Checker, PlanRunner, register_backend
from relay_gym.compilers.backends.relax import BACKEND, RelaxBackend, register_lowering
from relay_gym.compilers.oracle import Expectation
from relay_gym.envs.optimize import OptimizeEnv
from relay_gym.fuzz import run_campaign
from relay_gym.graph.operators import OPERATORS, Numerics, Operator, pole, register_operator, steps
from relay_gym.wrappers import make_vector_env


@pytest.fixture(autouse=True)
def _unregister():
    yield
    for registry in OPERATORS, BACKENDS, BACKEND.user_lowerings:
        for name in registry.users:
            registry.unregister(name)


class Fusion(RelaxBackend):
    name = "fusion"
    rewarded_passes = ("FuseOps", "FuseTransposeMatmul")


def test_the_manuals_back_end_schedules_in_optimize():
    register_backend(Fusion())
    env = OptimizeEnv(graphs.convolutions(), backend="fusion", threads=1, reward="kernels")
    env.reset(seed=0)
    best = tune(env, seconds=0)
    assert best.draft.plan.schedules and best.observe("measurement").verdict == "ok"


def able_to(*kept):
    class Limited(RelaxBackend):
        name = "limited"
        capabilities = {each: BACKEND.capabilities[each] for each in kept}  # noqa: RUF012

    register_backend(Limited())
    return Limited.name


@pytest.mark.parametrize(
    ("name", "options", "kept", "missing"),
    [
        ("Optimize-v0", {}, Checker, "carry out and time plans"),
        ("Optimize-v0", {}, PlanRunner, "check programs"),
        ("GraphBuild-v0", {"reward": "passes"}, Checker, "report which passes rewrite"),
        ("GraphBuild-v0", {"reward": "faults"}, PlanRunner, "check programs"),
    ],
)
def test_a_missing_capability_is_named_when_the_environment_is_made(name, options, kept, missing):
    with pytest.raises(relay_gym.Error, match=f"the limited back end cannot {missing}"):
        gymnasium.make(f"relay_gym/{name}", backend=able_to(kept), **options)


def test_a_campaign_needs_scripts_before_it_starts(tmp_path):
    with pytest.raises(relay_gym.Error, match="cannot write a standalone script"):
        run_campaign(tmp_path, minutes=0, backends=[able_to(Checker)])
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("reference", "lowering", "trouble", "operand"),
    [
        (np.ceil, lambda op, x: op.ceil(x), steps, "%0"),
        (lambda x: x**-2, lambda op, x: op.divide(op.ones_like(x), x * x), pole(), "%0 - %x"),
    ],
    ids=["step", "pole"],
)
def test_a_step_or_a_pole_needs_its_declaration_and_one_lowering(
    reference, lowering, trouble, operand
):
    """Rounding puts the operand on either side of the trouble, which is no fault."""
    arguments = {"x": np.arange(1, 201, dtype="float32")}

    def checked(numerics, lowering, body):
        register_operator(Operator("mine", reference, dtypes=["float32"], numerics=numerics))
        register_lowering("mine", lowering)
        graph = relay_gym.parse(f"def @main(%x: Tensor[(200), float32]) {{ {body} }}")
        expected = Expectation(graph, arguments)
        excused = np.isinf(expected.bounds().allowed[graph.outputs[0].id]).mean()
        return expected.judge(relay_gym.run(graph, arguments)).verdict, excused

    near, declared = f"%0 = exp(log(%x)); mine({operand})", Numerics(trouble=trouble)
    assert checked(Numerics(), lowering, near)[1] < 0.9
    verdict, excused = checked(declared, lowering, near)
    assert verdict == "inconclusive" and excused > 0.99
    assert checked(declared, lowering, "mine(%x + 0.5f)") == ("ok", 0)
    assert checked(declared, lambda op, x: op.floor(x), "mine(%x + 0.5f)")[0] == "wrong-result"


def test_a_users_operator_hides_a_later_built_in_one():
    text = "def @main(%x: Tensor[(3), float32]) { cumsum(%x) }"
    inputs = {"x": np.array([1, 2, 3], "float32")}

    def results():
        graph = relay_gym.parse(text)
        return [how(graph, inputs)[0].tolist() for how in (relay_gym.evaluate, relay_gym.run)]

    assert results() == [[1, 3, 6]] * 2
    register_operator(Operator("cumsum", np.negative, dtypes=["float32"]))
    assert relay_gym.check(relay_gym.parse(text)).verdict == "unsupported"
    register_lowering("cumsum", lambda op, x: op.negative(x))
    assert results() == [[-1, -2, -3]] * 2


def test_it_does_so_in_a_subprocess_too():
    register_operator(Operator("cumsum", np.negative, dtypes=["float32"]))
    options = {"opset": "cumsum", "max_ops": 1, "reward": "diversity"}
    envs = make_vector_env("relay_gym/GraphBuild-v0", subprocess=True, env_kwargs=options)
    envs.reset(seed=0)
    while not envs.step(envs.action_masks().argmax(axis=1))[2].all():
        pass
    [graph] = envs.call("graph")
    envs.close()
    assert [(node.op, dict(node.attrs)) for node in graph.nodes] == [("cumsum", {})]
