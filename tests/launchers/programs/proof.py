"""The real Gazebo, only ever in private networks. `make proof` runs these; `make test` does not collect them."""

import signal
import warnings

import numpy as np
import pytest

import simd_client
from examples.gazebo.train import pointer, train
from tests.support.daemon import ENVS, ROOT
from tests.support.equality import assert_same
from tests.support.netns import needs_private_networks

GAZEBO = ROOT / ".venvs/gazebo"
TABLE = pointer(GAZEBO)

pytestmark = [
    needs_private_networks,
    pytest.mark.skipif(not GAZEBO.exists(), reason="neither micromamba nor conda was on PATH"),
    pytest.mark.timeout(900),
]


def server_of(daemon, instance_id):
    own = (process for process in daemon.processes() if process.environ().get("SIMD_INSTANCE_ID") == instance_id)
    return max(
        (process for process in own if "gz" in " ".join(process.cmdline())), key=lambda one: one.memory_info().rss
    )


def test_four_at_once_do_not_see_each_other_and_each_fault_spares_the_rest(daemon):
    speeds = np.array([[-1], [-0.5], [0.5], [1]], np.float32)
    tables = [
        TABLE,
        TABLE,
        {**TABLE, "memory_limit": "1GB", "wrappers": "hoarding:Hoarder", "path": [TABLE["path"], ENVS]},
        TABLE,
    ]
    with daemon.make_vec(tables, 4, step_timeout=5) as envs:
        envs.reset(seed=0)
        began = np.array(envs.call("clock_ms"))
        angles = [envs.step(speeds)[0][:, 0] for _ in range(5)][-1]
        assert np.allclose(angles, speeds[:, 0]) and (np.array(envs.call("clock_ms")) - began).tolist() == [250] * 4
        assert len({frame.tobytes() for frame in envs.render()}) == 4
        faults = [
            (lambda: server_of(daemon, envs.instance_ids[0]).kill(), simd_client.SimulatorCrashed, "lost gz"),
            (
                lambda: server_of(daemon, envs.instance_ids[1]).send_signal(signal.SIGSTOP),
                simd_client.SimulatorTimeout,
                "",
            ),
            (lambda: envs.set_attr("megabytes", [0, 0, 1000, 0]), simd_client.MemoryLimitExceeded, "memory_limit"),
        ]
        survivor = daemon.admin.instance(envs.instance_ids[3])["pid"]
        for index, (cause, kind, words) in enumerate(faults):
            cause()
            with pytest.raises(kind, match=words or None) as raised:
                for _ in range(2000):
                    envs.step(speeds * 0)
            assert raised.value.indices == [index]
        assert daemon.admin.instance(envs.instance_ids[3])["pid"] == survivor
    daemon.assert_unused()


def test_a_kill_is_replayed_with_the_same_data_and_frames(daemon):
    def play(env, midway=lambda: None):
        env.action_space.seed(0)
        results = [env.reset(seed=0), *(env.step(env.action_space.sample()) for _ in range(30)), env.reset()]
        results += [env.step(env.action_space.sample()) for _ in range(15)]
        midway()
        return results + [(env.step(env.action_space.sample()), env.render()) for _ in range(10)]

    with daemon.make(TABLE) as unharmed, daemon.make(TABLE, on_crash="replay") as env:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert_same(play(env, server_of(daemon, env.instance_id).kill), play(unharmed))
        (warning,) = caught
        print(warning.message)
        assert "lost gz" in str(warning.message) and "replayed" in str(warning.message)


def test_ppo_learns_in_a_short_run(daemon):
    before, after = train(TABLE, 4800, **daemon.keywords)
    print(f"The mean return went from {before:.1f} to {after:.1f}")
    assert after > before / 2
