import os
import signal
import sys

# No test may reach a daemon that it did not start, and importing simd_client would look for one.
for name in [name for name in os.environ if name.startswith("SIMD_")]:
    del os.environ[name]
os.environ["SIMD_REGISTER"] = os.environ["SIMD_AUTOSTART"] = "0"
os.environ["MUJOCO_GL"] = os.environ["PYOPENGL_PLATFORM"] = "egl"
os.environ["SDL_VIDEODRIVER"] = os.environ["SDL_AUDIODRIVER"] = "dummy"
os.environ["OPENBLAS_THREAD_TIMEOUT"] = "4"  # By default its idle threads spin for 0.1 s in every new process.
# A shell starts background jobs with Ctrl-C ignored, and their children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

import pytest  # noqa: E402

pytest.register_assert_rewrite("tests.support")

from simd.worker.bootstrap.startup import importing  # noqa: E402
from tests.support.daemon import ENVS, TRANSPORTS, Daemon  # noqa: E402
from tests.support.node import closed_port, node  # noqa: E402, F401
from tests.support.waiting import wait_until  # noqa: E402
from tests.test_conformance import CONFORMANCE, WHOLE_FILES  # noqa: E402

sys.path.insert(0, str(ENVS))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with importing():  # Else each full garbage collection would walk through PyTorch and Ray.
        return (yield)


@pytest.fixture
def start_daemon(tmp_path):
    """Starts daemons for one test. Each must leave nothing behind."""
    daemons = []

    def start(config=None, **options):
        daemons.append(Daemon(tmp_path / f"d{len(daemons)}", config, **options))
        return daemons[-1]

    yield start
    for daemon in daemons:
        daemon.stop()


@pytest.fixture(scope="session")
def common_daemon(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("d")) as daemon:
        yield daemon


@pytest.fixture(scope="module")
def module_daemon(request, tmp_path_factory):
    """Files take turns with one daemon, unless they set what only a start can, or look at its whole past."""
    config = getattr(request.module, "CONFIG", {})
    if config.keys() & {"server", "resources"} or request.node.get_closest_marker("own_daemon"):
        with Daemon(tmp_path_factory.mktemp("d"), config) as daemon:
            yield daemon
    else:
        daemon = request.getfixturevalue("common_daemon").configure(config)
        yield daemon
        daemon.assert_unused()


@pytest.fixture
def daemon(module_daemon):
    """A daemon with the test file's CONFIG. Each test starts with no instances."""
    yield module_daemon
    for instance in module_daemon.admin.instances():
        module_daemon.admin.kill(instance["id"])
    wait_until(lambda: not list(module_daemon.state_dir.glob("scratch/*")), what="private folders to go")


@pytest.fixture
def reconfigure(request, daemon):
    """Gives the file's daemon another config, for one test."""
    yield daemon.configure
    daemon.configure(getattr(request.module, "CONFIG", {}))


@pytest.fixture
def transport(request):
    return getattr(request, "param", "local")


def pytest_addoption(parser):
    parser.addoption("--all-transports", action="store_true", help="Run over gRPC beyond the conformance set.")


def pytest_generate_tests(metafunc):
    test = metafunc.definition
    is_in_the_set = test.name in CONFORMANCE or test.path.name in WHOLE_FILES or metafunc.config.option.all_transports
    chooses_its_own = any("transport" in str(mark.args[0]) for mark in test.iter_markers("parametrize"))
    if "transport" in metafunc.fixturenames and is_in_the_set and not chooses_its_own:
        metafunc.parametrize("transport", TRANSPORTS, indirect=True)
