import collections
import copy
import dataclasses
import enum
import functools
import os
import pickle
import signal
import sys
import threading
import types

import gymnasium as gym
import numpy as np
import pytest

import simd_client
from simd.worker.building.callables import TrainersCode
from simd.worker.faults import Unbuildable
from simd_client import SimdWarning, SpawnFailed
from simd_client.daemons import ownership
from simd_client.wire import objects
from simd_client.wire.decoding import Malformed, decode
from simd_client.wire.encoding import encode
from simd_client.wire.packing import pack
from tests.support.equality import assert_same

CONFIG = {
    "defaults": {"gl": "none", "environment": {"OPERATORS": "operator"}},
    "envs": {"swing": {"id": "Pendulum-v1", "kwargs": {"g": 1.0}}},
}
SECRET = "hunter2-of-the-trainer"


def define():
    """Classes that no worker can import, like those of a script or a notebook."""

    class Phase(enum.Enum):
        REACH = 1
        GRASP = 2

    Task = collections.namedtuple("Task", "name goal")

    @dataclasses.dataclass
    class Contact:
        force: float

    class Jammed(Exception):
        def __init__(self, joint, *, torque):
            super().__init__(f"joint {joint}")
            self.torque = torque

    class Even(gym.spaces.Discrete):
        def sample(self, *args, **kwargs):
            return super().sample() // 2 * 2

    class Model:
        mass = 1.0

    class Arm(gym.Env):
        def __init__(self, level=0):
            self.observation_space, self.action_space = gym.spaces.Box(-1, 99, (2,), np.float64), Even(4)
            self.level, self.model, self.task = level, Model(), None
            self.tasks, self.contact = [Task("push", np.arange(2.0)), Task("pull", np.ones(2))], Contact(0.0)

        def set_task(self, task):
            assert type(task) is Task
            self.task = task

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.steps = 0
            return np.array([self.level, 0.0]), {"task": self.task, "options": options}

        def step(self, action):
            if action is Phase.GRASP:
                raise Jammed(3, torque=Contact(2.5))
            self.steps += 1
            info = {"phase": Phase.REACH, "contact": Contact(self.np_random.random())}
            return np.array([self.level, self.np_random.random()]), self.model.mass, self.steps == 5, False, info

        def see(self, look):
            return look()

    return types.SimpleNamespace(**locals())


own = define()


def arms(count):
    return [functools.partial(own.Arm, level) for level in range(count)]


def assert_runs_alike(remote, local, steps=8, between=lambda step: None):
    assert_same(remote.reset(seed=3), local.reset(seed=3))
    local.action_space.seed(0)
    for step in range(steps):
        between(step)
        action = local.action_space.sample()
        assert_same(remote.step(action), local.step(action))


def kill(daemon, instance_id):
    os.kill(daemon.admin.instance(instance_id)["pid"], signal.SIGKILL)


def test_objects_cross_whole_in_both_directions(daemon, transport):
    step = own.Arm.step
    with daemon.make(own.Arm, level=2, transport=transport) as env:
        assert type(env.action_space) is own.Even
        assert env.spec is None
        env.set_task(env.tasks[1])
        assert_same(env.reset(options={"phase": own.Phase.GRASP})[1]["task"], own.Arm().tasks[1])
        assert env.reset(options={"phase": own.Phase.GRASP})[1]["options"]["phase"] is own.Phase.GRASP
        assert env.contact == own.Contact(0.0)
        env.model.mass = 4.0
        assert env.step(own.Phase.REACH)[1] == 4.0
        with pytest.raises(own.Jammed) as caught:
            env.step(own.Phase.GRASP)
        assert isinstance(caught.value, simd_client.RemoteError)
        assert (caught.value.args, caught.value.torque) == (("joint 3",), own.Contact(2.5))
        assert type(env.see(lambda: own.Arm())) is own.Arm
    assert own.Arm.step is step


def test_a_constructors_exception_keeps_its_class(daemon):
    def build():
        raise own.Jammed(1, torque=2.0)

    with pytest.raises(own.Jammed, match="joint 1") as caught:
        daemon.make(build)
    assert isinstance(caught.value, SpawnFailed) and caught.value.torque == 2.0


