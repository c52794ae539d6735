"""Starts Webots on a display, and describes the worker that is to be its controller."""

import contextlib
import getpass
import os
import shlex
from pathlib import Path

import psutil

from simd.errors import SpawnFailed
from simd.host.process import Command, Process, signal_as_a_shell_reports
from simd.launchers import display
from simd.launchers.base import Health, LaunchContext, Launcher, WorkerPlan
from simd.simulators.webots.launcher import rendezvous, world
from simd.simulators.webots.launcher.config import WebotsConfig, preferences_take_effect, write_preferences
from simd.simulators.webots.launcher.console import Console
from simd.simulators.webots.launcher.install import Install, find

_MISLEADING = (
    # Left by a shell in which a controller was run by hand, these lead to another Webots.
    "WEBOTS_CONTROLLER_URL",
    "WEBOTS_INSTANCE_PATH",
    "WEBOTS_PID",
    "WEBOTS_ROBOT_NAME",
    "WEBOTS_SERVER",
    "WEBOTS_TMP_PATH",
    # Swaps in an empty, paused world.
    "WEBOTS_SAFE_MODE",
    # Set for CoppeliaSim, it hides Webots' own Qt plugins.
    "QT_QPA_PLATFORM_PLUGIN_PATH",
)
_AS_ROOT = (
    "As root, Webots ignores simd's preferences: its port takes controllers from any host, and /root/.config sets "
    "the cameras' quality. Run as another user."
)


class WebotsLauncher(Launcher):
    config_type = WebotsConfig
    adapter = "simd.simulators.webots.adapter"

    def detect(self, env: WebotsConfig | None) -> Health:
        install = _find(env)
        if isinstance(install, Health):
            return install
        detail = f"Webots {install.release} is in {install.home}"
        return Health("healthy", detail, "" if preferences_take_effect() else _AS_ROOT)

    def examine(self, env: WebotsConfig | None) -> Health:
        install = _find(env)
        environ = {**os.environ, **(env.environment if env else {})}
        if isinstance(install, Install) and (missing := install.missing_libraries(environ)):
            return Health(
                "unhealthy",
                f"the Webots in {install.home} lacks {', '.join(missing)}",
                "Install their packages, which `apt-file search NAME` finds, or use the makers' .deb, which brings "
                "them. A snap has them only under `snap run`.",
            )
        return self.detect(env)

    def check(self, env: WebotsConfig) -> Health:
        install = _find(env)
        if isinstance(install, Health):
            return install
        healths = (self.detect(env), world.check(env), world.check_layout(env.world, install), display.check(env))
        return next((health for health in healths if health.state != "healthy"), healths[0])

    async def prepare(self, env: WebotsConfig, context: LaunchContext) -> WorkerPlan:
        install = _find(env)
        if isinstance(install, Health):
            raise SpawnFailed(str(install))
        if not install.has_port:
            context.cleanup.callback(rendezvous.remove, context.scratch)
            rendezvous.move_tmp_if_too_long(context.scratch)
        if env.render_quality == "fast" and not preferences_take_effect():
            context.warn(f'render_quality = "fast" has no effect. {_AS_ROOT}')
        tmp, user = context.scratch.short_tmp, _user(context)
        context.own_environ.update(TMPDIR=str(tmp), WEBOTS_TMPDIR=str(tmp), USER=user)
        environ = {name: value for name, value in context.environ.items() if name not in _MISLEADING}
        environ.update(await display.provide(env, context), WEBOTS_HOME=str(install.home))

        settings = context.scratch.path / "config"
        write_preferences(env, install, environ, settings)
        port = rendezvous.choose_port(env.ports, user, context) if install.has_port else None
        argv = [*env.prefix, str(install.program), *_flags(env, install, port), str(env.world)]
        own = {**environ, "XDG_CONFIG_HOME": str(settings), "PATH": _path_with_envs_python(context)}
        own.setdefault("WEBOTS_DISABLE_SAVE_SCREEN_PERSPECTIVE_ON_CLOSE", "1")
        # Told to quit, Webots before R2022b rewrites the .wbproj beside the world even so. But only then does it
        # write its performance log.
        gets_grace = any(flag.startswith("--log-performance") for flag in env.flags)
        webots = context.start(Command("Webots", argv, own, context.cwd, signal_as_a_shell_reports, gets_grace))
        console = Console(webots, 1 + len(world.others(env, world.extern_robots(env.world))), context.warn)
        if install.has_port:
            environ.update(await rendezvous.by_port(console, env.robot, install, user, context))
        else:
            environ.update(await rendezvous.by_pid(console, env.robot, tmp, context))
        console.start_ending_on_faults()

        libraries = filter(None, (str(install.home / "lib/controller"), environ.get("LD_LIBRARY_PATH")))
        environ.update(
            WEBOTS_HOME=str(_home_for_library(install, context)),
            LD_LIBRARY_PATH=os.pathsep.join(libraries),
            PYTHONIOENCODING="UTF-8",
            SIMD_QUALITY_IS_SET="1",
        )
        return WorkerPlan(
            options={
                "id": env.id,
                "factory": env.factory,
                "known_names": context.known_names,
                "home": str(install.home),
                "world": str(env.world),
                "pid_to_pause": _simulator_pid(webots) if env.pause_when_idle else None,
            },
            environ=environ,
            renderer=display.renderer(env),
        )


