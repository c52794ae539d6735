"""The drop-in classes and `simd run`, with the classes that they replace as oracles."""

import contextlib
import copy
import functools
import inspect
import json
import multiprocessing
import signal
import subprocess
import sys
import types

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError, ResetNeeded
from stable_baselines3.common import env_util, vec_env
from stable_baselines3.common.monitor import Monitor, load_results

import simd_client
from simd_client import sb3
from tests.support.daemon import SIMD
from tests.support.equality import assert_same
from tests.support.waiting import wait_until

CONFIG = {"defaults": {"gl": "none"}}


def define():
    """Classes that no worker can import."""

    class Walk(gym.Env):
        """As envs for SB3 often are: no `options`, whole rewards, and observations wider than their space."""

        def __init__(self, length=3):
            self.observation_space = gym.spaces.Box(0, length, (1,), np.float32)
            self.action_space, self.length = gym.spaces.Discrete(2), length
            self.body = types.SimpleNamespace(mass=np.ones(2))

        def reset(self, seed=None):
            super().reset(seed=seed)
            self.steps = 0
            return self.np_random.random(1), {"seed": seed}

        def step(self, action):
            self.steps += 1
            return self.np_random.random(1), int(action), self.steps == self.length, False, {"steps": self.steps}

    class Gated(gym.Wrapper):
        """Each step leaves a file in the folder, and then waits for one named `open`."""

        def __init__(self, folder):
            super().__init__(gym.make("CartPole-v1"))
            self.folder = folder

        def hold(self):
            import os
            import time

            (self.folder / str(os.getpid())).touch()
            while not (self.folder / "open").exists():
                time.sleep(0.01)
            return "through"

        def step(self, action):
            self.hold()
            return super().step(action)

    return Walk, Gated


Walk, Gated = define()
POLES = [functools.partial(gym.make, "CartPole-v1", max_episode_steps=limit) for limit in (3, 5, 7)]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [(simd_client.AsyncVectorEnv, gym.vector.AsyncVectorEnv), (sb3.SubprocVecEnv, vec_env.SubprocVecEnv)],
)
def test_the_signatures_are_the_originals(ours, theirs):
    def parameters(function):
        found = inspect.signature(function).parameters.values()
        return [(p.name, p.default) for p in found if p.kind is not p.VAR_KEYWORD]

    methods = [name for name, member in vars(theirs).items() if inspect.isfunction(member) and name[0] != "_"]
    for name in ["__init__", *methods]:
        assert getattr(ours, name) is not getattr(theirs, name), name
        assert parameters(getattr(ours, name)) == parameters(getattr(theirs, name)), name
    assert parameters(sb3.make_vec_env)[1:] == parameters(env_util.make_vec_env)[1:]


def sorted_keys(value):
    """Gymnasium's two classes order `final_obs` and `final_info` differently."""
    if isinstance(value, dict):
        return dict(sorted(value.items()))
    return list(map(sorted_keys, value)) if isinstance(value, (list, tuple)) else value


@pytest.mark.parametrize(("mode", "most"), [("NextStep", None), ("SameStep", 2), ("Disabled", None)])
def test_async_vector_env_gives_what_gymnasiums_does(daemon, transport, mode, most):
    def record(envs):
        envs.reset_async(seed=1)
        found = [envs.reset_wait(timeout=60), envs.metadata, envs.action_space, envs.observation_space]
        envs.set_attr("gravity", [1.0, 2.0, 3.0])
        for _ in range(8):
            envs.step_async(np.array([0, 1, 0]))
            found.append(envs.step_wait())
        found.append(envs.reset(seed=[4, None, 5], options={"reset_mask": np.array([True, False, True])}))
        envs.call_async("get_wrapper_attr", "gravity")
        found += [envs.call_wait(), envs.get_attr("spec"), envs.np_random_seed, repr(envs)]
        envs.close()
        return sorted_keys(found)

    arguments = {"autoreset_mode": mode, "max_concurrency": most}
    ours = simd_client.AsyncVectorEnv(POLES, **arguments, transport=transport, **daemon.keywords)
    assert isinstance(ours, gym.vector.AsyncVectorEnv) and type(copy.deepcopy(ours)) is type(ours)
    assert_same(record(ours), record(gym.vector.AsyncVectorEnv(POLES, **arguments)))