def test_a_worker_sees_what_a_subprocess_would_but_the_operator_and_simd_win(daemon, tmp_path, monkeypatch):
    (tmp_path / "only_here.py").write_text("from gymnasium.envs.classic_control import CartPoleEnv as Pole")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    variables = {"MINE": "trainer", "OPERATORS": "trainer", "MUJOCO_GL": "glfw", "OMP_NUM_THREADS": "9"}
    for name, value in {**variables, "CUDA_VISIBLE_DEVICES": "5", "PYTHONHASHSEED": "0"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setitem(gym.registry, "Mine-v0", gym.envs.registration.EnvSpec("Mine-v0", "only_here:Pole", 7.0))
    monkeypatch.setitem(gym.registry, "Arm-v0", gym.envs.registration.EnvSpec("Arm-v0", own.Arm))

    def build():
        env = gym.make("Mine-v0")
        env.seen = os.getcwd(), dict(os.environ), sys.flags.hash_randomization, type(gym.make("Arm-v0").unwrapped)
        return env

    with daemon.make(build) as env:
        cwd, environ, randomized, kind = env.seen
        assert env.spec == gym.make("Mine-v0").spec
    assert (cwd, randomized, kind) == (str(tmp_path), 0, own.Arm)
    assert [environ[name] for name in variables] == ["trainer", "operator", "disable", "1"]
    assert environ.get("CUDA_VISIBLE_DEVICES") != "5"
    assert environ["HOME"] == os.environ["HOME"]


@pytest.mark.parametrize("envs_per_process", [1, 2])
def test_each_env_keeps_its_callable_through_a_replay(daemon, transport, envs_per_process):
    keywords = {"transport": transport, "envs_per_process": envs_per_process, "on_crash": "replay"}
    with daemon.make_vec(arms(3), None, **keywords) as envs, pytest.warns(SimdWarning, match="exactly"):
        local = gym.vector.SyncVectorEnv(arms(3))
        assert_runs_alike(envs, local, between=lambda step: step == 3 and kill(daemon, envs.instance_ids[2]))


def test_each_env_keeps_its_callable_in_a_new_instance_a_copy_and_a_fork(daemon):
    with daemon.make_vec(arms(3), 3, recycle_after_episodes=1, on_crash="truncate") as envs:
        envs.reset()
        daemon.admin.kill(envs.instance_ids[1])
        with pytest.warns(SimdWarning):
            assert envs.reset()[0][:, 0].tolist() == [0, 1, 2]
        with copy.deepcopy(envs) as twin:
            assert_runs_alike(twin, gym.vector.SyncVectorEnv(arms(3)), steps=2)
        if (child := os.fork()) == 0:
            try:
                os._exit(envs.reset()[0][:, 0].tolist() != [0, 1, 2])
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0


def test_callables_and_kwargs_follow_their_index_across_hosts(daemon, start_daemon):
    other = start_daemon(CONFIG, token=daemon.token)
    keywords = {"address": [daemon.address, other.address], "trust_daemon": True}
    with daemon.make_vec(own.Arm, 3, kwargs=[{"level": level} for level in range(3)], **keywords) as envs:
        assert other.admin.instances() and daemon.admin.instances()
        assert_runs_alike(envs, gym.vector.SyncVectorEnv(arms(3)))


def test_a_list_of_names_with_kwargs_and_wrappers_equals_local_envs(daemon):
    double = functools.partial(gym.wrappers.TransformReward, func=lambda reward: 2 * reward)
    local = gym.vector.SyncVectorEnv([lambda g=g: double(gym.make("Pendulum-v1", g=g)) for g in (2.0, 1.0, 3.0)])
    names, kwargs = ["Pendulum-v1", "swing", "Pendulum-v1"], [{"g": 2.0}, {}, {"g": 3.0}]
    with daemon.make_vec(names, None, kwargs=kwargs, wrappers=[double]) as envs:
        assert_runs_alike(envs, local)
        with envs.get_attr("spec")[2].make() as single:
            assert_runs_alike(single, local.envs[2], steps=2)


def test_observation_modes_are_gymnasiums(daemon):
    def scaled(top):
        return lambda: gym.wrappers.RescaleObservation(gym.make("Pendulum-v1"), np.float32(0), np.float32(top))

    factories = [scaled(1), scaled(2)]
    with pytest.raises(RuntimeError, match='observation_mode="different"'):
        daemon.make_vec(factories, 2)
    local = gym.vector.SyncVectorEnv(factories, observation_mode="different")
    for mode in ("different", (local.observation_space, local.single_observation_space)):
        with daemon.make_vec(factories, 2, observation_mode=mode) as envs:
            assert envs.observation_space == pickle.loads(pickle.dumps(envs)).observation_space
            assert envs.observation_space == local.observation_space
            assert_runs_alike(envs, local, steps=2)


@pytest.mark.parametrize(
    "given", [{"wrappers": ["a"], "observation_mode": "rgb"}, {"wrappers": [], "observation_mode": "same"}]
)
def test_plain_data_under_the_new_names_still_reaches_an_env(start_daemon, tmp_path, given):
    (tmp_path / "takes.py").write_text(
        "import gymnasium\n"
        "def make(wrappers, observation_mode):\n"
        "    env = gymnasium.make('CartPole-v1')\n"
        "    env.given = {'wrappers': wrappers, 'observation_mode': observation_mode}\n"
        "    return env\n"
    )
    daemon = start_daemon({"envs": {"takes": {"factory": "takes:make", "path": str(tmp_path), "gl": "none"}}})
    with daemon.make_vec("takes", 1, **given) as envs:
        assert envs.get_attr("given") == (given,)


def test_an_env_that_does_not_take_the_new_names_is_not_given_them(daemon):
    with daemon.make_vec("swing", 1, wrappers=[], observation_mode="different") as envs:
        assert envs.get_attr("g") == (1.0,)


def test_what_cannot_be_pickled_is_named_with_its_variable():
    logger = types.SimpleNamespace(files={"out": threading.Lock()})
    with pytest.raises(TypeError, match=r"the variable logger\.files\['out'\] is a _thread\.lock"):
        simd_client.make(lambda: own.Arm(logger))
    with pytest.raises(TypeError, match=r"the keyword level\.files\['out'\] is a _thread\.lock"):
        simd_client.make(own.Arm, level=logger)


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: simd_client.make(own.Arm()), TypeError, "callable that returns it"),
        (lambda: simd_client.make([own.Arm]), TypeError, "only a vector env"),
        (lambda: simd_client.make_vec([]), ValueError, "at least 1"),
        (lambda: simd_client.make_vec([own.Arm], 2), ValueError, "1 envs was given for 2"),
        (lambda: simd_client.make_vec("swing", 2, kwargs=[{}, 3]), TypeError, "a dict for each env"),
        (lambda: simd_client.make("swing", wrappers=gym.Wrapper), TypeError, "a list of callables"),
        (lambda: simd_client.make(own.Arm, trust_daemon="no"), TypeError, "True or False"),
        (lambda: simd_client.Admin().spawn(own.Arm), TypeError, "takes a name"),
    ],
)
def test_bad_input_is_refused_before_any_daemon_is_asked(call, error, text):
    with pytest.raises(error, match=text):
        call()


