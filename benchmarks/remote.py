"""The gateway against a bare gRPC stream, and frames over a slow link with and without compression."""

import contextlib
import functools
import itertools
import os
import queue
import secrets
import subprocess
import sys
import tempfile
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import gymnasium
import numpy as np

import simd
import simd_client
from benchmarks.bench import CHEETAH
from benchmarks.measuring import compare, race, rate, stepper
from simd.config.models import Server
from simd.serving.identity import own_certificate_file, set_up_tls

CAMERAS, ROW_BYTES, ENVS = "benchmarks.envs:Cameras-v0", 4 * 640 * 480 * 3, 8
BARE = "a bare gRPC stream"
_OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
_DAEMON_IP, _TRAINER_IP = "10.78.0.1", "10.78.0.2"
_SHAPING = "qdisc add dev eth0 root tbf rate 1gbit burst 512kb latency 50ms\n"


def _program(function, *arguments):
    code = f"import sys, benchmarks.remote; benchmarks.remote.{function.__name__}(*sys.argv[1:])"
    return [sys.executable, "-c", code, *map(str, arguments)]


def serve_bare(key_file, address):
    """Frames answers with noise for each env, which it has ready. Steps has the bytes of a same-host env's arrays."""
    row, envs = os.urandom(ROW_BYTES), simd_client.make_vec(CHEETAH, ENVS, address=address, transport="local")
    envs.reset()
    methods = {
        "Frames": lambda requests, _: (row for _ in requests for _ in range(ENVS)),
        "Steps": lambda requests, _: (
            b"".join(envs.step(np.frombuffer(actions, np.float32).reshape(ENVS, -1))[:4]) for actions in requests
        ),
    }
    handlers = {name: grpc.stream_stream_rpc_method_handler(method) for name, method in methods.items()}
    server = grpc.server(ThreadPoolExecutor(2), [grpc.method_handlers_generic_handler("bare", handlers)])
    pem = key_file and Path(key_file).read_bytes()
    credentials = grpc.ssl_server_credentials([(pem, pem)]) if pem else grpc.insecure_server_credentials()
    print(server.add_secure_port("127.0.0.1:0", credentials), flush=True)
    server.start()
    sys.stdin.read()
    envs.close()


@contextlib.contextmanager
def _beside_a_bare_stream(method, tls):
    """A daemon, and what sends a message on a stream of that method and returns the stream's replies."""
    with tempfile.TemporaryDirectory() as folder, simd.local({"server": {"tls": tls}}) as daemon:
        settings, pipe, outbox = Server(state_dir=folder, tls=tls), subprocess.PIPE, queue.SimpleQueue()
        own = set_up_tls(settings, "127.0.0.1")
        command = _program(serve_bare, own_certificate_file(settings) if tls else "", daemon.address)
        with subprocess.Popen(command, stdin=pipe, stdout=pipe) as server:
            target = f"localhost:{int(server.stdout.readline())}"
            if tls:
                channel = grpc.secure_channel(target, grpc.ssl_channel_credentials(own.chain), _OPTIONS)
            else:
                channel = grpc.insecure_channel(target, _OPTIONS)
            replies = channel.stream_stream(f"/bare/{method}")(iter(outbox.get, None))
            yield daemon, lambda message: outbox.put(message) or replies
            outbox.put(None)


def grpc_steps(bench):
    for tls in (False, True):
        with (
            _beside_a_bare_stream("Steps", tls) as (daemon, ask),
            simd_client.make_vec(CHEETAH, ENVS, address=daemon.address, transport="grpc") as envs,
        ):
            bare = types.SimpleNamespace(action_space=envs.single_action_space, num_envs=ENVS, reset=list, close=list)
            bare.step = lambda actions: next(ask(actions.tobytes()))
            bench.race(f"{ENVS} x {CHEETAH}, over gRPC{' and TLS' * tls}", {BARE: bare, "simd": envs})


