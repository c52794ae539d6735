"""The simulator under test: the real one if COPPELIASIM_ROOT is set, and otherwise the stand-in."""

import os
import secrets
import sys
from pathlib import Path

STANDIN = Path(__file__).parent / "standin"
REAL_HOME = os.environ.get("COPPELIASIM_ROOT")


def real_entry():
    return {"simulator": "rlbench", "home": REAL_HOME, "python": os.environ.get("RLBENCH_PYTHON", sys.executable)}


class Standin:
    """A folder laid out as CoppeliaSim's is once PyRep has been installed."""

    def __init__(self, folder):
        self.home, self.faults, self.dataset = folder / "CoppeliaSim", folder / "faults", folder / "dataset"
        for path in (self.home / "system", self.home / "platforms", self.faults, self.dataset):
            path.mkdir(parents=True)
        for name in ("libcoppeliaSim.so", "simAddOnScript_PyRep.lua", "platforms/libqxcb.so"):
            (self.home / name).touch()
        (self.home / "libcoppeliaSim.so.1").symlink_to(self.home / "libcoppeliaSim.so")
        (self.home / "remoteApiConnections.txt").write_text("portIndex1_port = 19997\n")
        (self.home / "system/usrset.txt").write_text("allowOldEduRelease\n")

    def entry(self, fork=False, **keys):
        return {
            "simulator": "rlbench",
            "home": str(self.home),
            "path": [str(STANDIN), str(STANDIN.parents[2] / "support")],
            "environment": {"STANDIN_FAULTS": str(self.faults), **({"STANDIN_FORK": "1"} if fork else {})},
            **keys,
        }

    def inject(self, fault, times=1):
        for _ in range(times):
            (self.faults / f"{fault}.{secrets.token_hex(4)}").touch()

    def pending_faults(self):
        return list(self.faults.iterdir())

    def clear_faults(self):
        for path in self.pending_faults():
            path.unlink(missing_ok=True)