@pytest.mark.filterwarnings("ignore:.*close")
@pytest.mark.parametrize("served", [True, False])
def test_calls_out_of_turn_and_timeouts_raise_as_gymnasiums_do(daemon, tmp_path, served):
    kind = functools.partial(simd_client.AsyncVectorEnv, **daemon.keywords) if served else gym.vector.AsyncVectorEnv
    for bad in ({"observation_mode": "some"}, {"max_concurrency": 0}, {"context": "x"}, {"worker": lambda: None}):
        with pytest.raises(ValueError):
            kind(POLES, **bad)
    with pytest.raises(RuntimeError):
        kind([POLES[0], lambda: gym.make("Acrobot-v1")], shared_memory=False)
    envs = kind([lambda: Gated(tmp_path)])
    for name in ("reset", "step", "call"):
        with pytest.raises(NoAsyncCallError) as caught:
            getattr(envs, f"{name}_wait")()
        assert caught.value.name == name
    envs.reset()
    envs.step_async([0])
    for call in (envs.reset, envs.render, lambda: envs.step([0]), lambda: envs.set_attr("a", 1)):
        with pytest.raises(AlreadyPendingCallError) as caught:
            call()
        assert caught.value.name == "step"
    with pytest.raises(multiprocessing.TimeoutError):
        envs.step_wait(timeout=0.05)
    envs.close(terminate=True)
    wait_until(lambda: not daemon.admin.instances())
    with pytest.raises(ClosedEnvironmentError):
        envs.reset()


def test_no_late_result_is_taken_for_the_next_calls(daemon, transport, tmp_path):
    with simd_client.AsyncVectorEnv([lambda: Gated(tmp_path)], transport=transport, **daemon.keywords) as envs:
        first = envs.reset(seed=0)
        envs.call_async("hold")
        with pytest.raises(multiprocessing.TimeoutError):
            envs.call_wait(0)
        envs.step_async([0])
        with pytest.raises(multiprocessing.TimeoutError):
            envs.step_wait(0.05)
        (tmp_path / "open").touch()
        with pytest.raises(ResetNeeded):
            envs.step([0])
        assert_same(envs.reset(seed=0), first)
        assert envs.call("hold") == ("through",)


def test_max_concurrency_bounds_the_envs_that_step_at_once(daemon, tmp_path):
    with simd_client.AsyncVectorEnv([lambda: Gated(tmp_path)] * 3, max_concurrency=2, **daemon.keywords) as envs:
        envs.reset()
        envs.step_async([0, 0, 0])
        wait_until(lambda: len(list(tmp_path.iterdir())) >= 2)
        with pytest.raises(multiprocessing.TimeoutError):
            envs.step_wait(0.2)
        assert len(list(tmp_path.iterdir())) == 2
        (tmp_path / "open").touch()


def rollout(venv, steps=8):
    with contextlib.closing(venv):
        found = [venv.reset(), copy.copy(venv.reset_infos), venv.metadata, venv.env_is_wrapped(Monitor)]
        for _ in range(steps):
            result = venv.step(np.ones(venv.num_envs, int))
            for info in result[3]:
                info.get("episode", {}).pop("t", None)
            found += [result, copy.copy(venv.reset_infos)]
    return found


@pytest.mark.parametrize("factories", [POLES[:2], [Walk, lambda: Walk(4)]])
def test_subproc_vec_env_gives_what_sb3s_does(daemon, transport, factories):
    def record(venv):
        venv.seed(5)
        venv.set_attr("mark", 3, indices=1)
        found = [venv.get_attr("mark", [1]), venv.has_attr("mark"), venv.env_is_wrapped(gym.Wrapper), venv.waiting]
        found += [venv.env_method("get_wrapper_attr", "spec"), venv.render_mode, venv.closed]
        if venv.has_attr("body"):
            found += [type(body := venv.get_attr("body", 0)[0]), body.mass.flags.writeable]
        with pytest.warns(UserWarning, match="rgb_array"):
            found.append(venv.get_images())
        return [*found, rollout(venv), venv.closed]

    ours = sb3.SubprocVecEnv(factories, "fork", transport=transport, **daemon.keywords)
    assert isinstance(ours, vec_env.SubprocVecEnv)
    assert_same(record(ours), record(vec_env.SubprocVecEnv(factories, "fork")))


@pytest.mark.parametrize(
    "arguments",
    [
        {"env_id": Walk, "env_kwargs": {"length": 2}, "start_index": 3},
        {"env_id": Walk, "vec_env_cls": vec_env.SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}},
        {"env_id": POLES[0], "vec_env_cls": type("Own", (vec_env.DummyVecEnv,), {})},
        {
            "env_id": "CartPole-v1",
            "n_envs": 1,
            "env_kwargs": {"max_episode_steps": 3},
            "wrapper_class": gym.wrappers.ClipReward,
            "wrapper_kwargs": {"max_reward": 0.5},
            "monitor_kwargs": {"allow_early_resets": False},
        },
    ],
)
def test_make_vec_env_takes_sb3s_arguments(daemon, tmp_path, arguments):
    def record(make, folder):
        venv = make(**{"n_envs": 2, "seed": 1, "monitor_dir": str(folder), **arguments})
        found = [[venv.action_space.sample() for _ in range(9)], rollout(venv)]
        table = load_results(str(folder))
        return [*found, sorted(path.name for path in folder.iterdir()), sorted(zip(table.r, table.l))]

    ours = record(functools.partial(sb3.make_vec_env, **daemon.keywords), tmp_path / "ours")
    assert_same(ours, record(env_util.make_vec_env, tmp_path / "theirs"))


