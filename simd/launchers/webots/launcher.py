"""Starts Webots on a display, and describes the worker that is to be its controller."""

import contextlib
import getpass
import os
import re
import signal
from pathlib import Path

from simd.errors import SpawnFailed
from simd.host.process import Command
from simd.launchers import display
from simd.launchers.base import Health, Launcher, WorkerPlan
from simd.launchers.site import Site
from simd.launchers.webots import preferences, rendezvous
from simd.launchers.webots.config import WebotsConfig
from simd.launchers.webots.install import Install, find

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


class WebotsLauncher(Launcher):
    config_type = WebotsConfig

    def detect(self, env: WebotsConfig | None) -> Health:
        install = _find(env) if env else find(None)
        if isinstance(install, Health):
            return install
        detail = f"Webots {install.release} is in {install.home}"
        if install.has_port and not preferences.can_restrict():
            return Health("healthy", detail, "As root, its port takes controllers from any host. Run as another user.")
        return Health("healthy", detail)

    def check(self, env: WebotsConfig) -> Health:
        healths = (self.detect(env), _check_world(env), display.check(env))
        return next((health for health in healths if health.state != "healthy"), healths[0])

    async def prepare(self, env: WebotsConfig, site: Site) -> WorkerPlan:
        install = _find(env)
        if isinstance(install, Health):
            raise SpawnFailed(str(install))
        tmp, user = rendezvous.short_tmp(site), _user(site)
        site.own_environ.update(TMPDIR=str(tmp), WEBOTS_TMPDIR=str(tmp), USER=user)
        environ = {name: value for name, value in site.environ.items() if name not in _MISLEADING}
        environ.update(await display.provide(env, site), WEBOTS_HOME=str(install.home))

        settings = site.scratch.path / "config"
        preferences.write(install, environ, settings)
        port = rendezvous.choose_port(env.ports, user, site) if install.has_port else None
        argv = [*env.prefix, str(install.program), *_flags(env, install, port), str(env.world)]
        own = {**environ, "XDG_CONFIG_HOME": str(settings)}
        webots = site.start(Command("Webots", argv, own, site.cwd, _read_signal))
        if install.has_port:
            environ.update(await rendezvous.by_port(webots, env.robot, install, user, site))
        else:
            environ.update(await rendezvous.by_pid(webots, env.robot, tmp, site))

        libraries = filter(None, (str(install.home / "lib/controller"), environ.get("LD_LIBRARY_PATH")))
        environ.update(
            WEBOTS_HOME=str(_home_for_library(install, site)),
            LD_LIBRARY_PATH=os.pathsep.join(libraries),
            PYTHONIOENCODING="UTF-8",
        )
        return WorkerPlan(
            adapter="simd.worker.adapters.webots",
            options={
                "id": env.id,
                "factory": env.factory,
                "known_names": site.known_names,
                "home": str(install.home),
                "world": str(env.world),
            },
            environ=environ,
            renderer=display.renderer(env),
        )


def _find(env: WebotsConfig) -> Install | Health:
    return find(env.home or env.environment.get("WEBOTS_HOME"))


def _check_world(env: WebotsConfig) -> Health:
    """With no extern robot, or with one that nothing controls, Webots would wait and say nothing."""
    try:
        text = env.world.read_bytes() if env.world.suffix == ".wbt" else None
    except OSError as error:
        return Health("unhealthy", f"cannot read the world {env.world}: {error.strerror}", "Check `world`.")
    if text is None:
        return Health("unhealthy", f"{env.world} is not a world", "Set `world` to a file whose name ends in .wbt.")
    count = len(re.findall(rb'^[^#\n]*"<extern>"', text, re.MULTILINE))
    if count == 1 or env.robot:
        return Health("healthy")
    if count == 0:
        remedy = 'Give your robot controller "<extern>". If a PROTO does that, set `robot` to the robot\'s name.'
        return Health("unhealthy", f"no robot in {env.world} has an extern controller", remedy)
    remedy = "Name the env's own as `robot`, and give the others ordinary controllers or `synchronization FALSE`."
    return Health("unhealthy", f"{count} robots in {env.world} have extern controllers", remedy)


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


def _user(site: Site) -> str:
    """Webots and its library each put this in a path, and a service manager may not have set it."""
    with contextlib.suppress(KeyError, OSError):
        return site.environ.get("USER") or getpass.getuser()
    return "default"


def _home_for_library(install: Install, site: Site) -> Path:
    """Under a snap's own name, the library would look for Webots in ~/snap.

    That is for a Webots that `snap run` confines. simd runs the start script itself, which keeps the
    processes in its sight and the temp folder private.
    """
    if "/snap/webots" not in str(install.home):
        return install.home
    alias = site.scratch.path / "install"
    alias.symlink_to(install.home)
    return alias


def _read_signal(code: int, output: str) -> int | None:
    """The start script reports its child's death as a shell does."""
    return code - 128 if 128 < code < 128 + signal.SIGRTMIN else None
