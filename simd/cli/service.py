"""`simd install-service`."""

import os
import re
import shlex
import stat
import sys
import sysconfig
from pathlib import Path
from typing import Annotated

import typer

import simd
from simd.cli.common import complain, load_config
from simd.errors import SetupError

# What the units in systemd/ say as they are shipped.
_SHIPPED_PROGRAM = "/opt/simd/bin/simd"
_SHIPPED_CONFIG = re.compile(r'^Environment="?SIMD_CONFIG=.*$', re.MULTILINE)

_SYSTEM_STEPS = """\
  sudo systemd-sysusers
  sudo systemctl daemon-reload
  sudo systemctl enable --now simd
  sudo usermod -aG simd "$USER"    # and each other user; it counts from their next login
  simd status"""
_USER_STEPS = """\
  systemctl --user daemon-reload
  systemctl --user enable --now simd
  loginctl enable-linger           # so that it runs while you are logged out
  simd status"""


def install_service(
    user: Annotated[bool, typer.Option("--user", help="A unit of your own, which needs no root.")] = False,
    config: Annotated[
        Path | None,
        typer.Option("--config", "-c", help="Use this config file. By default the unit's last, or an example."),
    ] = None,
    root: Annotated[Path, typer.Option(help="Write under this folder, for a package or an image.")] = Path("/"),
) -> None:
    """Write a systemd unit for this install of simd, and say what to run next."""
    etc = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config").absolute() if user else Path("/etc")
    example = etc / "simd/simd.toml"
    unit_file = etc / "systemd" / ("user" if user else "system") / "simd.service"
    if config:
        config = Path(os.path.abspath(config.expanduser()))
        load_config(config)
    elif (earlier := _config_in(root / unit_file.relative_to("/"), etc)) not in (None, example):
        config = earlier
        print(f"Kept the config {config}")
    files = {unit_file: _fill_in(_shipped("simd-user.service" if user else "simd.service"), config or example)}
    if not user:
        files[etc / "sysusers.d/simd.conf"] = _shipped("sysusers.conf")
        os.umask(0o022)  # The service's user must be able to read its config.
    try:
        for path, text in files.items():
            _write(root / path.relative_to("/"), text)
        if not config:
            _write(root / example.relative_to("/"), _shipped("simd.toml"), replace=False)
    except PermissionError as error:
        advice = "" if user else f". Run `sudo {shlex.join(_program())} install-service`, or pass --user"
        raise SetupError(f"cannot write {error.filename}: {error.strerror}{advice}") from None
    print(f"\nNext, run:\n{_USER_STEPS if user else _SYSTEM_STEPS}")
    if not user:
        needed = [Path(_program()[0]), Path(sys.executable).resolve(), Path(simd.__file__), *filter(None, [config])]
        for obstacle in dict.fromkeys(filter(None, map(_obstacle, needed))):
            complain(f"warning: the service will not start, since {obstacle}. Install under /opt, or pass --user.")


def _shipped(name: str) -> str:
    package = Path(simd.__file__).parent
    in_wheel = package / "units"
    return ((in_wheel if in_wheel.is_dir() else package.parent / "systemd") / name).read_text()


def _program() -> list[str]:
    script = Path(sysconfig.get_path("scripts"), "simd")
    return [str(script)] if script.exists() else [sys.executable, "-m", "simd"]


def _config_in(unit_file: Path, etc: Path) -> Path | None:
    lines = _SHIPPED_CONFIG.findall(unit_file.read_text(encoding="utf-8")) if os.access(unit_file, os.R_OK) else []
    if not lines:
        return None
    path = shlex.split(lines[-1])[0].partition("SIMD_CONFIG=")[2]
    specifiers = {"%%": "%", "%E": str(etc), "%h": str(Path.home())}
    return Path(re.sub("%.", lambda found: specifiers.get(found[0], found[0]), path))


def _fill_in(unit: str, config: Path) -> str:
    unit = unit.replace(_SHIPPED_PROGRAM, " ".join(map(_quote, _program())))
    return _SHIPPED_CONFIG.sub(lambda _: f"Environment={_quote(f'SIMD_CONFIG={config}')}", unit)


def _quote(word: str) -> str:
    if not word.isprintable() or set(word) & set("\"'\\"):
        raise SetupError(f"a unit cannot name {word!r}; use a path without quotes, backslashes or control characters")
    word = word.replace("%", "%%")
    return f'"{word}"' if " " in word else word


def _write(path: Path, text: str, replace: bool = True) -> None:
    if path.exists():
        if not replace or path.read_bytes() == text.encode():
            print(f"Kept {path}")
            return
        earlier = (path.with_name(f"{path.name}.~{number}~") for number in range(1, sys.maxsize))
        print(f"Moved the old {path.name} to {path.rename(next(name for name in earlier if not name.exists()))}")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    print(f"Wrote {path}")


def _obstacle(path: Path) -> str | None:
    """Why the system unit's user could not read `path`."""
    for hidden in ("/tmp", "/var/tmp"):
        if path.is_relative_to(hidden):
            return f"it has a {hidden} of its own, and cannot see {path}"
    for part in (*reversed(path.parents), path):
        needed = stat.S_IXOTH if part.is_dir() else stat.S_IROTH
        if part.exists() and not part.stat().st_mode & needed and not _belongs_to_service(part):
            return f"its user has no access to {part}"
    return None


def _belongs_to_service(path: Path) -> bool:
    try:
        return path.group() == "simd"
    except KeyError:
        return False
