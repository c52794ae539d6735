"""Prometheus metrics, read from the daemon's own figures at each scrape. What is not known has no sample."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

from prometheus_client import ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from simd.errors import NoCapacity, SpawnFailed
from simd.serving.rest import models
from simd.serving.rest.views import View
from simd.supervision.manager import Manager
from simd.supervision.policy import ENDED, State
from simd.worker.counters import LATENCY_BOUNDS, Counts

MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_Rows = Iterable[tuple[Sequence[str], float | None]]
# Present from the start, so that a rate sees the first one.
_REFUSALS = (NoCapacity.code, SpawnFailed.code, "unauthorized")
_PER_INSTANCE = {
    "ram_bytes": "RAM of an instance's whole process tree.",
    "vram_bytes": "VRAM of an instance's whole process tree.",
    "memory_limit_bytes": "The RAM above which an instance is killed.",
}


class Metrics(Collector):
    def __init__(self, view: View) -> None:
        self._view = view

    def collect(self) -> Iterator[Metric]:
        manager = self._view.manager
        yield from ProcessCollector(registry=None).collect()
        yield from host_metrics(self._view.status())
        instances = self._view.instances(manager.groups)
        for field, meaning in _PER_INSTANCE.items():
            # Not `instance`, which is Prometheus's own label for a target.
            rows = (((info.id, info.env), getattr(info, field)) for info in instances)
            yield _gauge(f"instance_{field}", meaning, ("id", "env"), rows)
        yield from _work(manager)
        restarts = manager.services.restarts.items()
        yield _counter("restarts", "Processes that were replaced.", ("env", "reason"), restarts)
        replays = (((env,), count) for env, count in manager.services.replays.items())
        yield _counter("replays", "Processes in which a client replayed its episodes.", ("env",), replays)
        refusals = (((code,), manager.refusals[code]) for code in sorted({*_REFUSALS, *manager.refusals}))
        yield _counter("refusals", "Spawns that failed, and REST requests without the token.", ("reason",), refusals)


def host_metrics(status: models.Status) -> Iterator[Metric]:
    build = [((status.daemon.version, status.accounting), 1)]
    yield _gauge("info", "The daemon's version, and how it measures memory.", ("version", "accounting"), build)
    states = (((state.value,), status.instances.get(state.value, 0)) for state in State if state not in ENDED)
    yield _gauge("instances", "Live instances.", ("state",), states)
    for field, value in status.memory:
        yield _gauge(f"ram_{field}", models.MemoryInfo.model_fields[field].description or "", (), [((), value)])
    for field, definition in models.GpuInfo.model_fields.items():
        if field.endswith("_bytes"):
            rows = (((str(gpu.index), gpu.uuid, gpu.name), getattr(gpu, field)) for gpu in status.gpus)
            yield _gauge(f"vram_{field}", definition.description or "", ("gpu", "uuid", "name"), rows)


def _work(manager: Manager) -> Iterator[Metric]:
    totals = defaultdict(Counts, manager.services.past_counts)
    for group in manager.groups:
        if group.current and group.descriptions:  # A name that never started gets no series.
            totals[group.spec.name] = totals[group.spec.name].plus(group.counts)
    for field, meaning in {"steps": "Steps taken.", "resets": "Resets.", "episodes": "Episodes that ended."}.items():
        yield _counter(field, meaning, ("env",), (((env,), getattr(counts, field)) for env, counts in totals.items()))
    latency = HistogramMetricFamily("simd_step_seconds", "Time in env.step(), inside the worker.", labels=["env"])
    bounds = [*map(str, LATENCY_BOUNDS), "+Inf"]
    for env, counts in totals.items():
        buckets = list(zip(bounds, accumulate(counts.latency_buckets), strict=True))
        latency.add_metric([env], buckets, counts.step_nanoseconds / 1e9)
    yield latency


def _family(kind: Any, name: str, meaning: str, labels: Sequence[str], rows: _Rows) -> Any:
    family = kind(f"simd_{name}", meaning, labels=labels)
    for values, figure in rows:
        if figure is not None:
            family.add_metric(values, figure)
    return family


_gauge, _counter = partial(_family, GaugeMetricFamily), partial(_family, CounterMetricFamily)
