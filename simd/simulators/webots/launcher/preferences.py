"""A private copy of the user's Webots preferences, with the same pixels on every host and a port closed to others."""

import configparser
import contextlib
import os
from collections.abc import Mapping
from pathlib import Path

from simd.simulators.webots.launcher.config import WebotsConfig
from simd.simulators.webots.launcher.install import Install

# Textures keep each release's own default, because the scale of their quality has changed.
_QUALITY = {
    "full": {"disableShadows": "false", "disableAntiAliasing": "false", "GTAO": "2"},
    "fast": {"disableShadows": "true", "disableAntiAliasing": "true", "GTAO": "0"},
}


def take_effect() -> bool:
    """For root, Webots reads /root/.config whatever it is told, and that file is not simd's to change."""
    return os.geteuid() != 0


def write(env: WebotsConfig, install: Install, environ: Mapping[str, str], folder: Path) -> None:
    """`folder` is to be the instance's XDG_CONFIG_HOME."""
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