def test_an_envs_own_monitor_is_not_doubled(daemon, tmp_path):
    def build(length):
        return gym.wrappers.ClipReward(Monitor(gym.make("CartPole-v1", max_episode_steps=length)), max_reward=0.5)

    venv = sb3.make_vec_env(build, 1, 0, 0, tmp_path, None, {"length": 3}, **daemon.keywords)
    assert rollout(venv, 3)[-2][3][0]["episode"] == {"r": 3.0, "l": 3}
    assert list(load_results(str(tmp_path)).r) == [3.0]


def test_a_saved_drop_in_comes_back_as_its_own_kind(daemon):
    for kind in (sb3.SubprocVecEnv, simd_client.AsyncVectorEnv):
        with contextlib.closing(kind([Walk], on_crash="replay", **daemon.keywords)) as envs:
            envs.reset()
            with contextlib.closing(
                simd_client.load(simd_client.save(envs), allow_pickle=True, **daemon.keywords)
            ) as twin:
                assert type(twin) is kind
                assert_same(twin.step(np.ones(1, int)), envs.step(np.ones(1, int)))


SCRIPT = """
import json, os, sys
early = sorted({"gymnasium", "numpy", "simd_client", "typer"} & set(sys.modules))
import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

class Mine(gym.Wrapper):
    def pid(self):
        return os.getpid()

held = Mine(gym.make("CartPole-v1"))
made = [kind([lambda: Mine(gym.make("CartPole-v1"))]) for kind in (AsyncVectorEnv, SyncVectorEnv)]
made.append(SyncVectorEnv([lambda: held]))
same = [early, sys.argv, sys.path[0], __name__, __file__, os.environ.get("SIMD_REGISTER"), "torch" in sys.modules]
same += [[envs.reset(seed=0)[0].tolist() for envs in made], isinstance(made[0], AsyncVectorEnv)]
same.append(made[1].envs[0].unwrapped.tau)
print(json.dumps([same, [getattr(envs, "simd_transport", None) for envs in made]]))
sys.exit(7)
"""


@pytest.mark.parametrize(
    ("flags", "program", "transports"),
    [
        (["--transport", "grpc", "--step-timeout=30s"], ["train.py"], ["grpc", None, None]),
        (["--sync"], ["-m", "train"], ["local", "local", None]),
    ],
)
def test_simd_run_serves_an_unchanged_script(daemon, tmp_path, flags, program, transports):
    (tmp_path / "train.py").write_text(SCRIPT)
    program, environ = [*program, "--sync", "--", "-m", "--help"], {**daemon.client_environ, "SIMD_REGISTER": "1"}
    plain = subprocess.run([sys.executable, *program], cwd=tmp_path, env=environ, capture_output=True, timeout=120)
    served = daemon.cli("run", *flags, *program, cwd=tmp_path, env=environ)
    assert (served.returncode, plain.returncode) == (7, 7), served.stderr
    assert json.loads(served.stdout) == [json.loads(plain.stdout)[0], transports]


def test_simd_run_serves_sb3_and_leaves_the_script_its_signals(daemon, tmp_path):
    (tmp_path / "train.py").write_text(
        "import gymnasium, signal, sys\n"
        "from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv\n"
        "made = [kind([lambda: gymnasium.make('CartPole-v1')]) for kind in (SubprocVecEnv, DummyVecEnv)]\n"
        "signal.signal(signal.SIGUSR1, lambda *_: sys.exit(9))\n"
        "print([len(venv.instance_ids) for venv in made], flush=True)\n"
        "sys.stdin.read()\n"
    )
    command = [*SIMD, "run", "--sync", str(tmp_path / "train.py")]
    with subprocess.Popen(command, env=daemon.client_environ, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as run:
        assert run.stdout.readline() == b"[1, 1]\n"
        assert len(daemon.admin.instances()) == 2
        run.send_signal(signal.SIGUSR1)
        assert run.wait(60) == 9


@pytest.mark.parametrize(
    ("arguments", "text"),
    [(["--memory", "much", "x.py"], "memory: "), (["--nope", "1", "x.py"], "--nope"), (["missing.py"], "missing.py")],
)
def test_simd_run_names_bad_input(daemon, arguments, text):
    result = daemon.cli("run", *arguments)
    assert result.returncode and text in result.stderr and "Traceback" not in result.stderr