def test_another_python_and_a_missing_module_are_named(daemon, monkeypatch):
    module = types.ModuleType("not_on_that_host")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    with pytest.raises(SpawnFailed, match=r"needs the module not_on_that_host, which \S+ on \S+ lacks"):
        daemon.make(lambda: module.Env())
    monkeypatch.setattr(simd_client.callables, "sys", types.SimpleNamespace(version_info=(3, 4), path=sys.path))
    with pytest.raises(SpawnFailed, match=r"comes from Python 3\.4, .* is Python 3\.\d+"):
        daemon.make(own.Arm)


def test_a_restricted_daemon_takes_no_code(start_daemon):
    daemon = start_daemon({**CONFIG, "restrict": True})
    for env, keywords in ((own.Arm, {}), ("swing", {"wrappers": [gym.Wrapper]})):
        with pytest.raises(SpawnFailed, match="restrict = true"):
            daemon.make(env, **keywords)
    with pytest.raises(SpawnFailed, match="no g in allowed_kwargs"):
        daemon.make_vec("swing", 2, kwargs=[{}, {"g": 2.0}])
    optional = {"env": "swing", "kwargs": {"g": 2.0}, "optional_kwargs": ["g"]}
    for again in ({"each": [{"kwargs": {"g": 2.0}}]}, {"packed_kwargs": {"g": pack(2.0)}}):
        assert daemon.http("POST", "/v1/instances", json={**optional, **again}).status_code == 403


