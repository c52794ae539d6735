import shutil

import pytest

from tests.launchers.rlbench.support import REAL_HOME, STANDIN, Standin, real_entry
from tests.support.daemon import Daemon, venv_python


@pytest.fixture(scope="package")
def shared_standin(tmp_path_factory):
    return Standin(tmp_path_factory.mktemp("s"))


@pytest.fixture
def standin(shared_standin):
    yield shared_standin
    shared_standin.clear_faults()


@pytest.fixture(scope="package")
def module_daemon(shared_standin, tmp_path_factory):
    """One for all these files. `reach` and the ids are the real simulator where there is one, and the rest never."""
    entry, folder = shared_standin.entry, tmp_path_factory.mktemp("d")
    shutil.copytree(STANDIN, folder / "café")
    moved = Standin(folder / "built").home.rename(folder / "naïve")
    envs = {
        "reach": real_entry() if REAL_HOME else entry(),
        "standin": entry(dataset_root=str(shared_standin.dataset), stop_timeout=3),
        "hasty": entry(stop_timeout=0.1),
        "fork": entry(fork=True, dataset_root=str(shared_standin.dataset)),
        "old": entry(python=venv_python("old"), prefix="env PREFIXED=yes", max_episode_steps=1),
        "gym": entry(python=venv_python("gym"), max_episode_steps=1),
        "moved": entry(home=str(moved), max_episode_steps=1),
        "no-rlbench": entry(path=[]),
        "accented": entry(path=[str(folder / "café"), entry()["path"][1]]),
    }
    config = {"envs": {name: {**keys, "task": "reach_target"} for name, keys in envs.items()}}
    # A desktop's own Qt settings, none of which may reach a worker.
    desktop = {"QT_QPA_PLATFORM_PLUGIN_PATH": "/bad/qt", "QT_PLUGIN_PATH": "/bad/qt", "QT_QPA_PLATFORM": "wayland"}
    with Daemon(folder, config, environ=desktop) as daemon:
        yield daemon