def _find(env: WebotsConfig | None) -> Install | Health:
    return find(env.home or env.environment.get("WEBOTS_HOME") if env else None)


def _path_with_envs_python(context: LaunchContext) -> str:
    """Webots starts other robots' controllers with the first Python on its PATH."""
    folder = context.scratch.path / "bin"
    folder.mkdir()
    for name in ("python", "python3"):  # Through a link, an interpreter would not find its virtualenv.
        (folder / name).write_text(f'#!/bin/sh\nexec {shlex.quote(context.python)} "$@"\n')
        (folder / name).chmod(0o700)
    return os.pathsep.join((str(folder), context.environ.get("PATH", os.defpath)))


def _simulator_pid(script: Process) -> int | None:
    family = []
    with contextlib.suppress(psutil.Error):
        family = script.keeper.children(recursive=True) if script.keeper else []
    for process in family:
        with contextlib.suppress(psutil.Error):
            if process.name() == "webots-bin":
                return process.pid
    return None


def _flags(env: WebotsConfig, install: Install, port: int | None) -> list[str]:
    flags = ["--batch", "--stdout", "--stderr"]
    # Before R2021a it is the fast mode that blanks the main view.
    flags.append("--mode=run" if env.main_view and not install.can_skip_main_view else "--mode=fast")
    if env.minimize:
        flags.append("--minimize")
    if install.can_skip_main_view and not env.main_view:
        flags.append("--no-rendering")
    # The old releases' embedded browser does not start as root without --no-sandbox, which later ones refuse.
    flags += [f"--port={port}", "--extern-urls"] if install.has_port else ["--no-sandbox"] * (os.geteuid() == 0)
    return [*flags, *env.flags]


def _user(context: LaunchContext) -> str:
    """Webots and its library each put this in a path, and a service manager may not have set it."""
    with contextlib.suppress(KeyError, OSError):
        return context.environ.get("USER") or getpass.getuser()
    return "default"


def _home_for_library(install: Install, context: LaunchContext) -> Path:
    """Under a snap's own name, the library would look for Webots in ~/snap.

    That is for a Webots that `snap run` confines. simd runs the start script itself, which keeps the
    processes in its sight and the temp folder private.
    """
    if "/snap/webots" not in str(install.home):
        return install.home
    alias = context.scratch.path / "install"
    alias.symlink_to(install.home)
    return alias


LAUNCHER = WebotsLauncher()
