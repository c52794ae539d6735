"""Workers and clients in other people's virtualenvs."""

import shutil

import numpy as np
import pytest

from tests.support.daemon import ENVS, ROOT, venv_python
from tests.support.equality import assert_same

OLD, GYM, FETCH = (str(ROOT / ".venvs" / name / "bin/python") for name in ("old", "gym", "fetch"))
CONFIG = {
    "envs": {
        "fetch": {"simulator": "mujoco", "python": FETCH, "id": "gymnasium_robotics:FetchPush-v4"},
        "old": {"python": OLD, "id": "Pendulum-v1"},
        "style-26": {"python": GYM, "id": "CartPole-v1"},
        "style-21": {"python": GYM, "id": "legacy:Style21-v0", "path": str(ENVS)},
        "style-21-pixels": {"python": GYM, "factory": "legacy:Style21", "path": str(ENVS), "pixels": True},
    }
}


def test_fetch_runs_on_an_older_mujoco_beside_the_newest(daemon):
    local = daemon.python(
        """
import gymnasium, gymnasium_robotics, mujoco, numpy
assert mujoco.__version__ == "3.11.0"
env = gymnasium.make("FetchPush-v4")
env.reset(seed=0)
print(env.step(numpy.ones(4))[0]["observation"].tobytes().hex())
""",
        venv_python("fetch"),
    )
    with daemon.make("fetch", render_mode="rgb_array", width=48, height=48) as env, daemon.make("Reacher-v5") as new:
        env.reset(seed=0)
        observation, reward, *_ = env.step(np.ones(4))
        assert observation["observation"].tobytes().hex() == local.split()[-1] and type(reward) is np.float32
        assert env.render().mean() > 10 and new.reset()[0].shape == (10,)


# Pendulum's own arithmetic differs between NumPy 1 and 2.
@pytest.mark.parametrize(("name", "twin"), [("old", "Pendulum-v1"), ("MountainCar-v0", "MountainCar-v0")])
def test_a_client_on_python_38_with_numpy_1_and_gymnasium_029(daemon, transport, name, twin):
    code = f"""
import sys, google.protobuf, gymnasium, numpy, simd_client
from gymnasium.utils.env_checker import check_env, data_equivalence
assert (sys.version_info[:2], numpy.__version__[0], gymnasium.__version__) == ((3, 8), "1", "0.29.1")
assert google.protobuf.__version__.startswith("3.20")
remote, local = simd_client.make({name!r}, transport={transport!r}), gymnasium.make({twin!r})
assert remote.observation_space == local.observation_space
assert data_equivalence(remote.reset(seed=0), local.reset(seed=0))
for _ in range(200):
    action = local.action_space.sample()
    assert data_equivalence(remote.step(action), local.step(action))
check_env(remote, skip_render_check=True)
longer = remote.spec.make(max_episode_steps=300)
longer.reset()
assert [longer.step(action)[3] for _ in range(300)] == [False] * 299 + [True]
assert gymnasium.make("simd_client:simd/CartPole-v1").reset()[0].shape == (4,)
"""
    daemon.python(code, venv_python("old"), PYTHONPATH=str(ROOT / "clients"), SIMD_REGISTER="1")


def test_a_gym_026_env_is_adapted(daemon):
    with daemon.make("style-26") as old, daemon.make("CartPole-v1") as new:
        assert old.action_space == new.action_space and old.spec.max_episode_steps == 500
        assert_same(*([env.reset(seed=0), env.step(0), env.step(1)] for env in (old, new)))


def test_a_gym_021_env_is_adapted(daemon):
    with daemon.make("style-21", render_mode="rgb_array") as env:
        assert_same(env.reset(seed=4), (np.random.RandomState(4).rand(1), {}))
        env.gravity = 1.6
        assert [env.step(action)[1:4] for action in (1, 0, 0)] == [
            (1.6, True, False),
            (1.6, False, False),
            (1.6, False, True),
        ]
        assert env.render().shape == (8, 8, 3) and env.metadata["render_fps"] == 5


def test_an_old_id_that_declares_no_spaces_takes_those_of_its_table(daemon, tmp_path):
    (tmp_path / "spaceless.py").write_text(
        """
import gym

class Spaceless(gym.Env):
    def reset(self): return 1
    def step(self, action): return action, 0.0, False, {}

gym.register("Spaceless-v0", entry_point=Spaceless)
"""
    )
    spaces = {"observation_space": {"n": 4}, "action_space": {"n": 3}}
    with daemon.make({"python": GYM, "id": "spaceless:Spaceless-v0", "path": str(tmp_path), **spaces}) as env:
        assert (env.observation_space.n, env.action_space.n, env.reset()[0], env.step(2)[0]) == (4, 3, 1, 2)


def test_old_envs_can_have_pixel_observations(daemon):
    with daemon.make("style-21-pixels") as env:
        assert env.observation_space.contains(env.reset(seed=0)[0]) and env.step(0)[0].mean() == 7


def test_workers_load_none_of_the_daemons_libraries(daemon):
    code = "import sys, simd.worker.bootstrap.template, simd.simulators.gym.adapter; print(*sys.modules)"
    assert not {"grpc", "fastapi", "pydantic", "psutil"} & set(daemon.python(code).split())


def test_an_upgrade_of_simd_does_not_change_a_running_daemons_workers(start_daemon, tmp_path):
    site = tmp_path / "site"
    for package in (ROOT / "simd", ROOT / "clients/simd_client"):
        shutil.copytree(package, site / package.name)
    daemon = start_daemon({"defaults": {"template": False, "gl": "none"}}, environ={"PYTHONPATH": str(site)})
    for file in (*site.glob("simd/worker/**/*.py"), *site.glob("simd_client/**/*.py")):
        file.write_text("raise SystemExit('the next release')")
    with daemon.make("CartPole-v1") as env:
        assert env.reset()[0].shape == (4,)
