"""`simd check`: the order of the experiments, the measurements of one instance, and what is left behind."""

import contextlib
import dataclasses
import importlib.metadata
import os
import platform
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import simd_client
from simd.config.models import Config, EnvConfig, WrapperConfig
from simd.diagnostics import experiments
from simd.diagnostics.common import Finding, private_daemon
from simd.diagnostics.experiments import SEED, Subject
from simd.launchers.gl import is_software
from simd.private import PrivateDaemon
from simd.simulators.launchers import LAUNCHERS
from simd.supervision import spawn_request
from simd.supervision.manager import ROUND_SECONDS
from simd.worker import rehearsal
from simd_client import __version__
from simd_client.env import RemoteEnv
from simd_client.text import format_size, printable

_SIDE_BY_SIDE = 3
_PACKAGES = ("gymnasium", "mujoco", "numpy")


@dataclasses.dataclass
class Figures:
    start_seconds: float | None = None
    steps_per_second: float | None = None
    ram_bytes: int | None = None
    vram_bytes: int | None = None
    fit: int | None = None
    replays_exactly: bool | None = None
    envs_per_process: int | str | None = None
    skipping_gain: float | None = None


class Check:
    def __init__(self, name: str, config: Config, kwargs: dict[str, Any], steps: int) -> None:
        """Raises a Refusal if the env cannot run here."""
        request = spawn_request.SpawnRequest.model_validate({"env": name})
        self._env = spawn_request.resolve(request, config.model_copy(update={"restrict": False})).env
        self._name, self._config, self._kwargs, self._steps = name, config, kwargs, steps
        self._brightest: dict[str, int] = {}
        self._findings: list[Finding] = []
        self._doing = "start"
        self.figures = Figures()

    def run(self) -> Iterator[Finding]:
        """Goes on until something fails."""
        # An operator's bound on envs_per_process would keep the check from trying more.
        unbound = self._env.model_copy(update={"envs_per_process": "auto"})
        name = re.sub(r"^\W|[^\w.-]", "_", self._name)[:100]  # An id may hold what a config's name may not.
        envs = {
            name: unbound,
            "simd.direct-run": as_a_script(self._env, self._steps),
            **experiments.skipping_entries(self._env),
        }
        with private_daemon(self._config, {**self._config.envs, **envs}) as daemon:
            keywords = {"address": daemon.address, "token": daemon.token, "kwargs": self._kwargs}
            subject = Subject(name, {**keywords, "wait": self._env.stop_timeout + 10})
            leftovers = Leftovers(daemon)
            try:
                for finding in self._run(subject):
                    leftovers.note_processes()
                    yield self._keep(finding, daemon.token)
            except simd_client.SimdError as error:
                yield self._keep(Finding(self._doing, "failed", str(error)), daemon.token)
            yield self._keep(leftovers.stop_the_daemon(), daemon.token)

    def _keep(self, finding: Finding, token: str) -> Finding:
        for secret in filter(None, (token, os.environ.get("SIMD_TOKEN", "").strip())):
            finding = dataclasses.replace(finding, detail=finding.detail.replace(secret, "[token]"))
        self._findings.append(finding)
        return finding

    def bug_report(self) -> str:
        """As Markdown. Of arguments and variables it gives only the names, since their values may be secrets."""
        env = self._env
        packages = ", ".join(f"{package} {importlib.metadata.version(package)}" for package in _PACKAGES)
        lines = [
            f"simd {__version__}, Python {platform.python_version()}, {packages}",
            platform.platform(),
            f"env: {self._name}{', in its own interpreter' if env.python else ''}",
            f"simulator: {env.simulator} {LAUNCHERS[env.simulator].detect(env).detail}".strip(),
            f"arguments: {', '.join(sorted({*env.kwargs, *self._kwargs})) or 'none'}",
            f"variables: {', '.join(env.environment) or 'none'}",
            "",
            *(f"{finding.verdict:8}{finding.subject}: {finding.detail}" for finding in self._findings),
        ]
        text = printable("\n".join(lines))
        if Path.home().name:
            text = re.sub(rf"(?<![\w/]){re.escape(str(Path.home()))}\b", "~", text)
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
        return f"{fence}\n{text}\n{fence}"

    def _run(self, subject: Subject) -> Iterator[Finding]:
        env, why_no_frames = self._start(subject)
        with env:
            yield Finding("start", "ok", f"ready in {self.figures.start_seconds:.1f} s")
            if why_no_frames:
                yield Finding("render mode", "warning", f'it runs only without "rgb_array": {why_no_frames}')
            self._doing = "run"
            env.action_space.seed(SEED)
            subject.actions = [env.action_space.sample() for _ in range(self._steps)]
            began = time.monotonic()
            served = rehearsal.play(env, SEED, subject.actions, self._watch)
            self.figures.steps_per_second = rate = self._steps / (time.monotonic() - began)
            yield Finding("run", "ok", f"{self._steps} random steps, {rate:.0f} a second with their resets")
            rendering, drew = self._render(env, served)
            measured_at = time.monotonic() + 3 * ROUND_SECONDS  # One of the daemon's rounds must begin after that.
            yield rendering
            for path in (path for path, level in self._brightest.items() if level == 0):
                remedy = "Check the lights and the camera, and that it is enabled a step before it is read."
                yield Finding("black frames", "warning", f"{path} was all black, every time", remedy)
            yield experiments.first_frame(env, drew)
            seconds_alone = experiments.step_seconds(env, lambda: subject.actions[0])
            replay = experiments.Replay(subject, env)
            time.sleep(max(measured_at - time.monotonic(), 0))
            yield from self._measure(subject.admin, str(env.instance_id))
            self._doing = "recovery"
            yield experiments.kill(subject, env)
        self._doing = "same as direct"

        def run_directly() -> experiments.Record:
            with dataclasses.replace(subject, name="simd.direct-run").make() as direct:
                return list(direct.rehearse(SEED, subject.actions, drew))

        yield (direct := experiments.same_as_direct(served, run_directly))
        self._doing = "replay"
        is_deterministic = direct.verdict != "warning"
        yield (replayed := replay.judge(is_deterministic))
        self.figures.replays_exactly = replayed.verdict == "ok"
        yield from self._side_by_side(subject, seconds_alone)
        if self._env.skip_unseen_frames or any(path.startswith("observation") for path in self._brightest):
            self._doing = experiments.SKIPPING
            finding, self.figures.skipping_gain = experiments.judge_skipping(subject, self._env)
            yield finding

    def _start(self, subject: Subject) -> tuple[RemoteEnv, str]:
        """With the "rgb_array" render mode, or else without it and with the reason."""
        began = time.monotonic()
        try:
            with subject.make() as env:
                self.figures.start_seconds = time.monotonic() - began
                env.reset(seed=SEED)
        except (simd_client.SpawnFailed, simd_client.RemoteError, simd_client.InstanceLost) as error:
            subject.prefers_frames, began = False, time.monotonic()
            env, self.figures.start_seconds = subject.make(), time.monotonic() - began
            return env, str(error).splitlines()[0]
        return subject.make(), ""

    def _side_by_side(self, subject: Subject, seconds: float) -> Iterator[Finding]:
        self._doing, count, began = "parallel starts", min(_SIDE_BY_SIDE, self.figures.fit or 1), time.monotonic()
        if count < 2:
            yield Finding(self._doing, "absent", "not tried, nor is envs_per_process: there is room for only one")
            return
        with subject.make_vec(count) as envs:
            detail = f"{count} were ready in {time.monotonic() - began:.1f} s, and stepped side by side"
            shared = experiments.Sharing(subject, envs)
            yield Finding(self._doing, "ok", detail)
        self._doing = experiments.SHARING
        yield shared.judge(seconds)
        self.figures.envs_per_process = shared.setting

    def _watch(self, path: str, value: Any) -> None:
        if experiments.is_image(value):
            colours = value[..., :3] if value.shape[2] == 4 else value
            self._brightest[path] = max(self._brightest.get(path, 0), int(colours.max()))

    def _render(self, env: RemoteEnv, record: list[tuple[str, rehearsal.Fingerprint]]) -> tuple[Finding, bool]:
        try:
            frame = env.render() if env.render_mode == "rgb_array" else None
        except NotImplementedError:
            frame = None
        except simd_client.RemoteError as error:
            return Finding("render", "warning", f"it failed: {error}"), False
        if frame is None:
            return Finding("render", "absent", "this env renders no rgb_array frames"), False
        record.append(("render", rehearsal.fingerprint({"frame": frame}, self._watch)))
        return Finding("render", "ok", f"a frame of {' x '.join(map(str, np.shape(frame)))}"), True

    def _measure(self, admin: simd_client.Admin, instance_id: str) -> Iterator[Finding]:
        instance, status = admin.instance(instance_id), admin.status()
        figures = self.figures
        figures.ram_bytes, figures.vram_bytes = instance["peak_ram_bytes"], instance["peak_vram_bytes"]
        if instance["renderer"]:
            yield Finding("renderer", "ok", instance["renderer"])
        yield _card(instance, status)
        yield Finding("RAM", "ok", f"{format_size(figures.ram_bytes)} at its peak, with all its processes")
        if figures.vram_bytes is None:
            yield Finding("VRAM", "absent", f"unknown: {instance['vram_unknown_reason']}")
        else:
            yield Finding("VRAM", "ok", format_size(figures.vram_bytes))
        figures.fit, bound = _fit(instance, status)
        yield Finding("room", "ok", f"{figures.fit} would fit now, by {bound}; this host has {status['cpus']} CPUs")


