"""simd's own code, for workers in any virtualenv. They run a copy, which no `pip install -U` can change."""

import shutil
from pathlib import Path

import simd
import simd_client

_RUN_BY_WORKERS = {
    simd: ("__init__.py", "simulators", "worker"),
    simd_client: ("__init__.py", "errors.py", "success.py", "text", "version.py", "video.py", "wire"),
}

keeper_script = Path(simd.__path__[0], "worker/bootstrap/keeper.py")
"""The copy's, once there is one."""


def copy_to(folder: Path) -> None:
    """The rest of both packages is linked to, for an env's own code that imports it."""
    global keeper_script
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
    keeper_script = folder / "simd/worker/bootstrap/keeper.py"


def _copy(source: Path, target: Path) -> None:
    """Not `shutil.copytree`, whose error has lost the number that tells of a full disk."""
    if source.is_dir():
        target.mkdir()
        for entry in source.iterdir():
            _copy(entry, target / entry.name)
        shutil.copymode(source, target)
    else:
        shutil.copy2(source, target)  # With its time, so that a compiled file still holds.