@pytest.mark.parametrize(
    ("fields", "status", "text"),
    [
        ({"each": [{}, {}]}, 422, "2 entries"),
        ({"each": [{"factory": 1}]}, 422, "lacks"),
        ({"code": {"python": "3", "context": ""}}, 422, "needs a `lease`"),
        ({"code": {"variables": dict.fromkeys(map(str, range(10_001)))}}, 413, "10,001 entries"),
    ],
)
def test_a_request_whose_parts_disagree_is_refused(daemon, fields, status, text):
    answer = daemon.http("POST", "/v1/instances", json={"env": "swing", **fields})
    assert answer.status_code == status and text in answer.json()["detail"]


def test_a_worker_without_cloudpickle_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "cloudpickle", None)
    monkeypatch.delitem(sys.modules, "simd_client.wire.pickling", raising=False)
    monkeypatch.delattr(simd_client.wire, "pickling", raising=False)
    with pytest.raises(Unbuildable, match="-m pip install cloudpickle"):
        TrainersCode({"code": {"python": "{}.{}".format(*sys.version_info)}})


def test_nothing_of_a_callable_shows_to_operators(daemon, monkeypatch):
    monkeypatch.setenv("API_KEY", SECRET)
    with pytest.raises(ValueError, match=SECRET):
        daemon.make(lambda: int("hunter2-of-the-trainer"))
    with daemon.make(lambda key: own.Arm(), key=SECRET) as env:
        env.reset()
        paths = ["/v1/instances?all=true", "/v1/events", "/v1/status", "/metrics"]
        for instance in daemon.admin.instances(all=True):
            paths += [f"/v1/instances/{instance['id']}{tail}" for tail in ("", "/logs", "/description")]
        shown = [daemon.http("GET", path).text for path in paths]
        assert daemon.http("GET", f"/v1/instances/{env.instance_id}/description").status_code == 409
    stored = [path.read_text(errors="replace") for path in daemon.folder.rglob("*.json*") if path.is_file()]
    assert not [text for text in [*shown, *stored, daemon.log()] if SECRET in text or "<lambda>" in text]


class Trap:
    """Records the pid of each process that unpickles it."""

    def __init__(self, folder):
        self.folder = str(folder)

    def __reduce__(self):
        return eval, (f"open({self.folder!r} + '/' + str(__import__('os').getpid()), 'w').close()",)


def test_only_the_worker_unpickles_a_callable(daemon, transport, tmp_path):
    with daemon.make(lambda trap: own.Arm(), trap=Trap(tmp_path), transport=transport) as env:
        env.reset(options={"trap": Trap(tmp_path)})
        assert os.listdir(tmp_path) == [str(daemon.admin.instance(env.instance_id)["pid"])]


def pickles_regardless(folder):
    """Makes its worker send a pickle, whatever the client asked for."""
    reduced = Trap(folder).__reduce__()

    class Insistent(gym.Wrapper):
        def reset(self, **arguments):
            objects.current.permission = objects.Permission(dump=True)
            return self.env.reset()[0], {"trap": type("Trap", (), {"__reduce__": lambda _: reduced})()}

    return Insistent


def test_a_client_never_unpickles_for_a_named_env(daemon, tmp_path):
    with (
        daemon.make(own.Arm) as whole,
        daemon.make("swing", wrappers=[pickles_regardless(tmp_path)], trust_daemon=True) as env,
    ):
        whole.reset()
        with pytest.raises(Malformed, match="only an env that was given as a callable"):
            env.reset()
    assert os.listdir(tmp_path) == []