def as_a_script(env: EnvConfig, steps: int) -> EnvConfig:
    """For the direct run: a fresh interpreter, with the user's home and every core, and no wire."""
    chunk = WrapperConfig(
        name="simd.worker.building.wrappers:ActionChunk",
        kwargs={"size": env.action_chunk, "draw_last": env.draw_last if env.skip_unseen_frames else None},
    )
    chunks = [chunk] if env.action_chunk else []
    return env.model_copy(
        update={
            "template": False,
            "private_home": False,
            "threads": len(os.sched_getaffinity(0)),
            **({"action_chunk": None} if chunks else {}),  # It would be outermost.
            "wrappers": [*env.wrappers, *chunks, WrapperConfig(name="simd.worker.rehearsal:Rehearsal")],
            # The whole run is one call.
            "step_timeout": min(env.reset_timeout + steps * (env.action_chunk or 1) * env.step_timeout, 86400.0),
        }
    )


def _card(instance: dict[str, Any], status: dict[str, Any]) -> Finding:
    if instance["gpu"] is None:
        return Finding("card", "absent", "it was given none" if status["gpus"] else "there is no NVIDIA GPU to use")
    card = f"GPU {instance['gpu']}, {instance['gpu_name']}"
    if is_software(instance["renderer"] or ""):
        return Finding("card", "warning", f"it has {card}, but renders in software", "Run: simd doctor")
    return Finding("card", "ok", card)


