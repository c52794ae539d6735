"""`simd.local()`: a daemon for one program."""

import contextlib
import json
import os
import select
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from simd.config.models import default_state_dir
from simd.host.folders import remove_tree
from simd_client.errors import DaemonUnavailable

_START_SECONDS, _STOP_SECONDS = 120.0, 15.0


def local(config: str | os.PathLike[str] | Mapping[str, Any] | None = None) -> "PrivateDaemon":
    """Starts a daemon on free loopback ports. It ends with the `with` block, or else with this program.

    `config` is a config file's path, or the same content as a dict.
    """
    return PrivateDaemon(config)


class PrivateDaemon:
    def __init__(self, config: str | os.PathLike[str] | Mapping[str, Any] | None = None) -> None:
        self._creator = os.getpid()
        self._folder = _make_folder()
        self.log_file = self._folder / "daemon.log"
        command = [sys.executable, "-m", "simd", "serve", "--host=127.0.0.1", "--port=0", "--grpc-port=0"]
        command += [f"--state-dir={self._folder}", f"--private-to={self._creator}"]
        if isinstance(config, Mapping):
            (self._folder / "config.json").write_text(json.dumps(config, default=os.fspath))
            config = self._folder / "config.json"
        if config is not None:
            command.append(f"--config={os.fspath(config)}")
        environ = {name: value for name, value in os.environ.items() if not name.startswith("SIMD_")}
        # So that "module:Id" finds what this program would.
        environ["PYTHONPATH"] = os.pathsep.join(filter(None, [sys.path[0] or os.getcwd(), environ.get("PYTHONPATH")]))
        with open(self.log_file, "wb") as log:
            self._process = subprocess.Popen(
                command,
                env=environ,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                start_new_session=True,
            )
        self.pid = self._process.pid
        try:
            self.address = self._read_address()
            self.token = (self._folder / "token").read_text().strip()
        except BaseException:
            self.close()
            raise

    def _read_address(self) -> str:
        assert self._process.stdout
        with self._process.stdout as output:
            poll = select.poll()
            poll.register(output, select.POLLIN)
            address = output.readline().decode().strip() if poll.poll(_START_SECONDS * 1000) else ""
        if not address:
            cause = self.log_file.read_text().strip() or f"it was not ready after {_START_SECONDS:g} s"
            raise DaemonUnavailable(f"the private daemon did not start: {cause}")
        return address

    def close(self) -> None:
        if os.getpid() != self._creator:
            return
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_STOP_SECONDS)
        self._process.kill()
        self._process.wait()
        remove_tree(self._folder)

    def __enter__(self) -> "PrivateDaemon":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _make_folder() -> Path:
    parent = default_state_dir()
    try:
        parent.mkdir(0o700, parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix="local-", dir=parent))
    except OSError:  # No home to write in, as on some clusters.
        return Path(tempfile.mkdtemp(prefix="simd-", dir=os.environ.get("XDG_RUNTIME_DIR")))