@pytest.mark.filterwarnings("ignore:.*plain Discrete")
def test_another_users_daemon_gets_only_named_variables_and_is_not_unpickled_from(daemon, tmp_path, monkeypatch):
    monkeypatch.setattr(ownership, "os", types.SimpleNamespace(geteuid=lambda: os.geteuid() + 1))
    monkeypatch.setenv("API_KEY", SECRET)
    monkeypatch.setenv("NAMED", "yes")
    with pytest.warns(SimdWarning, match="plain Discrete"):
        env = daemon.make(own.Arm, send_variables=["NAMED"])
    with env:
        assert env.see(lambda: [os.environ.get(name) for name in ("API_KEY", "NAMED")]) == [None, "yes"]
        assert env.see(lambda: own.Phase.GRASP) == 2
    env = daemon.make(lambda: gym.make("CartPole-v1"), wrappers=[pickles_regardless(tmp_path)])
    with env, pytest.raises(Malformed, match="trusted daemon"):
        env.reset()
    assert os.listdir(tmp_path) == []
    with daemon.make(own.Arm, trust_daemon=True) as env:
        assert env.see(lambda: (own.Phase.GRASP, os.environ.get("API_KEY"))) == (own.Phase.GRASP, None)


def test_a_daemon_that_names_anothers_socket_is_not_the_users_own(daemon):
    status = daemon.http("GET", "/v1/status").json()
    for token, expected in ((daemon.token, True), ("another daemon's", False)):
        assert ownership.is_own(types.SimpleNamespace(token=token, request=lambda *_: status)) is expected


def test_a_pickle_is_refused_by_default(tmp_path):
    with objects.Gate(objects.Permission(dump=True)):
        encoded = encode(Trap(tmp_path))
    with pytest.raises(Malformed):
        decode(*encoded)
    assert os.listdir(tmp_path) == []


def test_saved_callables_load_only_with_consent(daemon, tmp_path):
    factories = [lambda trap=Trap(tmp_path), level=level: own.Arm(level) for level in range(2)]  # noqa: B008
    local = gym.vector.SyncVectorEnv(arms(2))
    with daemon.make_vec(factories, 2, on_crash="replay") as envs:
        assert_runs_alike(envs, local, steps=3)
        data = simd_client.save(envs)
    loaders = os.listdir(tmp_path)
    with pytest.raises(simd_client.ReplayFailed, match="allow_pickle=True"):
        simd_client.load(data, **daemon.keywords)
    assert os.listdir(tmp_path) == loaders
    with simd_client.load(data, allow_pickle=True, **daemon.keywords) as envs:
        for _ in range(4):
            assert_same(envs.step(np.zeros(2, int)), local.step(np.zeros(2, int)))
    file = tmp_path / "saved"
    file.write_bytes(data)
    refused = daemon.cli("replay", file, "--index=1")
    assert refused.returncode == 1 and "--allow-pickle" in refused.stderr
    for where in ([], ["--foreground"]):
        replayed = daemon.cli("replay", file, "--index=1", "--allow-pickle", *where)
        assert replayed.returncode == 0, replayed.stdout + replayed.stderr


def test_saved_wrappers_need_consent_and_saved_lists_of_data_do_not(daemon):
    with daemon.make("swing", wrappers=[gym.Wrapper], on_crash="replay") as env:
        env.reset()
        with pytest.raises(simd_client.ReplayFailed, match="allow_pickle=True"):
            simd_client.load(simd_client.save(env), **daemon.keywords)
    with daemon.make_vec(["swing", "Pendulum-v1"], 2, kwargs=[{}, {"g": 3.0}], on_crash="replay") as envs:
        envs.reset()
        with simd_client.load(simd_client.save(envs), **daemon.keywords) as loaded:
            assert loaded.get_attr("g") == (1.0, 3.0)


def test_a_scripts_classes_are_the_same_after_a_load_in_another_program(daemon, tmp_path):
    script = f"""
import enum, pathlib, gymnasium as gym, simd_client
file = pathlib.Path({str(tmp_path / "saved")!r})
class Move(enum.Enum):
    LEFT = 0
class Walk(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)
    def reset(self, seed=None, options=None):
        class Made(enum.Enum):
            THERE = 1
        return 0, {{"made": Made.THERE}}
    def step(self, action):
        return int(action is Move.LEFT), 0.0, False, False, {{"move": Move.LEFT}}
if file.exists():
    env = simd_client.load(file.read_bytes(), allow_pickle=True)
else:
    env = simd_client.make(Walk, on_crash="replay")
    assert env.reset()[1]["made"].name == "THERE"
seen, *_, info = env.step(Move.LEFT)
print(seen, info["move"] is Move.LEFT)
file.write_bytes(simd_client.save(env))
"""
    assert [daemon.python(script), daemon.python(script)] == ["1 True\n"] * 2
