"""RLBench. CoppeliaSim is a library inside the worker, which needs a display and a root folder of its own."""

import os
import re
import shutil
import sys
from pathlib import Path
from typing import Any

from pydantic import JsonValue, create_model, model_validator

from simd.config.models import Config, Defaults
from simd.config.types import FilePath, Timeout
from simd.errors import SpawnFailed
from simd.launchers import display
from simd.launchers.base import Health, LaunchContext, Launcher, WorkerPlan
from simd.simulators.rlbench import settings as rlbench_settings

_ID = re.compile(rf"(?:rlbench:)?rlbench/({rlbench_settings.TASK_NAME})-(state|vision)-v0")
# What an id takes from a config entry: how to run RLBench here, but not that entry's scene.
_OF_THE_INSTALL = {*Defaults.model_fields, "home", "dataset_root", "python", "cwd", "displays", "prefix"}
_LIBRARY = "libcoppeliaSim.so"
# PyRep's install makes this link absolute, so it dangles once the folder is moved or mounted elsewhere.
_PYREPS_LINK = f"{_LIBRARY}.1"
_PYREPS_ADD_ON = "simAddOnScript_PyRep.lua"
# It opens an unauthenticated port on every interface, and makes closing take seconds.
_REMOTE_API = "remoteApiConnections.txt"
_PYREP = "git+https://github.com/stepjam/PyRep.git"
_INSTALL_ADVICE = (
    "Unpack CoppeliaSim 4.1.0 from coppeliarobotics.com, and name its folder as `home` in an entry with "
    'simulator = "rlbench", or in COPPELIASIM_ROOT. Then run: '
    "COPPELIASIM_ROOT=FOLDER pip install gymnasium protobuf git+https://github.com/stepjam/RLBench.git"
)


# These are also the env's kwargs, so rlbench_settings checks them.
_SETTINGS: Any = dict.fromkeys(rlbench_settings.KEYS, (JsonValue, None))
_WithSettings = create_model("Settings", __base__=display.DisplayConfig, **_SETTINGS)


class RLBenchConfig(_WithSettings):  # type: ignore[valid-type, misc]
    simulator: str = "rlbench"
    private_home: bool = True
    home: FilePath | None = None
    """CoppeliaSim's folder. By default `COPPELIASIM_ROOT`."""
    dataset_root: FilePath | None = None
    """For `reset_to_demo`. RLBench unpickles what is there, so name only one that you trust."""
    reset_timeout: Timeout = 600.0
    """It bounds the recording of a demo too, which takes minutes with cameras on a CPU."""

    @property
    def settings(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in rlbench_settings.KEYS}

    @property
    def install(self) -> Path | None:
        named = self.home or self.environment.get("COPPELIASIM_ROOT") or os.environ.get("COPPELIASIM_ROOT")
        return Path(named).absolute() if named else None

    @model_validator(mode="after")
    def _has_valid_settings(self) -> "RLBenchConfig":
        rlbench_settings.parse({**self.settings, **self.kwargs})
        return self


class RLBenchLauncher(Launcher):
    config_type = RLBenchConfig
    adapter = "simd.simulators.rlbench.adapter"

    def resolve(self, name: str, config: Config) -> RLBenchConfig | None:
        match = _ID.fullmatch(name)
        if not match:
            return None
        entries = (config.envs.get("rlbench"), *config.envs.values())
        source = next((entry for entry in entries if isinstance(entry, RLBenchConfig)), config.defaults)
        shared = source.model_dump(include=_OF_THE_INSTALL, exclude_unset=True)
        return RLBenchConfig(**shared, task=match[1], observation_mode=match[2])

    def check(self, env: RLBenchConfig) -> Health:
        home = env.install
        if home is None:
            return Health("undetected", "no CoppeliaSim install is named", _INSTALL_ADVICE)
        if not os.path.isdir(home):
            return Health("unhealthy", f"CoppeliaSim's folder {home} does not exist", _INSTALL_ADVICE)
        if not os.access(home, os.R_OK | os.X_OK):
            return Health("unhealthy", f"this user cannot read {home}", f"Run: sudo chmod -R a+rX {home}")
        if not ((home / _LIBRARY).exists() and (home / "system").is_dir()):
            inner = next((found.parent for found in home.glob(f"*/{_LIBRARY}")), None)
            remedy = f'Set home = "{inner}".' if inner else _INSTALL_ADVICE
            return Health("unhealthy", f"{home} is not a CoppeliaSim install: it lacks {_LIBRARY} or system/", remedy)
        if not (home / _PYREPS_ADD_ON).exists():
            link = home / _PYREPS_LINK
            unlink = f"rm {link}; " if link.is_symlink() and not link.exists() else ""  # It would block the install.
            return Health(
                "unhealthy",
                f"PyRep has not been installed against {home}, which lacks {_PYREPS_ADD_ON}",
                f"Run: {unlink}COPPELIASIM_ROOT={home} {env.python or sys.executable} -m pip install "
                f"--force-reinstall --no-deps --no-cache-dir {_PYREP}",
            )
        if env.dataset_root and not os.path.isdir(env.dataset_root):
            return Health("unhealthy", f"the dataset_root {env.dataset_root} is not a folder", "Correct or drop it.")
        shown = display.check(env)
        return Health("healthy", f"CoppeliaSim is in {home}; {shown.detail}") if shown.state == "healthy" else shown

    async def prepare(self, env: RLBenchConfig, context: LaunchContext) -> WorkerPlan:
        assert env.install
        root = context.scratch.path / "coppeliasim"
        if not str(root).isascii() or ":" in str(root):  # Its launch would wait forever.
            raise SpawnFailed(
                f"CoppeliaSim needs a path of ASCII with no colon, and {root} is not one. Choose another --state-dir."
            )
        _make_private_root(env.install, root)
        libraries = filter(None, (str(root), context.environ.get("LD_LIBRARY_PATH")))
        return WorkerPlan(
            options={
                "settings": env.settings,
                "root": str(root),
                "home": str(env.install),
                "dataset_root": str(env.dataset_root or ""),
            },
            environ={
                "QT_QPA_PLATFORM": "xcb",
                **context.environ,
                **await display.provide(env, context),
                "COPPELIASIM_ROOT": str(root),
                "QT_QPA_PLATFORM_PLUGIN_PATH": str(root),
                "LD_LIBRARY_PATH": os.pathsep.join(libraries),
            },
            prefix=env.prefix,
            read_signal=_read_signal,
            renderer=display.renderer(env),
        )


def _make_private_root(home: Path, root: Path) -> None:
    """Links to the install, but with a copy of system/, where CoppeliaSim writes."""
    root.mkdir()
    for entry in home.iterdir():
        if entry.name not in ("system", _REMOTE_API, _PYREPS_LINK) and not entry.name.startswith("AUTO_SAVED_"):
            (root / entry.name).symlink_to(entry)
    (root / _PYREPS_LINK).symlink_to(home / _LIBRARY)
    # settings.dat is what the last run left, and after a crash it can block the next.
    left_behind = shutil.ignore_patterns("settings.dat")
    shutil.copytree(home / "system", root / "system", ignore=left_behind, copy_function=shutil.copyfile)
    (root / "system").chmod(0o700)


def _read_signal(code: int, output: str) -> int | None:
    """The library catches a segfault, prints its number, and exits with code 1."""
    numbers = re.findall(r"Error: signal (\d+)", output)
    return int(numbers[-1]) if code == 1 and numbers else None


LAUNCHER = RLBenchLauncher()
