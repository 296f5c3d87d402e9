"""A small real CompilerGym service, on 127.0.0.1, and the environment that talks to it.

The program is a number, which the actions shrink; the reward is by how much. CompilerGym's own
launcher listens on every interface, so this file starts the server itself.
"""

import argparse
import logging
import shlex
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from relay_gym.wrappers import import_compiler_gym

import_compiler_gym()

import grpc  # noqa: E402
from compiler_gym.datasets import Benchmark, Dataset  # noqa: E402
from compiler_gym.service import CompilationSession, proto  # noqa: E402
from compiler_gym.service.client_service_compiler_env import ClientServiceCompilerEnv  # noqa: E402
from compiler_gym.service.proto import compiler_gym_service_pb2_grpc as rpc  # noqa: E402
from compiler_gym.service.runtime.compiler_gym_service import CompilerGymService  # noqa: E402
from compiler_gym.spaces import Reward  # noqa: E402

URIS = [f"benchmark://numbers-v0/{size}" for size in (40, 50, 60)]
ACTIONS = {"decrement": lambda n: n - 1, "halve": lambda n: n // 2, "keep": lambda n: n}
STEPS = 5


def _pair(*values):
    return proto.Int64Tensor(shape=[2], value=values)


SPACES = {
    "features": proto.Space(int64_box=proto.Int64Box(low=_pair(-99, 0), high=_pair(99, STEPS))),
    "size": proto.Space(double_value=proto.DoubleRange(min=-99)),
    "text": proto.Space(string_value=proto.StringSpace(length_range=proto.Int64Range(min=0))),
}


class Session(CompilationSession):
    action_spaces = (
        proto.ActionSpace(
            name="passes", space=proto.Space(named_discrete=proto.NamedDiscreteSpace(name=ACTIONS))
        ),
    )
    observation_spaces = tuple(
        proto.ObservationSpace(name=name, space=space, default_observation=default)
        for (name, space), default in zip(
            SPACES.items(),
            [
                proto.Event(int64_tensor=_pair(0, 0)),
                proto.Event(double_value=0),
                proto.Event(string_value=""),
            ],
            strict=True,
        )
    )

    def __init__(self, working_directory, action_space, benchmark):
        self.size, self.steps = int(benchmark.program.contents), 0

    def apply_action(self, action):
        self.size = list(ACTIONS.values())[action.int64_value](self.size)
        self.steps += 1
        return self.steps >= STEPS, None, False

    def get_observation(self, space):
        return {
            "features": proto.Event(int64_tensor=_pair(self.size, self.steps)),
            "size": proto.Event(double_value=self.size),
            "text": proto.Event(string_value=f"return {self.size}"),
        }[space.name]


class Shrinkage(Reward):
    def __init__(self):
        super().__init__(name="shrinkage", observation_spaces=["size"])

    def reset(self, benchmark, observation_view):
        self.size = observation_view["size"]

    def update(self, actions, observations, observation_view):
        reward, self.size = self.size - observations[0], observations[0]
        return np.float64(reward)


class Numbers(Dataset):
    def __init__(self):
        super().__init__(name="benchmark://numbers-v0", license="MIT", description="Numbers")

    def benchmark_uris(self):
        return iter(URIS)

    def benchmark_from_parsed_uri(self, uri):
        if str(uri) not in URIS:
            raise LookupError(uri)
        return Benchmark.from_file_contents(uri, uri.path[1:].encode())


def launcher(folder):
    """An executable from which CompilerGym starts a service of its own for each environment."""
    path = Path(folder) / "service"
    path.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, __file__])} "$@"\n')
    path.chmod(0o700)
    return path


def make(service, observation_space="features", reward_space="shrinkage"):
    """`service` is a launcher, or the address of a running service."""
    return ClientServiceCompilerEnv(
        service=service,
        rewards=[Shrinkage()],
        datasets=[Numbers()],
        observation_space=observation_space,
        reward_space=reward_space,
    )


def address(env):
    """Where the service that `env` started listens."""
    return f"127.0.0.1:{env.service.connection.port}"


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--working_dir", type=Path)
    folder = parser.parse_known_args()[0].working_dir
    logging.disable(logging.WARNING)  # Each fork would log a harmless traceback.
    server = grpc.server(ThreadPoolExecutor(2))
    rpc.add_CompilerGymServiceServicer_to_server(CompilerGymService(folder, Session), server)
    port = server.add_insecure_port("127.0.0.1:0")
    signal.signal(signal.SIGTERM, lambda *_: server.stop(0))
    server.start()
    (folder / "port.partial").write_text(str(port))
    (folder / "port.partial").rename(folder / "port.txt")
    server.wait_for_termination()


if __name__ == "__main__":
    main()
