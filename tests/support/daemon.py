"""A real `simd serve` process for a test, and the check that it leaves nothing behind."""

import contextlib
import os
import re
import secrets
import signal
import ssl
import subprocess
import sys
from pathlib import Path

import httpx
import psutil
import tomli_w

import simd_client
from tests.support.waiting import wait_until

ROOT = Path(__file__).parents[2]
ENVS = ROOT / "tests/envs"
_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # httpx would load every CA for each request.
TRANSPORTS = ("local", "grpc")
SIMD = [sys.executable, "-m", "simd"]


def venv_python(name):
    python = ROOT / ".venvs" / name / "bin/python"
    assert python.exists(), "run `make setup` first"
    return str(python)


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until_gone(processes, seconds=30):
    wait_until(lambda: not any(map(is_running, processes)), seconds, lambda: list(filter(is_running, processes)))


class Daemon:
    """`config` is a dict of the config file's content. Workers can import the modules in tests/envs."""

    def __init__(self, folder, config=None, environ=None, args=(), prefix=(), token=None):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.state_dir = self.folder / "state"
        self.config_file = self.folder / "simd.toml"
        self.log_file = self.folder / "daemon.log"
        self.write_config(config or {})
        self._tag = secrets.token_hex(8)
        self._environ = {**os.environ, "PYTHONPATH": str(ENVS), "STARTED_BY_TEST": self._tag, **(environ or {})}
        if token:
            self._environ["SIMD_TOKEN"] = token
        self._args, self._prefix = list(args), list(prefix)
        self._seen = set()
        self.port = self.grpc_port = 0
        self.start()

    def write_config(self, config):
        self.config_file.write_text(tomli_w.dumps(config))

    def reload(self, config=None):
        """Returns what the daemon logged about it."""
        if config is not None:
            self.write_config(config)
        before = len(self.log())
        self.process.send_signal(signal.SIGHUP)
        wait_until(lambda: "reload" in self.log()[before:], what=self.log)
        self.admin.status()  # Answered only once the reload is over.
        return self.log()[before:]

    def configure(self, config):
        assert "reloaded the config" in self.reload(config)
        return self

    def start(self):
        """Also after a stop, on the same ports and state folder."""
        ports = [f"--port={self.port}", f"--grpc-port={self.grpc_port}"]
        command = [*SIMD, "serve", f"--config={self.config_file}", f"--state-dir={self.state_dir}", *ports]
        with open(self.log_file, "w") as log:
            self.process = subprocess.Popen(
                [*self._prefix, *command, *self._args], env=self._environ, cwd=self.folder, stdout=log, stderr=log
            )
        self.pid = self.process.pid
        wait_until(lambda: "the token is" in self.log() or self.process.poll() is not None, 60, self.log)
        assert self.process.poll() is None, self.log()
        self.address, port, grpc_port = re.search(r"listening on (\S+:(\d+)), .* port (\d+)", self.log()).groups()
        self.port, self.grpc_port = int(port), int(grpc_port)
        self.token = self._environ.get("SIMD_TOKEN") or (self.state_dir / "token").read_text().strip()
        self.keywords = {"address": self.address, "token": self.token}
        self.admin = simd_client.Admin(**self.keywords)

    def log(self):
        return self.log_file.read_text()

    def make(self, env, **keywords):
        return simd_client.make(env, **{**self.keywords, **keywords})

    def make_vec(self, env, num_envs, **keywords):
        return simd_client.make_vec(env, num_envs, **{**self.keywords, **keywords})

    def http(self, method, path, **options):
        options.setdefault("headers", {"Authorization": f"Bearer {self.token}"})
        return httpx.request(method, self.address + path, trust_env=False, timeout=120, **{"verify": _TLS, **options})

    @property
    def client_environ(self):
        return {**os.environ, "SIMD_ADDRESS": self.address, "SIMD_TOKEN": self.token, "PYTHONPATH": str(ENVS)}

    def cli(self, *args, **options):
        options.setdefault("env", self.client_environ)
        return subprocess.run([*SIMD, *map(str, args)], capture_output=True, text=True, timeout=150, **options)

    def python(self, code, interpreter=sys.executable, seconds=170, **environ):
        """Runs a trainer against this daemon, and returns what it printed."""
        result = subprocess.run(
            [interpreter, "-c", code],
            env={**self.client_environ, **environ},
            capture_output=True,
            text=True,
            timeout=seconds,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def wait_for(self, instance_id, **fields):
        """Waits until the instance has these values, and returns it."""

        def matching():
            instance = self.admin.instance(instance_id)
            return all(instance[name] == value for name, value in fields.items()) and instance

        return wait_until(matching, 60, lambda: f"{fields} in {self.admin.instance(instance_id)}")

    def signal_worker(self, instance_id, number=signal.SIGKILL):
        os.kill(self.admin.instance(instance_id)["pid"], number)

    def tree(self, instance_id):
        """The worker's keeper and all below it."""
        keeper = psutil.Process(self.admin.instance(instance_id)["pid"]).parent()
        return [keeper, *keeper.children(recursive=True)]

    def processes(self):
        """All that this daemon has started, wherever they have been reparented to."""
        with contextlib.suppress(psutil.NoSuchProcess):
            if self.process.poll() is None:
                self._seen.update(psutil.Process(self.pid).children(recursive=True))
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.pid != self.pid and process.environ().get("STARTED_BY_TEST") == self._tag:
                    self._seen.add(process)
        return list(filter(is_running, self._seen))

    def leftover_files(self):
        return [*self.state_dir.glob("scratch/*"), *self.state_dir.glob("run/*.sock")]

    def assert_unused(self):
        """Nothing is left of any instance. Templates stay for the next."""

        def leftovers():
            found = list(self.state_dir.glob("scratch/*"))
            for process in self.processes():
                with contextlib.suppress(psutil.NoSuchProcess):
                    if process.ppid() != self.pid or "simd.worker.bootstrap.template" not in process.cmdline():
                        found.append(process)
            return found

        wait_until(lambda: not leftovers(), what=leftovers)
        assert "Traceback" not in self.log(), self.log()

    def kill(self):
        self.processes()
        self.process.kill()
        self.process.wait()

    def stop(self):
        """Ends the daemon, and asserts that it stopped in order and left nothing."""
        self.processes()
        orderly = self.process.poll() is None
        self.process.terminate()
        try:
            code = self.process.wait(30)
            wait_until_gone(self.processes())
        finally:
            self.process.kill()
            for process in self.processes():
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        if orderly:
            assert code == 0, self.log()
            assert self.leftover_files() == []
        assert "Traceback" not in self.log(), self.log()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
