"""`simd check`: one env, put through its paces."""

import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

import simd_client
from simd.config.models import Config, EnvConfig, WrapperConfig
from simd.diagnostics import comparison, sandbox
from simd.diagnostics.findings import Finding
from simd.private import PrivateDaemon
from simd.supervision import spawn_request
from simd.supervision.monitor import ROUND_SECONDS
from simd.worker import rehearsal
from simd_client.core.session import Session
from simd_client.env import RemoteEnv
from simd_client.recipe import Recipe
from simd_client.units import format_size

_SEED = 0
_DIRECT = "simd.direct-run"
_SMALLEST_IMAGE_SIDE = 8


@dataclass
class Figures:
    start_seconds: float | None = None
    steps_per_second: float | None = None
    ram_bytes: int | None = None
    vram_bytes: int | None = None
    fit: int | None = None


class Trial:
    def __init__(self, name: str, config: Config, kwargs: dict[str, Any], steps: int) -> None:
        """Raises a Refusal if the env cannot run here."""
        request = spawn_request.SpawnRequest.model_validate({"env": name})
        self._env = spawn_request.resolve(request, config.model_copy(update={"restrict": False})).env
        self._name, self._config, self._kwargs, self._steps = name, config, kwargs, steps
        self._brightest: dict[str, int] = {}
        self.figures = Figures()

    def run(self) -> Iterator[Finding]:
        """Goes on until something fails."""
        envs = {**self._config.envs, _DIRECT: self._direct()}
        with sandbox.start(self._config, envs) as daemon:
            try:
                yield from self._run(daemon)
            except simd_client.SimdError as error:
                yield Finding("run" if self.figures.start_seconds else "start", "failed", str(error))

    def _direct(self) -> EnvConfig:
        """As a script would run it: in a fresh interpreter, with the user's home and every core, and no wire."""
        env = self._env
        return env.model_copy(
            update={
                "template": False,
                "private_home": False,
                "threads": len(os.sched_getaffinity(0)),
                "wrappers": [*env.wrappers, WrapperConfig(name="simd.worker.rehearsal:Rehearsal")],
                # The whole run is one call.
                "step_timeout": min(env.reset_timeout + self._steps * env.step_timeout, 86400.0),
            }
        )

    def _run(self, daemon: PrivateDaemon) -> Iterator[Finding]:
        began = time.monotonic()
        with self._make(self._name, daemon) as env:
            self.figures.start_seconds = time.monotonic() - began
            yield Finding("start", "ok", f"ready in {self.figures.start_seconds:.1f} s")
            env.action_space.seed(_SEED)
            actions = [env.action_space.sample() for _ in range(self._steps)]
            began = time.monotonic()
            served = rehearsal.play(env, _SEED, actions, self._watch)
            self.figures.steps_per_second = rate = self._steps / (time.monotonic() - began)
            yield Finding("run", "ok", f"{self._steps} random steps, {rate:.0f} a second with their resets")
            rendering, drew = self._render(env, served)
            yield rendering
            for path in (path for path, level in self._brightest.items() if level == 0):
                remedy = "Check the lights and the camera, and that it is enabled a step before it is read."
                yield Finding("black frames", "warning", f"{path} was all black, every time", remedy)
            yield from self._measure(simd_client.Admin(daemon.address, daemon.token), str(env.instance_id))

        def run_directly() -> comparison.Record:
            with self._make(_DIRECT, daemon) as direct:
                return list(direct.rehearse(_SEED, actions, drew))

        yield comparison.compare(served, run_directly)

    def _make(self, name: str, daemon: PrivateDaemon) -> RemoteEnv:
        keywords = {"address": daemon.address, "token": daemon.token, "kwargs": self._kwargs}
        recipe = Recipe.from_keywords(name, {**keywords, "wait": self._env.stop_timeout + 10})
        recipe.prefer_rgb_array = True
        session = Session(recipe, 1)
        return RemoteEnv(session, session.lease())

    def _watch(self, path: str, value: Any) -> None:
        is_image = isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim == 3
        if is_image and sorted(value.shape)[1] >= _SMALLEST_IMAGE_SIDE and value.size:
            colours = value[..., :3] if value.shape[2] == 4 else value
            self._brightest[path] = max(self._brightest.get(path, 0), int(colours.max()))

    def _render(self, env: RemoteEnv, record: list[tuple[str, rehearsal.Prints]]) -> tuple[Finding, bool]:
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
        time.sleep(3 * ROUND_SECONDS)  # The daemon measures in rounds, and one must begin after the render.
        instance, status = admin.instance(instance_id), admin.status()
        figures = self.figures
        figures.ram_bytes, figures.vram_bytes = instance["peak_ram_bytes"], instance["peak_vram_bytes"]
        if instance["renderer"]:
            yield Finding("renderer", "ok", instance["renderer"])
        yield Finding("RAM", "ok", f"{format_size(figures.ram_bytes)} at its peak, with all its processes")
        if figures.vram_bytes is None:
            yield Finding("VRAM", "absent", f"unknown: {instance['vram_unknown_reason']}")
        else:
            yield Finding("VRAM", "ok", format_size(figures.vram_bytes))
        figures.fit, bound = _fit(instance, status)
        yield Finding("room", "ok", f"{figures.fit} would fit now, by {bound}; this host has {status['cpus']} CPUs")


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
