"""Programs that name no daemon."""

import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import simd_client
from simd_client.wire import job_signals
from tests.support.daemon import ROOT, venv_python, wait_until_gone
from tests.support.waiting import wait_until


def test_one_daemon_serves_a_program_its_forks_and_its_children(node):
    code = """
def use(queue):
    queue.put(gymnasium.make("simd_client:simd/CartPole-v1").reset(seed=0)[0].tolist())

if __name__ == "__main__":
    expected = gymnasium.make("CartPole-v1").reset(seed=0)[0].tolist()
    def in_children(method):
        context = multiprocessing.get_context(method)
        queue = context.Queue()
        children = [context.Process(target=use, args=(queue,)) for _ in range(2)]
        [child.start() for child in children]
        assert [queue.get(timeout=100) for _ in children] == [expected] * 2
        [child.join() for child in children]
    in_children("spawn")  # Side by side, and before their parent has made an env.
    import simd_client
    env = simd_client.make("CartPole-v1")
    assert env.instance_id in [instance["id"] for instance in simd_client.Admin().instances()]
    in_children("fork")
    subprocess.run([sys.executable, "-c", "import simd_client; simd_client.make('CartPole-v1').reset()"], check=True)
    assert "address" not in env.spec.kwargs and pickle.loads(pickle.dumps(env)).reset(seed=0)[0].tolist() == expected
"""
    assert node.run(code, SIMD_TOKEN="meant-for-another-daemon") == 1


def test_the_first_env_comes_from_the_template_that_the_daemon_began_as_it_started(node):
    code = """
import psutil, simd_client
with simd_client.make("CartPole-v1"):
    (daemon,) = psutil.Process().children()
    (template,) = daemon.children()
    assert "simd.worker.bootstrap.template" in template.cmdline() and template.children()
"""
    assert node.run(code) == 1


def test_each_job_has_its_own_which_the_cli_finds_and_which_ends_after_sigkill(node):
    code = "import simd_client; env = simd_client.make('CartPole-v1'); print(env.instance_id, flush=True); input()"
    jobs = [node.start(code) for _ in range(2)]
    ids = [job.stdout.readline().strip() for job in jobs]
    assert len(node.daemon_folders()) == 2
    for command in ("ps", "top"):
        listing = node.cli(command)
        assert all(instance_id in listing for instance_id in ids)
    node.cli("logs", ids[1])
    for job in jobs:
        started = psutil.Process(job.pid).children(recursive=True)
        assert "Dashboard: http://127.0.0.1:" in job.stderr.readline()
        if job is jobs[1]:
            assert node.cli("token") == (node.daemon_folders()[0] / "token").read_text()
        job.kill()
        wait_until_gone(started)


def test_none_starts_on_import_for_a_configured_name_for_an_address_or_when_turned_off(node, closed_port):
    code = f"""
import simd_client
assert "needs a daemon's config, but no simd daemon answers" in error_of(simd_client.make, "fetch-push")
assert "none could be asked" in error_of(gymnasium.make, "simd/fetch-push")
assert "DaemonUnavailable" in error_of(simd_client.make, "CartPole-v1", address="127.0.0.1:{closed_port}")
for name, value in ("SIMD_ADDRESS", "127.0.0.1:{closed_port}"), ("SIMD_AUTOSTART", "0"):
    os.environ[name] = value
    assert "DaemonUnavailable" in error_of(simd_client.make, "CartPole-v1")
    del os.environ[name]
"""
    assert node.run(code) == 0


def test_none_starts_beside_a_daemon_after_unauthorized_or_in_place_of_one(node, start_daemon):
    daemon = start_daemon()
    node.use_as_default_port(daemon.port)
    program = node.start("""
import simd_client
assert "Unauthorized" in error_of(simd_client.make, "CartPole-v1", token="wrong")
env = simd_client.make("CartPole-v1")
print(env.instance_id, flush=True)
input()
assert "DaemonUnavailable" in error_of(simd_client.make, "CartPole-v1")
assert "DaemonUnavailable" in error_of(pickle.loads(pickle.dumps(env)).reset)
""")
    assert program.stdout.readline().strip() == daemon.admin.instances()[0]["id"]
    daemon.stop()
    assert program.communicate("\n")[1] == "" and program.returncode == 0


