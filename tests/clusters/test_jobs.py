"""What a batch system does to every process of a job."""

import signal
import time

import psutil
import pytest

from simd.host.event_loop import RunningClock
from tests.support.daemon import ENVS, TRANSPORTS, wait_until_gone
from tests.support.waiting import wait_until

PREEMPTED = f"""
import simd_client
sys.path.append({str(ENVS)!r})
import probes

class WithChildren(probes.Counter):
    def end_children(self):
        run = subprocess.Popen(["sleep", "99"])
        forked = multiprocessing.get_context("fork").Process(target=signal.pause)
        forked.start()
        while signal.SIGTERM in caught_by(forked.pid):
            time.sleep(0.01)
        forked.terminate(), run.terminate()
        forked.join(20)
        return forked.exitcode, run.wait(20)

def caught_by(pid):
    mask = int(open(f"/proc/{{pid}}/status").read().partition("SigCgt:")[2].split()[0], 16)
    return {{number for number in range(1, 65) if mask >> (number - 1) & 1}}

heard = []
for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT, signal.SIGHUP, signal.SIGXCPU):
    signal.signal(number, lambda number, _: heard.append(number))
envs = simd_client.make_vec([WithChildren, {{"factory": "probes:Counter", "template": False}}], on_crash="replay")
envs.reset(seed=0)
pids = [instance["pid"] for instance in simd_client.Admin().instances()]
for line in sys.stdin:
    print([envs.step([0, 0])[1].tolist() for _ in range(3)] and len(simd_client.save(envs)) > 0, len(heard), flush=True)
assert [instance["pid"] for instance in simd_client.Admin().instances()] == pids
with simd_client.make(WithChildren) as env:
    assert env.end_children() == (-signal.SIGTERM, -signal.SIGTERM)
"""
SUSPENDED = """
from concurrent.futures import ThreadPoolExecutor
import simd_client

class Slow(gymnasium.Wrapper):
    def step(self, marker):
        open(marker, "w").close()
        while os.path.exists(marker):
            time.sleep(0.01)
        return super().step(0)

def step(transport):
    return envs[transport].step(f"{os.environ['XDG_STATE_HOME']}/{transport}")[1]

make = lambda: Slow(gymnasium.make("CartPole-v1"))
envs = {name: simd_client.make(make, step_timeout="2s", transport=name) for name in ("local", "grpc")}
for env in envs.values():
    env.reset(seed=0)
with ThreadPoolExecutor() as pool:
    for _ in range(2):
        print(*pool.map(step, envs), flush=True)
        input()
    print(*pool.map(lambda transport: error_of(step, transport), envs))
"""


def job_of(program):
    trainer = psutil.Process(program.pid)
    return [trainer, *trainer.children(recursive=True)]


def say(program):
    program.stdin.write("\n")
    program.stdin.flush()


def test_a_private_daemon_and_its_workers_outlast_every_warning_that_their_job_gets(node):
    program = node.start(PREEMPTED)
    say(program)
    assert program.stdout.readline() == "True 0\n", program.communicate()
    job = job_of(program)
    warnings = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT, signal.SIGHUP, signal.SIGXCPU)
    for count, number in enumerate(warnings, start=1):
        for process in job:
            process.send_signal(number)
        say(program)
        assert program.stdout.readline() == f"True {count}\n", program.communicate()
    errors = program.communicate(timeout=60)[1]
    assert program.returncode == 0 and "Warning" not in errors and "most recent call" not in errors, errors
    wait_until_gone(job)


def test_time_in_which_the_job_was_stopped_counts_against_no_deadline(node):
    program = node.start(SUSPENDED)
    markers = [node.folder / name for name in TRANSPORTS]
    for order in (1, -1):
        wait_until(lambda: all(marker.exists() for marker in markers), 60)
        job = job_of(program)
        for process in job:
            process.suspend()
        time.sleep(2.5)  # The stop itself, which is longer than the deadline.
        for process in job[::order]:
            process.resume()
        time.sleep(0.3)  # For the daemon to look at the deadline while the step is still under way.
        for marker in markers:
            marker.unlink()
        assert program.stdout.readline() == "1.0 1.0\n", program.communicate()
        say(program)
    assert program.communicate(timeout=60)[0].count("SimulatorTimeout") == 2


@pytest.mark.parametrize(("since", "stopped"), [(1.0, 7.0), (3.5, 5.0), (8.0, 1.0), (9.1, 0.0)])
def test_the_clock_knows_how_much_of_a_span_was_stopped(since, stopped):
    clock = RunningClock()
    for seconds in (1.0, 1.5, 5.5, 6.0, 9.0, 9.25):
        clock.read(int(seconds * 1e9))
    assert clock.stopped_since(int(since * 1e9)) == stopped * 1e9
