"""Runs a trainer twice in its own virtualenv: by itself, and through a daemon of that virtualenv."""

import subprocess
from unittest import mock

from tests.support import daemon as daemons


def run_twins(python, folder, local, served):
    """Each is the interpreter's arguments. Returns the folders that they ran in, once only the second used simd."""
    with mock.patch.object(daemons, "SIMD", [python, "-m", "simd"]), daemons.Daemon(folder / "d") as daemon:
        environ = {**daemon.client_environ, "SIMD_REGISTER": "1", "OMP_NUM_THREADS": "1"}
        for name, arguments in (("local", local), ("served", served)):
            (folder / name).mkdir()
            run = subprocess.run([python, *arguments], cwd=folder / name, env=environ, capture_output=True, text=True)
            assert run.returncode == 0, run.stdout + run.stderr
            assert any(instance["steps"] for instance in daemon.admin.instances(all=True)) == (name == "served")
    return folder / "local", folder / "served"
