"""What could give another experiment than a local env would: spaces that change, stale code, a close() cut short."""

import copy
import importlib
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
from pathlib import Path

import gymnasium
import numpy as np
import probes
import pytest
from gymnasium import spaces

import simd_client
from simd_client import SimdWarning
from tests.support.equality import assert_same
from tests.support.waiting import wait_until

SHAPESHIFTER, UNUSUAL = "stateful:Shapeshifter-v0", "stateful:Unusual-v0"
CONFIG = {
    "envs": {
        "hasty": {"id": UNUSUAL, "stop_timeout": 0.5},
        "project": {"factory": "myenv:Env", "path": "projA"},
        "forked": {"id": "untidy:Untidy-v0", "path": "forked"},
        "by-exec": {"id": "untidy:Untidy-v0", "path": "by-exec", "template": False},
        "shouted": {"simulator": "MuJoCo", "id": "Reacher-v5", "gl": "EGL", "gpu": "Auto", "render_quality": "Fast"},
    }
}


def with_spaces(env, harm=lambda: None):
    sample = lambda: env.action_space.sample()  # noqa: E731
    record = [sample(), sample(), env.reset(), env.step(sample())[0], sample()]
    env.action_space.seed(7)
    record += [env.step(0)[0], env.step(sample())[0]]
    harm()
    record += [env.step(sample())[0], env.reset(options={"task": 9}), copy.copy(env.action_space), sample()]
    env.unwrapped.widen()
    record += [copy.copy(env.action_space), env.step(-1)[0], copy.copy(env.action_space), sample()]
    env.unwrapped.action_space = assigned = spaces.Discrete(77, seed=3)
    record += [env.step(sample())[0], env.reset(), env.action_space is assigned]
    env.action_space.n = np.int64(55)
    harm()
    return [*record, env.reset(), env.step(sample())[0]]


@pytest.mark.filterwarnings("ignore::simd_client.SimdWarning")
@pytest.mark.parametrize("on_crash", ["raise", "replay"])
def test_spaces_and_their_generators_are_the_envs_own(daemon, transport, on_crash):
    with daemon.make(SHAPESHIFTER, on_crash=on_crash, transport=transport) as env:
        record = with_spaces(env, lambda: on_crash == "replay" and daemon.admin.restart(env.instance_id))
    assert_same(record, with_spaces(gymnasium.make(SHAPESHIFTER)))
    assert record[:2] == [944, 625]


def test_an_assigned_space_and_its_generator_survive_a_recycle_and_a_copy(daemon):
    def run(env):
        env.unwrapped.action_space = spaces.Discrete(77, seed=3)
        record = [(env.reset()[0], env.step(0)[0], env.action_space.sample()) for _ in range(3)]
        with env, copy.deepcopy(env) as twin:
            return record, twin.reset()[0], twin.step(0)[0]

    assert_same(run(daemon.make(SHAPESHIFTER, recycle_after_episodes=1)), run(gymnasium.make(SHAPESHIFTER)))


def test_a_space_that_skips_the_base_constructor_spawns_and_steps(daemon):
    with daemon.make(UNUSUAL) as env, daemon.make_vec(UNUSUAL, 2) as envs:
        assert (env.reset()[0], env.step("a")[0], env.action_space is env.observation_space) == ("start", "a", True)
        assert (envs.reset()[0], envs.step(("a", "b"))[0]) == (("start", "start"), ("a", "b"))


class Recorder(probes.Counter):
    """Writes to its home, and to a temporary folder from a thread that outlasts close(). A step presses Ctrl-C."""

    def __init__(self, seconds):
        super().__init__(step_seconds=seconds / 2)
        self.seconds = seconds
        self.folder, self.manager = Path(tempfile.mkdtemp()), multiprocessing.Manager()

    def step(self, trainer):
        os.kill(trainer, signal.SIGINT)
        return super().step(0)

    def close(self):
        self.manager.shutdown()
        (Path.home() / "video").write_text(str(self.steps))
        threading.Timer(self.seconds, (self.folder / "late").write_text, ["written"]).start()


def test_files_stay_and_an_env_ends_as_it_would_locally_also_after_ctrl_c(daemon, tmp_path_factory, monkeypatch):
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("TMPDIR", str(home))
    env = daemon.make(Recorder, seconds=3)
    env.reset()
    with pytest.raises(KeyboardInterrupt):
        env.step(os.getpid())
    env.close()
    assert [path.read_text() for path in (home / "video", *home.glob("*/late"))] == ["1", "written"]


def test_a_private_temporary_folder_is_short_enough_for_sockets_and_goes(daemon):
    with daemon.make({"factory": Recorder, "private_home": True, "stop_timeout": 9}, seconds=0) as env:
        folder = Path(env.environ()["TMPDIR"])
        assert folder.exists() and env.environ()["HOME"] != os.environ["HOME"]
    wait_until(lambda: not os.path.lexists(folder))


