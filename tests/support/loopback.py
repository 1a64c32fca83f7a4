"""Ray clusters that stay on this machine. Ray must not be imported before this module."""

import contextlib
import os
import shutil
import site
import tempfile
from pathlib import Path
from typing import ClassVar
from unittest import mock

# Read when Ray is imported. Without it, Ray swaps 127.0.0.1 for the machine's outward address.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
# A dead node refuses its checks at once, and a busy one still has ten seconds for each.
_QUICK_TO_NOTICE = {"health_check_period_ms": 300, "health_check_initial_delay_ms": 1000}


@contextlib.contextmanager
def surroundings():
    """Unless its home has this file, Ray asks cloud metadata addresses where it runs, even with usage stats off."""
    home = tempfile.mkdtemp(prefix="ray", dir="/tmp")  # short, since it will hold sockets
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    variables = {"PYTHONUSERBASE": site.getuserbase(), "HOME": home, "RAY_TMPDIR": home, "RAY_USAGE_STATS_ENABLED": "0"}
    try:
        with mock.patch.dict(os.environ, variables):
            yield
    finally:
        shutil.rmtree(home, ignore_errors=True)


class Nodes:
    # Otherwise only Ray's exit hook holds a stopped node. Python 3.13 drops the hooks in a forked child, which then
    # crashes as it frees the node's gRPC client.
    _kept: ClassVar = []

    def __init__(self, cluster):
        self._cluster = cluster

    @property
    def address(self):
        return self._cluster.address

    def add(self, cpus, **options):
        self._kept.append(self._cluster.add_node(num_cpus=cpus, node_ip_address="127.0.0.1", **options))
        return self._kept[-1]

    def kill(self, node):
        self._cluster.remove_node(node, allow_graceful=False)

    def connect(self):
        import ray

        ray.init(address=self.address, _node_ip_address="127.0.0.1", log_to_driver=False, logging_level="ERROR")


@contextlib.contextmanager
def cluster(*cpus, **options):
    """A head with no CPUs, to which this process is connected, and a node for each number of CPUs."""
    with surroundings():
        import ray
        from ray.cluster_utils import Cluster

        nodes = Nodes(own := Cluster())
        try:
            nodes.add(0, include_dashboard=False, _system_config=_QUICK_TO_NOTICE, **options)
            nodes.connect()
            for count in cpus:
                nodes.add(count, **options)
            yield nodes
        finally:
            ray.shutdown()
            own.shutdown()
