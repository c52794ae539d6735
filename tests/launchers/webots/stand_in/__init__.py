"""A stand-in for a Webots install, which no package registry has. It is as unforgiving as the original.

It has Webots' process tree, flags, folders, ports and ways to die. It has no physics, its camera draws a
sketch, and it speaks JSON to its own controller module.
"""

import shutil
import sys
from pathlib import Path

HERE = Path(__file__).parent


def install(home, release, pythons=(f"3{sys.version_info.minor}", "39")):
    for folder in ("bin", "resources", "lib/webots"):
        (home / folder).mkdir(parents=True)
    (home / "resources/version.txt").write_text(release)
    shutil.copy(HERE / "webots.sh", home / "webots")
    (home / "bin/webots-bin").write_text(f"#!{sys.executable} -SE\n{(HERE / 'simulator.py').read_text()}")
    for program in ("webots", "bin/webots-bin"):
        (home / program).chmod(0o755)
    shutil.copy(HERE / "scene.py", home / "bin")
    shutil.copy(HERE.parents[2] / "support/x11.py", home / "bin")
    for name in ["python"] if release >= "R2023a" else {f"python{version}" for version in pythons}:
        (home / "lib/controller" / name).mkdir(parents=True)
        for module in ("controller.py", "vehicle.py"):
            shutil.copy(HERE / module, home / "lib/controller" / name)
    return home
