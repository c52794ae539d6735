"""simd's own code, for workers in any virtualenv. They run a copy, which no `pip install -U` can change."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

import simd
import simd_client

_RUN_BY_WORKERS = {
    simd: ("__init__.py", "simulators", "worker"),
    simd_client: ("__init__.py", "errors.py", "success.py", "text.py", "version.py", "video.py", "wire"),
}

_folders = [Path(simd.__path__[0]).parent]
"""The last holds the packages that workers run: the install, or else the copy."""


def script(name: str) -> str:
    return str(_folders[-1] / "simd/worker/bootstrap" / name)


def boot_command(python: str, module: str) -> list[str]:
    """Runs `module`'s main() in an env's interpreter."""
    return [python, script("boot.py"), str(_folders[-1]), module]


@contextlib.contextmanager
def copied_to(folder: Path) -> Iterator[None]:
    """The rest of both packages is linked to, for an env's own code that imports it."""
    folder.mkdir(0o700)
    for package, copied in _RUN_BY_WORKERS.items():
        source, target = Path(package.__path__[0]).absolute(), folder / package.__name__
        (target / "__pycache__").mkdir(parents=True)
        for entry in source.iterdir():
            if entry.name not in (*copied, "__pycache__"):
                (target / entry.name).symlink_to(entry)
            elif entry.name in copied:
                for path in (entry, *source.glob(f"__pycache__/{entry.stem}.*.pyc")):
                    _copy(path, target / path.relative_to(source))
    _folders.append(folder)
    try:
        yield
    finally:
        _folders.pop()


def _copy(source: Path, target: Path) -> None:
    """Not `shutil.copytree`, whose error has lost the number that tells of a full disk."""
    if source.is_dir():
        target.mkdir()
        for entry in source.iterdir():
            _copy(entry, target / entry.name)
        shutil.copymode(source, target)
    else:
        shutil.copy2(source, target)  # With its time, so that a compiled file still holds.
