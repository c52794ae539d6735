"""The keys of a Webots entry, and the preferences that Webots gets from them."""

import configparser
import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, Field, field_validator

from simd.config.types import FilePath, listed
from simd.launchers.ports import USUAL_RANGE
from simd.simulators.gym.launcher import GymConfig
from simd.simulators.webots.launcher.install import Install

_Port = Annotated[int, Field(ge=1024, le=65535)]
_OWN_FLAGS = {
    "--port": "set `ports`",
    "--minimize": "set `minimize`",
    "--no-rendering": "set `main_view`",
    "--mode": "it is always fast",
}


class WebotsConfig(GymConfig):
    shares_processes = False

    private_home: bool = True
    home: FilePath | None = None
    """The install. By default `WEBOTS_HOME`, or else `webots` on `PATH`, `/usr/local/webots` or the snap."""
    world: FilePath
    robot: str | None = None
    """The name of the robot to control, where the world file alone does not tell."""
    connects_other_robots: bool = False
    """The env starts controllers for the world's other extern robots."""
    pause_when_idle: bool = True
    minimize: bool = True
    """Turn it off if loading stalls, as it can before R2025a under some window managers."""
    main_view: bool = False
    """Draw the main 3D view too. Cameras draw without it; `exportImage` needs it before R2025a."""
    ports: tuple[_Port, _Port] = USUAL_RANGE
    """The first and the last to ask for. Webots may take up to ten above."""
    flags: Annotated[list[str], BeforeValidator(listed)] = []

    @field_validator("ports")
    @classmethod
    def _ascending(cls, ports: tuple[int, int]) -> tuple[int, int]:
        if ports[0] > ports[1]:
            raise ValueError("write the first port and then the last, such as [21000, 21099]")
        return ports

    @field_validator("flags")
    @classmethod
    def _not_simds_own(cls, flags: list[str]) -> list[str]:
        for flag in flags:
            if advice := _OWN_FLAGS.get(flag.partition("=")[0]):
                raise ValueError(f"simd passes {flag} itself; {advice}")
        return flags


# Textures keep each release's own default, because the scale of their quality has changed.
_QUALITY = {
    "full": {"disableShadows": "false", "disableAntiAliasing": "false", "GTAO": "2"},
    "fast": {"disableShadows": "true", "disableAntiAliasing": "true", "GTAO": "0"},
}


def preferences_take_effect() -> bool:
    """For root, Webots reads /root/.config whatever it is told, and that file is not simd's to change."""
    return os.geteuid() != 0


def write_preferences(env: WebotsConfig, install: Install, environ: Mapping[str, str], folder: Path) -> None:
    """A copy of the user's, with the same pixels on every host and a port closed to others.

    `folder` is to be the instance's XDG_CONFIG_HOME.
    """
    name = f"Cyberbotics/Webots-{install.release}.conf"
    users = Path(environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"))
    settings = configparser.RawConfigParser(strict=False, delimiters="=")
    settings.optionxform = str  # type: ignore[assignment, method-assign]
    # Qt's files are Latin-1 or UTF-8 by release, and Latin-1 passes any byte through.
    with contextlib.suppress(configparser.Error):
        settings.read([os.path.expanduser(f"~/snap/webots/current/.config/{name}"), users / name], "latin-1")
    settings.remove_section("OpenGL")
    settings.read_dict(
        {
            "Network": {"nAllowedIPs": "1", "allowedIP0": "127.0.0.1"},
            "OpenGL": _QUALITY[env.render_quality],
            # At a first launch Webots lowers the quality to suit the renderer that it finds.
            "Internal": {"firstLaunch": "false"},
            "%General": {"pythonCommand": "python3", "numberOfThreads": str(env.threads)},
        }
    )
    (folder / name).parent.mkdir(parents=True)
    with open(folder / name, "w", encoding="latin-1") as file:
        settings.write(file, space_around_delimiters=False)
