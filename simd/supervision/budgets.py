"""The host's budgets, what each instance holds of them, and what each kind of env has been seen to need."""

import textwrap
from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from simd.config.models import EnvConfig, Resources
from simd.errors import SpawnFailed
from simd.host.cgroups import read_memory
from simd.host.gpu import Gpu
from simd.host.sampler import Sampler
from simd.launchers.gl import is_software
from simd.supervision.policy import GpuRoom, Need, Room
from simd.supervision.spawn_request import InstanceSpec, remember
from simd.supervision.worker_group import WorkerGroup
from simd_client.text import format_size

# No Python worker with NumPy takes less, so an env that has never been measured reserves this.
_SMALLEST_NEED = Need(ram=20 * 10**6)
# For a GL context and a small scene, until one has been measured.
_FIRST_FRAME_VRAM = 200 * 10**6
_HEADROOM = 1.1
# Later growth is a leak, and no guide to what the next instance will need.
_LEARNING_RESETS = 2


def _means_to_draw(spec: InstanceSpec) -> bool:
    """Some clients set a render mode on every env, though few of those ever draw."""
    env, request = spec.env, spec.request
    return not request.prefer_rgb_array or bool(env.pixels) or "render_mode" in {**env.kwargs, **request.kwargs}


class Budgets:
    def __init__(self, resources: Resources, sampler: Sampler) -> None:
        self._sampler = sampler
        self._learned: dict[str, Need] = {}
        self.configure(resources)

    def configure(self, resources: Resources) -> None:
        total = read_memory().total
        self.resources, self.budget = resources, resources.memory or int(total * 0.8)
        usual_min_free = min(max(total // 32, 64 * 10**6), 2 * 10**9)
        self.min_free = usual_min_free if resources.min_free is None else resources.min_free

    @property
    def gpus(self) -> list[Gpu]:
        """Those that simd may use."""
        chosen = self.resources.gpus
        return [gpu for gpu in self._sampler.gpus.gpus if chosen is None or gpu.index in chosen or gpu.uuid in chosen]

    def candidates(self, env: EnvConfig) -> list[Gpu]:
        if env.gpu in ("auto", "any", "none"):
            return [] if env.gpu == "none" else self.gpus
        named = [gpu for gpu in self.gpus if env.gpu in (gpu.index, gpu.uuid)]
        if not named:
            valid = ", ".join(f"{gpu.index} ({gpu.name})" for gpu in self.gpus)
            none = 'it has no NVIDIA GPU to choose. Use gpu = "auto", or "any" for another make'
            if why := self._sampler.gpus.withheld.get(env.gpu) if isinstance(env.gpu, int) else None:
                raise SpawnFailed(f"GPU {env.gpu} cannot be used: {why}. The daemon has {valid or 'no other'}")
            raise SpawnFailed(f"there is no GPU {env.gpu} on this host: {f'choose from {valid}' if valid else none}")
        return named

    def knows(self, spec: InstanceSpec) -> bool:
        env = spec.env
        declared = env.memory is not None and (env.vram is not None or not self.candidates(env))
        return declared or spec.kind in self._learned

    def has_seen_a_reset(self, kind: str) -> bool:
        return self._learned.get(kind, _SMALLEST_NEED).covers_reset

    def need(self, spec: InstanceSpec, envs: int) -> Need:
        """Of a process that holds so many envs."""
        env, learned = spec.env, self._learned.get(spec.kind, _SMALLEST_NEED)
        ram = min(learned.ram, env.memory_limit or learned.ram) if env.memory is None else env.memory * envs
        return Need(ram, learned.vram if env.vram is None else env.vram * envs)

    def learn(self, group: WorkerGroup) -> None:
        launch, usage = group.current, group.usage
        if launch is None or launch.sample is None or launch.sample.is_rough:
            return
        resets, young = group.counts.resets, _LEARNING_RESETS * len(group.ids)
        # An env may draw its first frame in any episode, as for a video now and then.
        if not usage.ram or resets > young + (launch.first_frame_resets or 0):
            return
        known = self._learned.get(group.spec.kind, Need(0))
        ram = int((usage.ram + launch.expected_growth * len(group.ids)) * _HEADROOM) if resets <= young else 0
        vram = int((usage.vram.bytes or 0) * _HEADROOM)
        draws_on_card = group.gpu is not None and launch.renderer is not None and not is_software(launch.renderer)
        if draws_on_card and vram and launch.first_frame_resets is not None:
            new = Need(ram, vram if known.vram_is_allowance else max(known.vram, vram))
        elif draws_on_card and not known.vram and _means_to_draw(group.spec):
            new = Need(ram, vram + _FIRST_FRAME_VRAM * len(group.ids), vram_is_allowance=True)
        else:
            new = replace(known, vram=max(known.vram, vram))
        covers_reset = known.covers_reset or len(group.ids) <= resets <= young
        new = replace(new, ram=max(known.ram, ram or _SMALLEST_NEED.ram), covers_reset=covers_reset)
        remember(self._learned, group.spec.kind, new)

    def reserved(self, group: WorkerGroup) -> Need:
        return self.need(group.spec, len(group.ids))

    def charge(self, group: WorkerGroup) -> Need:
        """Its reservation, or its use if that is more."""
        reserved, usage = self.reserved(group), group.usage
        return Need(max(reserved.ram, usage.ram or 0), max(reserved.vram, usage.vram.bytes or 0))

    def room(
        self, groups: Collection[WorkerGroup], credit: Collection[WorkerGroup] = (), only_budgets: bool = False
    ) -> Room:
        """What is left of the budgets, and no more than the host really has once reservations are used.

        What the instances in `credit` use counts as free.
        """
        charges = {group: self.charge(group) for group in groups}
        ram = self.budget - sum(charge.ram for charge in charges.values())
        if not only_budgets:
            promised = sum(charge.ram - (group.usage.ram or 0) for group, charge in charges.items())
            promised -= sum(group.usage.ram or 0 for group in credit)
            ram = min(ram, read_memory().available - self.min_free - promised)
        gpus = {}
        for gpu in self.gpus:
            here = {i: charge.vram for i, charge in charges.items() if i.gpu and i.gpu.index == gpu.index}
            budget = self.vram_budget(gpu)
            vram = None if budget is None else budget - sum(here.values())
            if vram is not None and gpu.free is not None and not only_budgets:
                # Where a process's VRAM cannot be told, a ready one is taken to have what it reserved.
                unused = [
                    c - (i.usage.vram.bytes or 0)
                    for i, c in here.items()
                    if i.usage.vram.bytes is not None or not i.descriptions
                ]
                freed = [i.usage.vram.bytes or 0 for i in credit if i.gpu and i.gpu.index == gpu.index]
                vram = min(vram, gpu.free - sum(unused) + sum(freed))
            gpus[gpu.index] = GpuRoom(vram, len(here))
        return Room(ram, self.resources.max_instances - sum(len(group.ids) for group in groups), gpus)

    def vram_budget(self, gpu: Gpu) -> int | None:
        return min(filter(None, (self.resources.vram, gpu.total)), default=None)

    def holders(self, groups: Collection[WorkerGroup], resource: str) -> str:
        """Who has the rest."""
        held: Counter[str] = Counter()
        ids: dict[str, list[str]] = {}
        for group in groups:
            charge = self.charge(group)
            held[group.spec.name] += charge.vram if resource == "vram" else charge.ram
            ids.setdefault(group.spec.name, []).extend(group.ids)
        parts = [
            f"{format_size(size)} by {len(ids[name])} x {name} ({textwrap.shorten(', '.join(ids[name]), 40)})"
            for name, size in held.most_common(5)
        ]
        text = f"Held: {'; '.join(parts)}." if parts else "No instance holds any."
        if resource != "ram":
            return text
        budget, available = format_size(self.budget), format_size(read_memory().available)
        return f"{text} The budget (resources.memory) is {budget}, and the host has {available} available."
