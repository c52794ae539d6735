"""RAM is measured, admitted and bounded."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gymnasium
import numpy as np
import psutil
import pytest
from misbehaving import END, FINE, HOG, MB, SLOW

import simd_client
from simd.host.cgroups import read_memory
from simd.supervision.policy import eviction_rank
from tests.support.equality import assert_same
from tests.support.mounts import in_own_mounts
from tests.support.waiting import wait_until

ENV = "misbehaving:Misbehaving-v0"
CONFIG = {
    "resources": {"memory": "1GB", "max_starting": 2},
    "envs": {"declared": {"id": ENV, "memory": "300MB"}, "capped": {"id": ENV, "memory_limit": "200MB"}},
}


def test_the_whole_tree_is_measured_with_shared_pages_once(daemon):
    with daemon.make(ENV, leak=True) as env:
        before = daemon.admin.instance(env.instance_id)["ram_bytes"]
        for _ in range(5):
            env.reset()
        wait_until(lambda: daemon.admin.instance(env.instance_id)["ram_bytes"] > before + 95 * MB)
        instance, tree = daemon.admin.instance(env.instance_id), daemon.tree(env.instance_id)
        assert instance["ram_bytes"] < sum(process.memory_info().rss for process in tree) - 20 * MB
        assert instance["peak_ram_bytes"] >= instance["ram_bytes"]
        assert Path(f"/proc/{instance['pid']}/oom_score_adj").read_text() == "1000\n"


def test_cpu_and_steps_per_second_are_measured_and_kept_for_a_while(daemon):
    with daemon.make(ENV) as env:
        env.reset()

        def busy_point():
            for _ in range(500):
                env.step(FINE)
            history = daemon.http("GET", f"/v1/instances/{env.instance_id}?history=true").json()["history"]
            return any(point["steps_per_second"] and point["cpu_percent"] for point in history)

        wait_until(busy_point)


def test_of_ten_requests_at_once_exactly_those_that_fit_start(daemon):
    def attempt(_):
        try:
            return daemon.make("declared")
        except simd_client.NoCapacity as error:
            return str(error)

    with ThreadPoolExecutor(10) as pool:
        outcomes = list(pool.map(attempt, range(10)))
    envs = [outcome for outcome in outcomes if not isinstance(outcome, str)]
    assert len(envs) == 3 and all(env.reset()[0][0] == 0 for env in envs)
    for refusal in set(outcomes) - set(envs):
        assert "needs 300 MB of RAM, and 100 MB is free" in refusal and "900 MB by 3 x declared" in refusal


def test_a_request_is_all_or_none_and_can_wait_for_room(daemon):
    first = daemon.make_vec("declared", 2)
    with pytest.raises(simd_client.NoCapacity, match="600 MB"):
        daemon.make_vec("declared", 2)
    with pytest.raises(simd_client.NoCapacity, match="would not fit on an empty host"):
        daemon.make_vec("declared", 4, wait="1h")
    assert len(daemon.admin.instances()) == 2
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(daemon.make_vec, "declared", 2, wait=60)
        first.close()
        assert len(waiting.result().instance_ids) == 2


def test_an_env_never_seen_starts_one_instance_to_learn_its_size(daemon):
    before = len(daemon.admin.instances(all=True))
    with pytest.raises(simd_client.NoCapacity, match=r"5 x 2\d\d MB"):
        daemon.make_vec(ENV, 5, hold_mb=200)
    assert (len(daemon.admin.instances(all=True)), daemon.admin.instances()) == (before + 1, [])
    assert all(i["reserved_ram_bytes"] > 200 * MB for i in daemon.admin.spawn(ENV, 3, hold_mb=200))


def test_a_crowd_does_not_inflate_what_each_is_thought_to_need(start_daemon):
    daemon = start_daemon()
    (first,) = daemon.admin.spawn("CartPole-v1")
    daemon.admin.spawn("CartPole-v1", 60)
    assert daemon.admin.instance(first["id"])["reserved_ram_bytes"] < 1.25 * first["reserved_ram_bytes"]


def test_simultaneous_starts_are_capped(daemon):
    with ThreadPoolExecutor(1) as pool:
        spawning, seen = pool.submit(daemon.admin.spawn, ENV, 4, on_start=SLOW, memory="50MB"), []
        wait_until(lambda: seen.append(daemon.admin.status()["instances"]) or spawning.done(), 60)
    assert max(states.get("starting", 0) for states in seen) == 2 and len(spawning.result()) == 4


def test_a_grandchilds_leak_is_mended_between_episodes_and_changes_no_data(daemon, transport):
    def run(env):
        with env:
            env.unwrapped.gain = 3.0
            starts = [(env.reset(seed=None if episode else 1), env.step(FINE), env.step(END)) for episode in range(100)]
        notes = [reset[1].pop("simd", None) for reset, *_ in starts]
        return starts, list(filter(None, notes))

    env = daemon.make(ENV, leak=True, recycle_above="300MB", transport=transport)
    record, notes = run(env)
    assert_same(record, run(gymnasium.make(ENV))[0])
    assert 5 <= len(notes) <= 9 and {note["reason"] for note in notes} == {"recycled"}
    assert daemon.admin.instance(env.instance_id)["generation"] == len(notes) + 1


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_recycling_after_a_number_of_episodes_is_seamless_in_a_vector_env(daemon, transport, mode):
    def run(envs):
        envs.reset(seed=0)
        return [envs.step(np.zeros(2, int))[:4] for _ in range(30)]

    local = gymnasium.make_vec("probes:Counter-v0", 2, "sync", {"autoreset_mode": mode})
    with daemon.make_vec(
        "probes:Counter-v0", 2, recycle_after_episodes=2, autoreset_mode=mode, transport=transport
    ) as envs:
        assert_same(run(envs), run(local))
    assert daemon.admin.instance(envs.instance_ids[0])["generation"] >= 3


def test_an_instance_over_its_limit_is_killed_and_no_client_can_raise_the_limit(daemon, transport):
    with pytest.warns(simd_client.SimdWarning, match="loosen"):
        env = daemon.make("capped", memory_limit="5GB", transport=transport)
    with env:
        env.reset()
        with pytest.raises(simd_client.MemoryLimitExceeded, match="over its memory_limit of 200 MB"):
            env.step(HOG)
        assert env.reset()[0][0] == 0
    with daemon.make("capped", memory_limit="100MB") as env:
        assert daemon.admin.instance(env.instance_id)["memory_limit_bytes"] == 100 * MB


def test_a_host_that_runs_short_sheds_the_instance_furthest_over_its_reservation(start_daemon, tmp_path):
    meminfo = tmp_path / "meminfo"

    def set_available(kilobytes):
        fields = {"MemTotal": 16_000_000, "MemFree": kilobytes, "MemAvailable": kilobytes}
        fields |= dict.fromkeys(["Buffers", "Cached", "Shmem", "Active", "Inactive"], 0)
        with open(meminfo, "r+" if meminfo.exists() else "w") as file:
            file.write("".join(f"{name}: {value:12} kB\n" for name, value in fields.items()))

    set_available(8_000_000)
    daemon = start_daemon(prefix=in_own_mounts(f"mount --bind {meminfo} /proc/meminfo"))
    with daemon.make(ENV, hold_mb=100, memory="50MB") as greedy, daemon.make(ENV, memory="500MB") as modest:
        greedy.reset()
        set_available(100_000)
        wait_until(lambda: daemon.admin.instance(greedy.instance_id)["last_exit"])
        first, second = (daemon.admin.instance(env.instance_id)["last_exit"] for env in (greedy, modest))
        set_available(8_000_000)
        assert second is None or second["time"] > first["time"]
        with pytest.raises(simd_client.MemoryLimitExceeded, match=r"host had only 102 MB.*min_free"):
            greedy.step(FINE)
        assert greedy.reset()[0][0] == 0


def test_if_none_is_over_its_reservation_the_newest_is_shed():
    assert max([(90, 100, 1), (10, 100, 3), (50, 50, 2)], key=lambda one: eviction_rank(*one)) == (10, 100, 3)


@pytest.mark.parametrize(
    ("line", "folder", "files"),
    [
        ("0::/", "", ("memory.max", "memory.current", "inactive_file")),
        ("0::/lab.slice/simd.service", "lab.slice", ("memory.max", "memory.current", "inactive_file")),
        ("4:memory:/docker/abc", "memory", ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")),
    ],
)
def test_host_totals_respect_a_containers_limit(tmp_path, line, folder, files):
    cgroup = tmp_path / "sys/fs/cgroup" / folder
    for path, text in {
        tmp_path / "proc/self/cgroup": line,
        cgroup / files[0]: str(200 * MB),
        cgroup / files[1]: str(150 * MB),
        cgroup / "memory.stat": f"{files[2]} {20 * MB}",
    }.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
    assert read_memory(tmp_path) == (200 * MB, 70 * MB)
    (cgroup / files[0]).write_text("max\n")
    assert read_memory(tmp_path).total == psutil.virtual_memory().total