UNTIDY = """
import atexit, gymnasium, os, probes

def unflushed(name):
    file = open(os.path.join(os.path.dirname(__file__), f"{name}.txt"), "w")
    file.write(name)
    return file

def importing(name):
    import numpy.linalg
    unflushed(name).close()

class Garbage:
    def __del__(self):
        importing("finalizer")

class Untidy(probes.Counter):
    file = unflushed("class")

    def __init__(self):
        super().__init__()
        self.own = unflushed("instance")

    def close(self):
        cycle = [Garbage()]
        cycle.append(cycle)

file = unflushed("module")
atexit.register(importing, "atexit")
gymnasium.register("Untidy-v0", Untidy)
"""


@pytest.mark.parametrize("name", ["forked", "by-exec"])
def test_a_workers_exit_writes_all_that_a_programs_exit_would(daemon, tmp_path, name):
    def written(folder, run):
        folder.mkdir()
        (folder / "untidy.py").write_text(UNTIDY)
        run()
        return {path.read_text() for path in folder.glob("*.txt")}

    local = tmp_path / "local"
    program = f"import sys, gymnasium; sys.path.append('{local}'); gymnasium.make('untidy:Untidy-v0').close()"
    expected = written(local, lambda: daemon.python(program))
    assert expected == {"instance", "class", "module", "atexit", "finalizer"}
    assert written(daemon.folder / name, lambda: daemon.make(name).close()) == expected


@pytest.mark.parametrize(
    ("kwargs", "fault"),
    [
        ({"close_seconds": 60}, "killed at its stop_timeout of 0.5 s in close"),
        ({"farewell": "/no/such"}, "raised File"),
    ],
)
def test_a_close_that_does_not_finish_is_an_error(daemon, kwargs, fault):
    env = daemon.make("hasty", **kwargs)
    with pytest.raises(simd_client.SimdError, match=fault):
        env.close()
    assert fault in daemon.admin.instance(env.instance_id)["last_exit"]["message"]


def test_a_worker_that_was_stopped_still_closes(daemon, tmp_path):
    with daemon.make(UNUSUAL, farewell=tmp_path / "video") as env:
        daemon.signal_worker(env.instance_id, signal.SIGSTOP)
    assert (tmp_path / "video").read_text() == "written in close()"


@pytest.mark.parametrize(("how", "cause"), [("exit", "code 3"), ("interrupt", "code 1"), ("exec", "replaced its own")])
def test_however_an_env_ends_its_process_that_is_a_crash_and_no_timeout(daemon, how, cause):
    with daemon.make(UNUSUAL) as env, pytest.raises(simd_client.SimulatorCrashed, match=cause):
        env.reset()
        env.step(how)


def write_env(folder, reward):
    folder.mkdir(exist_ok=True)
    (folder / "myenv.py").write_text(f"import probes\nclass Env(probes.Counter):\n    reward = {reward}\n")


def test_a_new_process_that_runs_other_code_is_reported_and_each_says_what_it_runs(daemon):
    write_env(daemon.folder / "projA", 1)
    with daemon.make("project", recycle_after_episodes=1) as env:
        env.reset()
        code = daemon.admin.instance(env.instance_id)["code"]
        write_env(daemon.folder / "projA", 22)
        with pytest.warns(SimdWarning, match=r"other code than the first.*projA/myenv\.py has changed"):
            env.reset()
        assert daemon.admin.instance(env.instance_id)["code"]["files"]["myenv"] != code["files"]["myenv"]
    assert (code["packages"]["numpy"], code["packages"]["gymnasium"]) == (np.__version__, gymnasium.__version__)


def test_a_module_that_differs_from_the_trainers_own_is_reported(daemon, tmp_path, monkeypatch):
    write_env(daemon.folder / "projA", 1)
    write_env(tmp_path / "projB", 2)
    monkeypatch.syspath_prepend(tmp_path / "projB")
    monkeypatch.setitem(sys.modules, "myenv", importlib.import_module("myenv"))
    with pytest.warns(SimdWarning, match=r"projA/myenv\.py, which differs from .*projB/myenv\.py"):
        daemon.make("project").close()
    del sys.modules["myenv"]


@pytest.mark.filterwarnings("ignore:.*Placeholder")
def test_errors_that_would_mislead_say_what_to_do(daemon):
    with daemon.make("probes:Arm-v0") as env, pytest.raises(FileNotFoundError, match=f"folder is {daemon.folder}"):
        env.load("assets/arm.xml")
    with pytest.raises(simd_client.SpawnFailed, match=f"folder is {daemon.folder}"):
        daemon.make("Reacher-v5", xml_file="./arm.xml")
    with daemon.make("shouted") as env, pytest.raises(AttributeError, match=r"cannot set 'mass'.*body_mass = "):
        env.model.body("body0").mass = 2.0


def test_a_vector_envs_specs_are_specs(daemon):
    with daemon.make_vec("CartPole-v1", 2) as envs:
        assert [(spec.max_episode_steps, spec.reward_threshold) for spec in envs.get_attr("spec")] == [(500, 475)] * 2
