"""A batch of MJX's, served by simd, against the same one in this process."""

import os
import signal
import sys
import warnings
from importlib.metadata import version
from pathlib import Path

import numpy as np
from gymnasium import spaces

from benchmarks.measuring import rate
from tests.support.waiting import wait_until

_ROOT = str(Path(__file__).parents[2])
TABLE = {"factory": "tests.gpu.mjx:Pendulums", "batched": True, "path": _ROOT, "autoreset_mode": "same_step"}
_LIMIT = 25
_MODEL = """<mujoco><option><flag contact="disable"/></option><worldbody><body>
<joint name="hinge" axis="0 1 0" damping="0.05"/><geom type="capsule" size="0.02" fromto="0 0 0 0 0 0.5"/>
</body></worldbody><actuator><motor joint="hinge"/></actuator></mujoco>"""


class Pendulums:
    single_observation_space, single_action_space = spaces.Box(-np.inf, np.inf, (2,)), spaces.Box(-1, 1, (1,))

    def __init__(self, num_envs):
        import jax
        import mujoco
        from jax import numpy as jnp
        from mujoco import mjx

        source = mujoco.MjModel.from_xml_string(_MODEL)
        model, blank = mjx.put_model(source, impl="jax"), mjx.make_data(source, impl="jax")

        def step(state, action):
            data = mjx.step(model, blank.replace(qpos=state[:1], qvel=state[1:], ctrl=action))
            return jnp.concatenate([data.qpos, data.qvel]), jnp.cos(data.qpos[0])

        self.num_envs, self.platform, self._put = num_envs, jax.default_backend(), jnp.asarray
        self._step, self._generator = jax.jit(jax.vmap(step)), np.random.default_rng(0)

    def reset(self, seed=None):
        self._generator = self._generator if seed is None else np.random.default_rng(seed)
        self._time, self._states = 0, self._put(self._generator.uniform(-1, 1, (self.num_envs, 2)).astype(np.float32))
        return self._states, {}

    def step(self, actions):
        self._states, rewards = self._step(self._states, actions)
        self._time, infos = self._time + 1, {}
        truncated = np.full(self.num_envs, self._time == _LIMIT)
        if truncated[0]:
            infos = {"final_obs": self._states}
            self.reset()
        return self._states, rewards, truncated & False, truncated, infos


def batch(make_vec, admin, card, seconds, count=4096):
    actions = np.random.default_rng(0).uniform(-1, 1, (2 * _LIMIT + 5, count, 1)).astype(np.float32)

    def run(envs):
        return [np.asarray(envs.reset(seed=1)[0]), *(np.asarray(envs.step(one)[0]) for one in actions)]

    with make_vec({**TABLE, "python": sys.executable}, count, on_crash="truncate") as envs:
        served, (platform, *_), vram = run(envs), envs.get_attr("platform"), "no card"
        if card:
            assert platform == "gpu", f"JAX runs on the {platform}"
            instance = wait_until(lambda: _measured(admin.instance(envs.instance_ids[0])))
            used = instance["vram_bytes"]
            assert (used or 0) < card.total / 4, f"the worker took {used / card.total:.0%} of the card"
            vram = f"{used / 2**20:.0f} MiB of VRAM" if used else f"VRAM unknown ({instance['vram_unknown_reason']})"
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Only now, or the worker might have it from here.
        local = Pendulums(count)
        difference = np.abs(np.subtract(served, run(local))).max()
        assert difference < 1e-4, f"the observations differ by up to {difference}"
        theirs, ours = (rate(lambda e=e: len(np.asarray(e.step(actions[0])[0])), seconds) for e in (local, envs))
        last = envs.reset(seed=2)[0]
        os.kill(admin.instance(envs.instance_ids[0])["pid"], signal.SIGKILL)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            *_, truncated, infos = envs.step(actions[0])
        assert truncated.all() and np.array_equal(infos["final_obs"], last) and not envs.step(actions[0])[3].any()
    return (
        f"{count:,} pendulums, jax {version('jax')} on the {platform}, {vram}. They differ from local ones by "
        f"{difference:g}, outlive a kill, and take {ours:,.0f} steps a second, {ours / theirs:.2f} of their speed"
    )


def _measured(instance):
    return (instance["vram_bytes"] or instance["vram_unknown_reason"]) and instance
