import pytest

from tests.launchers.rlbench.support import REAL_HOME, Standin, real_entry
from tests.support.daemon import Daemon


@pytest.fixture(scope="module")
def module_standin(tmp_path_factory):
    return Standin(tmp_path_factory.mktemp("s"))


@pytest.fixture
def standin(module_standin):
    yield module_standin
    module_standin.clear_faults()


@pytest.fixture(scope="module")
def module_daemon(module_standin, tmp_path_factory):
    """`reach` and the ids are the real simulator where there is one. `standin` takes injected faults."""
    entry = real_entry() if REAL_HOME else module_standin.entry()
    envs = {"reach": {**entry, "task": "reach_target"}, "standin": module_standin.entry(task="reach_target")}
    # A desktop's own Qt settings, none of which may reach a worker.
    desktop = {"QT_QPA_PLATFORM_PLUGIN_PATH": "/bad/qt", "QT_PLUGIN_PATH": "/bad/qt", "QT_QPA_PLATFORM": "wayland"}
    with Daemon(tmp_path_factory.mktemp("d"), {"envs": envs}, environ=desktop) as daemon:
        yield daemon
