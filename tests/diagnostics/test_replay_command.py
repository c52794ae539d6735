import signal

import imageio_ffmpeg
import numpy as np
import pytest
from typer.testing import CliRunner

import simd_client
from simd.cli import app
from tests.client.test_replay import TREACHEROUS, WORKSHOP, fuse, rollout

CONFIG = {"envs": {"arm": {"id": "Reacher-v5", "render_quality": "fast", "kwargs": {"width": 48, "height": 32}}}}

pytestmark = pytest.mark.filterwarnings("ignore::simd_client.SimdWarning")


@pytest.fixture
def file(tmp_path):
    return tmp_path / "journal"


@pytest.fixture
def replay(daemon, file):
    def run(*args):
        result = CliRunner().invoke(app, ["replay", str(file), *map(str, args)], env=daemon.client_environ)
        assert result.exit_code == 0 or isinstance(result.exception, SystemExit), result.exception
        return result.exit_code, result.output

    return run


def test_a_crash_report_crashes_again_in_a_worker_and_in_the_foreground(daemon, replay, file, tmp_path):
    with daemon.make_vec(TREACHEROUS, 1, fuse=fuse(tmp_path, 4), on_crash="replay") as envs:
        with pytest.raises(simd_client.SimulatorCrashed) as caught:
            rollout(envs, 3)
        file.write_bytes(caught.value.journal)
    code, output = replay()
    assert code == 1 and "could not be got past: step 3" in output and "3 equal the recorded ones" in output
    assert "step 3 failed" in output and "SIGSEGV" in output
    crashed = daemon.cli("replay", file, "--foreground", cwd=tmp_path)
    assert crashed.returncode == -signal.SIGSEGV and "stateful.py" in crashed.stderr
    raised = daemon.cli("replay", file, "--foreground", "-k", f"fuse={tmp_path}/missing")
    assert "step 3 raised FileNotFoundError" in raised.stderr and "stateful.py" in raised.stderr
    code, output = replay()
    assert code == 0 and "this time the last call returned" in output and daemon.admin.instances() == []


def test_the_chosen_env_of_a_vector_env_is_run_and_its_first_difference_named(daemon, replay, file):
    with daemon.make_vec(WORKSHOP, 2, length=9, on_crash="replay") as envs:
        envs.set_attr("length", [9, 8])
        rollout(envs, 14)
        file.write_bytes(simd_client.save(envs))
    for args in ((), ("--index", 2)):
        code, output = replay(*args)
        assert code == 1 and "--index, from 0 to 1" in output
    code, output = replay("--index", 1)
    assert code == 0 and "it has 5 steps" in output and "6 equal" in output
    code, output = replay("--index", 0, "-k", "side=3")
    assert code == 1 and "the reset differed in observation['frame']" in output


@pytest.mark.parametrize(("name", "where"), [("a.mp4", []), ("a.gif", ["--foreground"])])
def test_a_video_shows_each_step_of_an_env_from_a_config(daemon, file, tmp_path, name, where):
    with daemon.make("arm", on_crash="replay") as env:
        rollout(env, 5)
        file.write_bytes(simd_client.save(env))
    environ = {**daemon.client_environ, "XDG_STATE_HOME": str(tmp_path)}
    result = daemon.cli("replay", file, "-c", daemon.config_file, "--video", tmp_path / name, *where, env=environ)
    assert result.returncode == 0 and "bit for bit" in result.stdout, result.stdout + result.stderr
    header, *frames = imageio_ffmpeg.read_frames(tmp_path / name)
    assert header["size"] == (48, 32) and len(frames) == 6 and np.frombuffer(frames[-1], np.uint8).mean() > 10


@pytest.mark.parametrize(
    ("args", "cause"),
    [(["--video", "a.txt"], "ends in .mp4"), (["-a", "127.0.0.1:1", "--foreground"], "neither"), ([], "truncated")],
)
def test_bad_input_says_why(replay, file, request, args, cause):
    data = (request.config.rootpath / "tests/client/saved/taxi-format-1.journal").read_bytes()
    file.write_bytes(data if args else data[:-1])
    code, output = replay(*args)
    assert code == 1 and cause in output
