"""The owner's side of the Relay back end."""

from __future__ import annotations

from collections.abc import Mapping

from relay_gym.compilers.backends.interface import Backend, PlanRunner, ScriptWriter
from relay_gym.compilers.backends.relay.passes import BUILD_OPTIONS, PASSES, REWARDED, V0_PASSES
from relay_gym.compilers.backends.relay.toolchain import relay_interpreter
from relay_gym.compilers.runtime.worker.protocol import Unsupported
from relay_gym.graph.decompositions import decomposed
from relay_gym.graph.ir import Graph
from relay_gym.graph.sizes import both_sizes
from relay_gym.graph.text import to_relay

WORKER = "relay_gym.compilers.backends.relay.worker"

NOT_IN_RELAY = """
    atan2 eye log_add_exp matmul slice_scatter square std nn.attention nn.attention_bias nn.gelu
    nn.gelu_tanh nn.relu6 nn.rms_norm nn.selu nn.silu nn.softplus
""".split()  # noqa: SIM905


class RelayBackend(Backend):
    name = "relay"
    tasks = f"{WORKER}.tasks"

    @property
    def capabilities(self) -> Mapping[type, str]:
        own: dict[type, str] = {ScriptWriter: f"{WORKER}.scripts", PlanRunner: f"{WORKER}.plans"}
        return {**super().capabilities, **own}

    @property
    def passes(self) -> tuple[str, ...]:
        return V0_PASSES

    @property
    def all_passes(self) -> tuple[str, ...]:
        return (*PASSES, *BUILD_OPTIONS)

    @property
    def rewarded_passes(self) -> tuple[str, ...]:
        return REWARDED

    def encode(self, graph: Graph) -> str | Unsupported:
        """Its text. With unknown sizes, all but the signature must be the same at two of them."""
        text, *others = (to_relay(decomposed(each, NOT_IN_RELAY)) for each in both_sizes(graph))
        if any(other.split("\n", 2)[2] != text.split("\n", 2)[2] for other in others):
            return Unsupported("in Relay's own operators, an unknown size would be baked in")
        return text

    def interpreter(self) -> str:
        return relay_interpreter()


BACKEND = RelayBackend()
