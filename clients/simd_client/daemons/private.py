"""A daemon that one process starts, and that ends with it. This interpreter must have simd-daemon installed."""

from __future__ import annotations

import contextlib
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from simd_client.errors import DaemonUnavailable
from simd_client.wire import job_signals

ADDRESS_FILE = "address"
"""In its folder, once it is ready."""

tokens_of_own_daemons: set[str] = set()
"""Of those that this program has started, or has found as its own."""

_START_SECONDS = 120.0
_STOP_SECONDS = 75.0  # An env that was left open has a minute for its close().


class OwnedDaemon:
    _wrapper: Sequence[str] = ()
    """A command that runs the daemon's, and stays until that ends."""

    def __init__(
        self,
        config: str | os.PathLike[str] | Mapping[str, Any] | None = None,
        host: str = "127.0.0.1",
        cwd: str | None = None,
        script_folder: str | Literal[False] | None = None,
        *,
        folder: Path | None = None,
        owner: int | None = None,
        warm_up: bool = False,
    ) -> None:
        """Workers can import the modules in `script_folder`, by default this program's own.

        It ends with the process `owner`, by default this one. With `warm_up` it gets ready for a Gymnasium env.
        """
        self._creator = os.getpid()
        self._folder = folder or Path(tempfile.mkdtemp(prefix="local-", dir=parent_folder()))
        self.log_file = self._folder / "daemon.log"
        command = [sys.executable, "-m", "simd", "serve", f"--host={host}", "--port=0", "--grpc-port=0"]
        command += [f"--state-dir={self._folder}", f"--private-to={owner or self._creator}"]
        command += ["--warm-up"] if warm_up else []
        environ = {name: value for name, value in os.environ.items() if not name.startswith("SIMD_")}
        if script_folder is not False:
            paths = [script_folder or sys.path[0] or os.getcwd(), environ.get("PYTHONPATH")]
            environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        try:
            if isinstance(config, Mapping):
                (self._folder / "config.json").write_text(json.dumps(config, default=os.fspath))
                config = self._folder / "config.json"
            if config is not None:
                command.append(f"--config={os.fspath(config)}")
            with open(self.log_file, "wb") as log, job_signals.blocked_for_children():
                self._process = subprocess.Popen(
                    [*self._wrapper, *command],
                    cwd=cwd,
                    env=environ,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    start_new_session=True,
                )
        except BaseException:
            self._remove_folder()
            raise
        self.pid = self._process.pid
        try:
            self.address = self._read_address()
            self.token = (self._folder / "token").read_text().strip()
            tokens_of_own_daemons.add(self.token)
        except BaseException:
            self.close()
            raise

    def _read_address(self) -> str:
        assert self._process.stdout
        with self._process.stdout as output:
            poll = select.poll()
            poll.register(output, select.POLLIN)
            address = output.readline().decode().strip() if poll.poll(_START_SECONDS * 1000) else None
        if not address:
            silent = f"it ended, and wrote nothing to {self.log_file}. Is that disk full? XDG_STATE_HOME moves it"
            late = f"it was not ready after {_START_SECONDS:g} s"
            cause = self.log_file.read_text().strip() or (late if address is None else silent)
            raise DaemonUnavailable(f"the private daemon did not start: {cause}")
        return address

    def close(self) -> None:
        if os.getpid() != self._creator:
            return
        for number in (job_signals.own_signal(), signal.SIGKILL):
            if self._process.poll() is None:
                with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(self._process.pid, number)  # The group holds only the daemon and its wrapper.
                    self._process.wait(_STOP_SECONDS)
        self._remove_folder()

    def _remove_folder(self) -> None:
        """For a daemon that failed or was killed. One that stops in order has removed it."""
        shutil.rmtree(self._folder, ignore_errors=True)


def parent_folder(create: bool = True) -> Path:
    """For the folders of this user's private daemons."""
    usual = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")) / "simd"
    if create:
        with contextlib.suppress(OSError):
            usual.mkdir(0o700, parents=True, exist_ok=True)
    if os.access(usual, os.W_OK):
        return usual
    # No home to write in, as on some clusters.
    spare = Path(os.environ.get("XDG_RUNTIME_DIR") or tempfile.gettempdir(), f"simd-{os.getuid()}")
    if create:
        spare.mkdir(0o700, exist_ok=True)
    if os.path.lexists(spare) and spare.lstat().st_uid == os.getuid() and not spare.lstat().st_mode & 0o077:
        return spare
    if create:
        raise DaemonUnavailable(f"{usual} cannot be written, and {spare} is not private. Set XDG_STATE_HOME.")
    return usual