def test_none_starts_in_place_of_a_private_one_and_the_next_program_clears_up(node):
    code = """
import psutil, simd_client
env = simd_client.make("CartPole-v1")
(daemon,) = psutil.Process().children()
daemon.send_signal(int(os.environ["NUMBER"]))
daemon.wait()
assert "private daemon has ended" in error_of(simd_client.make, "CartPole-v1")
"""
    for number, folders_left in ((signal.SIGKILL, 1), (job_signals.own_signal(), 0)):
        assert node.run(code, NUMBER=str(int(number))) == 1
        assert len(node.daemon_folders()) == folders_left


def test_a_program_with_no_home_to_write_in_gets_one_too(node):
    (node.folder / "file").touch()
    environ = {"XDG_STATE_HOME": str(node.folder / "file"), "XDG_RUNTIME_DIR": str(node.folder)}
    assert node.run("import simd_client; simd_client.make('CartPole-v1').reset()", **environ) == 1
    wait_until(lambda: not list(node.folder.glob("simd-*/*")), what="its folder to go")


def test_own_ids_are_offered_only_where_the_daemon_shares_the_virtualenv(daemon):
    code = """
import gymnasium
gymnasium.register("Moon-v0", "gymnasium.envs.classic_control:PendulumEnv", kwargs={"g": 1.6})
import simd_client
print("simd/Moon-v0" in gymnasium.registry and gymnasium.make("simd/Moon-v0").unwrapped.g)
"""
    environ = {"SIMD_REGISTER": "1", "PYTHONPATH": str(ROOT / "clients")}
    assert daemon.python(code, **environ) == "1.6\n"
    assert daemon.python(code, venv_python("old"), **environ) == "False\n"


def test_the_programs_own_ids_start_or_are_not_offered(node):
    (node.folder / "lab").mkdir()
    (node.folder / "lab/lab_envs.py").write_text("from gymnasium.envs.classic_control import PendulumEnv as Swing")
    code = f"""
sys.path.append({str(node.folder / "lab")!r})
gymnasium.register("Moon-v0", "lab_envs:Swing", kwargs={{"g": 1.6}}, max_episode_steps=5)
gymnasium.register("Closure-v0", lambda: gymnasium.make("CartPole-v1"))
import simd_client
assert "cannot import" in error_of(gymnasium.make, "simd/Closure-v0")
for env in gymnasium.make("simd/Moon-v0"), simd_client.make("Moon-v0"):
    env.reset()
    assert env.unwrapped.instance_id and env.unwrapped.g == 1.6 and [env.step([0])[3] for _ in range(5)][-1]

assert simd_client.make("lab_envs:CartPole-v1").reset()

import simd_client.takeover
simd_client.register(namespace=None, on_crash="truncate")
spec = pickle.loads(pickle.dumps(gymnasium.spec("Moon-v0")))
assert "lab_envs.Swing" in spec.entry_point and spec.make().unwrapped.instance_id
assert gymnasium.make("CartPole-v1").unwrapped.instance_id and gymnasium.make_vec("Moon-v0", 2).instance_ids
"""
    assert node.run(code) == 1


@pytest.mark.filterwarnings("ignore:skipping the host")
def test_wait_also_waits_for_the_daemon_to_come_up(start_daemon, closed_port):
    def first_observation(address, wait):
        with daemon.make("CartPole-v1", address=address, wait=wait) as env:
            return env.reset()[0]

    daemon = start_daemon()
    daemon.stop()
    addresses = [daemon.address, [daemon.address, f"127.0.0.1:{closed_port}"]]
    with ThreadPoolExecutor() as pool:
        patient = pool.map(first_observation, addresses, [100, 100])
        for address in addresses:
            with pytest.raises(simd_client.DaemonUnavailable):
                first_observation(address, 0.2)
        daemon.start()
        assert [observation.shape for observation in patient] == [(4,), (4,)]
