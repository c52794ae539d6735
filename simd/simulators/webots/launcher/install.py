"""Finds a Webots install, and tells what its release can do."""

import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

from simd.launchers.base import Health

_USUAL_HOMES = (Path("/usr/local/webots"), Path("/snap/webots/current/usr/share/webots"))
_OLDEST = "R2020a"
_ADVICE = (
    "Install Webots from cyberbotics.com, or run: sudo snap install webots. If it is installed elsewhere, "
    "name its folder as `home` in the config, or in WEBOTS_HOME."
)


class Install:
    def __init__(self, home: Path, release: str) -> None:
        """A release is such as "R2023b". These sort by age."""
        self.home, self.release, self.program = home, release, home / "webots"
        self.can_skip_main_view = release >= "R2021a"
        self.has_port = release >= "R2022b"
        """Controllers name an instance by its port, and no longer by its pid."""
        self.library_ignores_tmpdir = release >= "R2023b"
        self.logs_only_through_console = "R2020b" <= release < "R2022b"
        """Its output is what the consoles in its window show, which may be nothing."""

    def missing_libraries(self, environ: Mapping[str, str]) -> list[str]:
        """Of the simulator, and of the Qt plugins without which it cannot open a display."""
        own = self.home / "lib/webots"
        files = [self.home / "bin/webots-bin", *own.glob("qt/plugins/platforms/libqxcb.so")]
        files += own.glob("qt/plugins/xcbglintegrations/libqxcb-glx*.so")
        search = os.pathsep.join(filter(None, (str(own), environ.get("LD_LIBRARY_PATH"))))
        listing = subprocess.run(
            [shutil.which("ldd", path=os.defpath) or "ldd", *files],
            env={"LD_LIBRARY_PATH": search, "LC_ALL": "C"},
            capture_output=True,
            text=True,
            errors="replace",
            timeout=60,
        )
        return sorted(set(re.findall(r"(\S+) => not found", listing.stdout)))


def find(named: str | Path | None) -> Install | Health:
    """The install, or what is wrong. Webots is not run for its version, since that needs a display."""
    named = named or os.environ.get("WEBOTS_HOME")
    home = Path(named).absolute() if named else _search()
    if home is None:
        return Health("undetected", "Webots is not installed", _ADVICE)
    try:
        text = (home / "resources/version.txt").read_text(errors="replace")
    except PermissionError:
        return Health("unhealthy", f"this user cannot read {home}", f"Run: sudo chmod -R a+rX {home}")
    except OSError:
        return _not_an_install(home)
    match = re.search(r"R\d{4}[a-z]", text)
    if not match or match[0] < _OLDEST:
        found = match[0] if match else repr(text.strip()[:40])
        return Health("unhealthy", f"the Webots in {home} is {found}, and simd needs {_OLDEST} or later", _ADVICE)
    install = Install(home, match[0])
    if not install.program.is_file():
        return Health("unhealthy", f"{install.program} is missing", _ADVICE)
    if not os.access(install.program, os.X_OK):
        return Health("unhealthy", f"{install.program} is not executable", f"Run: chmod +x {install.program}")
    return install


def _search() -> Path | None:
    on_path = shutil.which("webots")
    homes = (*([Path(on_path).resolve().parent] if on_path else []), *_USUAL_HOMES)
    return next((home for home in homes if os.path.exists(home / "resources/version.txt")), None)


def _not_an_install(home: Path) -> Health:
    if not os.path.exists(home):
        return Health("unhealthy", f"Webots' folder {home} does not exist", _ADVICE)
    nearby = (home.resolve().parent, home / "webots", home / "usr/share/webots", home / "current/usr/share/webots")
    meant = next((other for other in nearby if os.path.exists(other / "resources/version.txt")), None)
    remedy = f'Set home = "{meant}".' if meant else _ADVICE
    return Health("unhealthy", f"{home} is not a Webots install: it lacks resources/version.txt", remedy)
