"""A real Ray cluster on 127.0.0.1 that touches nothing else.

By default Ray reports usage, finds its address by way of a public server, looks for accelerators,
and asks cloud metadata services where it runs. It does the last even with usage statistics off,
from the dashboard's process, which it starts even with the dashboard off. So that process is
left out, and a cluster file in the home folder answers the question in case it ever starts.
"""

import contextlib
import os
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path


class Cluster:
    def __init__(self, process):
        self._process = process
        self.address = process.stdout.readline().strip()
        assert self.address.startswith("127.0.0.1:"), "the cluster did not start"

    def kill_last_node(self):
        print("kill", file=self._process.stdin, flush=True)
        assert self._process.stdout.readline() == "killed\n"


@contextlib.contextmanager
def ray_cluster(nodes=2):
    """Nodes of one CPU each. They are kept by a process of their own, which ends with this one."""
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex())  # for the cluster and its clients
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as home:  # Socket paths are short.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        environment = os.environ | {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Loopback only, on Linux too.
            "RAY_raylet_start_wait_time_s": "120",
        }
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(
            [sys.executable, __file__, str(nodes)], env=environment, **pipes
        ) as keeper:
            yield Cluster(keeper)


def _keep(count):
    answers, sys.stdout = sys.stdout, sys.stderr
    from ray import cluster_utils
    from ray._private.accelerators import get_all_accelerator_resource_names
    from ray._private.node import Node

    assert hasattr(Node, "start_api_server")
    Node.start_api_server = lambda *arguments, **keywords: None
    cluster = cluster_utils.Cluster()
    try:
        nodes = [
            cluster.add_node(
                num_cpus=1,
                num_gpus=0,
                resources={
                    name: 0 for name in get_all_accelerator_resource_names() if name != "GPU"
                },
                node_ip_address="127.0.0.1",
                include_dashboard=False,
                object_store_memory=100 << 20,
            )
            for _ in range(count)
        ]
        print(cluster.address, file=answers, flush=True)
        for _ in sys.stdin:
            cluster.remove_node(nodes.pop(), allow_graceful=False)
            print("killed", file=answers, flush=True)
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    _keep(int(sys.argv[1]))