def grpc_frames(bench):
    for tls in (False, True):
        with (
            _beside_a_bare_stream("Frames", tls) as (daemon, ask),
            simd_client.make_vec(CAMERAS, ENVS, address=daemon.address, transport="grpc") as envs,
        ):
            steps = {BARE: lambda: len(list(itertools.islice(ask(b"step"), ENVS))), "simd": stepper(envs)}
            measures = {name: lambda s=step: rate(s, bench.seconds) * ROW_BYTES / 1e6 for name, step in steps.items()}
            title = f"{ENVS} envs with four 640 x 480 cameras of noise, over gRPC{' and TLS' * tls}"
            compare(title, "MB/s", measures, bench.rounds)
            _time_rest_beside(steps["simd"], simd_client.Admin(daemon.address))


def _time_rest_beside(step, admin):
    load, latencies = threading.Thread(target=rate, args=(step, 2)), []
    load.start()
    while load.is_alive():
        started = time.perf_counter()
        admin.status()
        latencies.append(time.perf_counter() - started)
        time.sleep(0.005)
    print(f"  GET /v1/status meanwhile: p99 {np.percentile(latencies, 99) * 1e3:.0f} ms of {len(latencies)}")


def small_frames(bench):
    envs = bench.remote(CAMERAS, 25, "grpc", cameras=1, width=160, height=120)
    bench.race("25 envs with one 160 x 120 camera, over gRPC", {"simd": envs})


def _film(path, env_id, frames=20):
    os.environ.setdefault("MUJOCO_GL", "egl")
    with gymnasium.make(env_id, render_mode="rgb_array", width=640, height=480) as env:
        env.reset(seed=0)
        np.save(path, [(env.step(env.action_space.sample()), env.render())[1] for _ in range(int(frames))])


def _race_over_the_link(path, env_id, rounds, seconds):
    make = functools.partial(
        simd_client.make_vec, "benchmarks.envs:Footage-v0", ENVS, path=path, transport="grpc", wait=60
    )
    contenders = {f'wire_compression="{name}"': make(wire_compression=name) for name in ("none", "auto")}
    race(f"{ENVS} x 640 x 480 frames of {env_id} over 1 Gbit/s", contenders, int(rounds), float(seconds))


@contextlib.contextmanager
def _two_hosts():
    """The commands that run a program on each. Nothing leads out of their network namespaces."""
    names = [f"simd-{secrets.token_hex(4)}" for _ in range(2)]
    run = functools.partial(subprocess.run, check=True)
    with contextlib.ExitStack() as stack:
        for name in names:
            run(["ip", "netns", "add", name])
            stack.callback(run, ["ip", "netns", "delete", name])
        run(
            ["ip", "-netns", names[0], "link", "add", "eth0", "type", "veth", "peer", "name", "eth0", "netns", names[1]]
        )
        for name, address in zip(names, (_DAEMON_IP, _TRAINER_IP)):
            commands = f"address add {address}/24 dev eth0\nlink set eth0 up\nlink set lo up"
            run(["ip", "-netns", name, "-batch", "-"], input=commands, text=True)
            run(["tc", "-netns", name, "-batch", "-"], input=_SHAPING, text=True)
        yield [["ip", "netns", "exec", name] for name in names]


def slow_link(bench):
    if os.geteuid():
        print("\nThe link of 1 Gbit/s is left out: making network namespaces needs root")
        return
    environ = {**os.environ, "SIMD_TOKEN": secrets.token_hex(), "SIMD_ADDRESS": _DAEMON_IP, "SIMD_REGISTER": "0"}
    with tempfile.TemporaryDirectory() as folder, _two_hosts() as (there, here):
        serve = [sys.executable, "-m", "simd", "serve", f"--host={_DAEMON_IP}", f"--state-dir={folder}/state"]
        with subprocess.Popen([*there, *serve], env=environ) as daemon:
            try:
                for env_id in (CHEETAH, "Pusher-v5"):
                    subprocess.run(_program(_film, path := f"{folder}/{env_id}.npy", env_id), check=True)
                    trainer = _program(_race_over_the_link, path, env_id, min(bench.rounds, 5), bench.seconds)
                    subprocess.run([*here, *trainer], env=environ, check=True)
            finally:
                daemon.terminate()


WORKS = (grpc_steps, grpc_frames, small_frames, slow_link)
