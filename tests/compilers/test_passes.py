"""Every pass of each TVM is offered or left out with a reason, and those offered run."""

import random
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from left_out_passes import LEFT_OUT
from real_relay import require_relay

import relay_gym
from relay_gym import Pipeline, check, fuzz
from relay_gym.compilers.backends import get_backend
from relay_gym.compilers.backends.relax.recipes import recipe
from relay_gym.compilers.backends.running import compiler_text
from relay_gym.compilers.oracle import expectation
from relay_gym.compilers.runtime.tasks import Limits
from relay_gym.fuzz.explorer import Explorer
from relay_gym.fuzz.pipelines import widened

MANUAL = (Path(__file__).parents[2] / "docs/reference/passes.md").read_text()
PACKAGES = {
    "relax": {"relax": "", "tirx": "tir.", "s_tir": "tir."},
    "relay": {"relay": "", "relay.qnn": "qnn."},
}
INVENTORY = """
import importlib
for package, prefix in {packages!r}.items():
    for name, item in vars(importlib.import_module(f"tvm.{{package}}.transform")).items():
        if name[0].isupper() and callable(item):
            print(prefix + name)
"""
NO_PASS = re.compile(r".*(Pass|Config|Callable|Hoisted\w+|FusionPattern|PatternCheckContext)")

NETWORK = """
def @main(%x: Tensor[(1, 4, 3, 3), float32], %k: Tensor[(4, 4, 2, 2), float32] /* parameter */,
          %w: Tensor[(2, 16), float32] /* parameter */) {
  nn.dense(nn.batch_flatten(nn.relu(nn.conv2d(%x, %k))), negative(%w))
}"""
FAKE = """
def @main(%a: Tensor[(64), int8], %b: Tensor[(64), int8]) {
  %0 = add(qnn.dequantize(%a, 0.3f, 1), qnn.dequantize(%b, 0.7f, 0));
  qnn.quantize(%0, 0.11f, 2, out_dtype="int8")
}"""


@pytest.fixture(params=["relax", "relay"])
def backend(request):
    if request.param == "relay":
        require_relay()
    return get_backend(request.param)


@pytest.mark.slow
def test_every_pass_of_tvm_is_offered_or_left_out_with_a_reason(backend):
    source = INVENTORY.format(packages=PACKAGES[backend.name])
    command = [backend.interpreter() or sys.executable, "-c", source]
    found = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    described = MANUAL.partition(f"\n## {backend.name.title()}\n")[2].partition("\n## ")[0]
    left_out = set(" ".join(LEFT_OUT[backend.name].values()).split())
    offered = {name.partition(":")[0] for name in backend.all_passes}
    assert left_out == {name for name in found if not NO_PASS.fullmatch(name)} - offered
    parts = (part for name in backend.all_passes for part in name.split(":"))
    assert [part for part in parts if not re.search(f"[`:]{part}[`:]", described)] == []


@pytest.mark.slow
def test_every_offered_pass_leaves_a_program_that_gives_the_right_result(backend):
    graph = relay_gym.parse(NETWORK)
    reports = {
        name: check(graph, Pipeline(backend.name, (name,), opt_level=0))
        for name in backend.all_passes
    }
    assert {name: r.message for name, r in reports.items() if r.verdict != "ok"} == {}


@pytest.mark.slow
def test_fake_quantization_becomes_integers_and_may_round_otherwise():
    require_relay()
    graph, pipeline = relay_gym.parse(FAKE), Pipeline("relay", ("FakeQuantizationToInteger",))
    assert "dequantize" not in compiler_text(graph, "relay", pipeline.passes)
    assert not check(graph, pipeline).verdict.is_fault
    loose, strict = (expectation(graph, p, 0) for p in (pipeline, Pipeline("relay")))
    [right] = relay_gym.evaluate(graph, loose.arguments)
    near, far = ([right - np.sign(right) * np.int8(steps)] for steps in (1, 20))
    verdicts = [loose.judge(near).verdict, loose.judge(far).verdict, strict.judge(near).verdict]
    assert verdicts == ["inconclusive", "wrong-result", "wrong-result"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["FuseOps", "PartialEvaluate", "ToANormalForm"])
def test_a_pass_that_hides_constants_is_no_fault_on_quantised_operators(name):
    require_relay()
    pipeline = Pipeline("relay", ("FakeQuantizationToInteger", name), opt_level=0)
    assert check(relay_gym.parse(FAKE), pipeline).verdict in ("ok", "inconclusive")


@pytest.mark.slow
def test_a_relay_script_holds_variants_options_and_unknown_sizes():
    require_relay()
    graph = relay_gym.parse("def @main(%x: Tensor[(?, 2), float32]) { nn.relu(%x) }")
    pipeline = Pipeline("relay", ("qnn.Legalize", "ToMixedPrecision", "FoldConstant:qnn"))
    script = fuzz.standalone_script(fuzz.Case(graph, pipeline, 0, check(graph, pipeline)))
    assert script.count("\nrun(inputs)") == 2
    subprocess.run([get_backend("relay").interpreter(), "-c", script], check=True)


def test_wide_pipelines_are_in_a_valid_order_and_reach_every_pass():
    relax, rng, seen = get_backend("relax"), random.Random(0), set()
    for _ in range(1000):
        passes = widened(relax, rng.sample(relax.passes, 3), rng)
        assert recipe(passes).steps
        seen.update(passes)
    assert seen == set(relax.all_passes)


@pytest.mark.parametrize(("opset", "wide"), [("all", False), ("all-v1", True)])
def test_only_campaigns_on_all_v1_draw_new_passes_and_unknown_sizes(opset, wide):
    explorer = Explorer("constrained", opset, ["relax"], 0, Limits())
    trials = [explorer.draw(index) for index in range(30)]
    passes = {name for trial in trials for name in trial.pipeline.passes}
    assert bool(passes - set(get_backend("relax").passes)) == wide
    assert any(trial.graph.dims for trial in trials) == wide
