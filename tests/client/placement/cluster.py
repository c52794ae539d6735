"""A real Ray cluster for `@isolated` tests: its head beside the test, and other nodes in namespaces."""

import contextlib
import os
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import ray

from tests.support.daemon import ENVS, is_running
from tests.support.netns import OWN_IP, Machine
from tests.support.waiting import wait_until

GCS = f"{OWN_IP}:6379"
CLIENT_ADDRESS = f"ray://{OWN_IP}:10001"

_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    # By default Ray takes longer to believe that a node is dead.
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "500",
    "RAY_health_check_failure_threshold": "4",
    "RAY_CLIENT_RECONNECT_GRACE_PERIOD": "1",
    # For a busy machine.
    "RAY_raylet_start_wait_time_s": "120",
    "RAY_CLIENT_SERVER_CHECK_CHANNEL_TIMEOUT_S": "120",
    # Ray Client's server forks amid gRPC's threads, and the child often dies in gRPC's fork handlers.
    "GRPC_ENABLE_FORK_SUPPORT": "0",
}
_NODE = [
    *("--num-cpus=4", "--memory=4000000000", "--object-store-memory=80000000"),
    *("--disable-usage-stats", "--include-log-monitor=false", "--block"),
]


class Cluster(contextlib.ExitStack):
    """Each node has 4 CPUs and 4 GB, by Ray's count. The second also has two GPUs that exist only in that count."""

    def __enter__(self):
        super().__enter__()
        assert "default" not in subprocess.check_output(["ip", "route"], text=True), "Ray must have no route out"
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="ray")))  # Short, for its sockets.
        os.environ.update(_SETTINGS, RAY_TMPDIR=str(self.folder), PYTHONPATH=str(ENVS))
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))  # This cluster's own.
        self.callback(self._kill_head)
        self._start([], OWN_IP, "--head", "--include-dashboard=false", "--ray-client-server-port=10001")
        self.add_node()
        ray.init(GCS, _node_ip_address=OWN_IP, log_to_driver=False)
        self.callback(ray.shutdown)
        wait_until(lambda: ray.cluster_resources().get("CPU") == 8, 60, "both nodes")
        return self

    def add_node(self):
        self.node = self.enter_context(Machine())
        self._start(self.node.prefix, self.node.ip, f"--address={GCS}", "--num-gpus=2")

    def _start(self, prefix, ip, *args):
        log = self.folder / f"{ip}.log"
        command = [*prefix, sys.executable, "-m", "ray.scripts.scripts", "start", f"--node-ip-address={ip}"]
        with open(log, "w") as output:
            process = subprocess.Popen(
                [*command, *_NODE, *args],
                env={**os.environ, "PYTHONUNBUFFERED": "1"},
                cwd=self.folder,
                stdout=output,
                stderr=output,
            )
        wait_until(lambda: "block" in log.read_text() or process.poll() is not None, 120, log.read_text)
        assert process.poll() is None, log.read_text()

    def _kill_head(self):
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    def daemons(self):
        """The simd daemons on all nodes."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                is_daemon = process.cmdline()[1:4] == ["-m", "simd", "serve"]
                if is_daemon and process.environ().get("RAY_TMPDIR") == str(self.folder) and is_running(process):
                    found.append(process)
        return found

    def simd_processes(self):
        return [process for daemon in self.daemons() for process in (daemon, *daemon.children(recursive=True))]

    def wait_until_free(self):
        def groups():
            return [group for group in ray.util.placement_group_table().values() if group["state"] != "REMOVED"]

        wait_until(lambda: not groups(), 60, groups)
        wait_until(lambda: ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"], 60, "free CPUs")
        wait_until(lambda: not self.daemons(), 60, self.daemons)