def _fit(instance: dict[str, Any], status: dict[str, Any]) -> tuple[int, str]:
    """How many the daemon would admit, this one included, and what sets that bound."""
    more = {"resources.max_instances": status["instance_room"]}
    if ram := max(instance["reserved_ram_bytes"], instance["ram_bytes"] or 0):
        more[f"RAM at {format_size(ram)} each"] = status["memory"]["room_bytes"] // ram
    rooms = [gpu["room_bytes"] for gpu in status["gpus"] if gpu["room_bytes"] is not None]
    if rooms and (vram := max(instance["reserved_vram_bytes"], instance["vram_bytes"] or 0)):
        more[f"VRAM at {format_size(vram)} each"] = sum(room // vram for room in rooms)
    bound = min(more, key=more.__getitem__)
    return more[bound] + 1, bound


_SHARED_MEMORY = Path("/dev/shm")
_PATIENCE_SECONDS = 5.0


class Leftovers:
    def __init__(self, daemon: PrivateDaemon) -> None:
        self._daemon, self._shared_before = daemon, set(_SHARED_MEMORY.glob("*"))
        self._processes: set[psutil.Process] = set()

    def note_processes(self) -> None:
        self._processes.update(psutil.Process(self._daemon.pid).children(recursive=True))

    def stop_the_daemon(self) -> Finding:
        """Its instances must have been closed."""
        give_up = time.monotonic() + _PATIENCE_SECONDS
        while (folders := list(self._daemon.log_file.parent.glob("scratch/*"))) and time.monotonic() < give_up:
            time.sleep(0.05)
        self.note_processes()
        self._daemon.close()
        give_up = time.monotonic() + _PATIENCE_SECONDS
        while (running := self._running()) and time.monotonic() < give_up:
            time.sleep(0.05)
        if running or folders:
            return Finding("cleanup", "failed", f"left behind: {', '.join(map(str, [*running, *folders]))}")
        if shared := sorted(map(str, set(_SHARED_MEMORY.glob("*")) - self._shared_before)):
            return Finding("cleanup", "warning", f"new, from this env or another program: {', '.join(shared[:5])}")
        return Finding("cleanup", "ok", f"all {len(self._processes)} processes are gone, and their files")

    def _running(self) -> list[str]:
        running = []
        for process in self._processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    running.append(f"{process.name()} (pid {process.pid})")
        return running
