"""`/metrics`, for Prometheus. No label holds text that a client or another process chose."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from aiohttp import web
from prometheus_client import Counter, Histogram, disable_created_metrics, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from supervisor.core.events import CrashEvent, Event, ReloadEvent, RequestEvent, StateEvent, WarningEvent
from supervisor.core.lifecycle import State
from supervisor.gateway.auth import Level, requires
from supervisor.host.stderr import STDERR
from supervisor.runtime.status import GpuStatus, UnitStatus, status
from supervisor.runtime.supervisor import Supervisor

PREFIX = "llama_supervisor"
CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
TOKEN_KINDS = ("prompt", "cached", "completion", "thinking", "draft")
SECONDS = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)

T = TypeVar("T")
_Gauges = Sequence[tuple[str, str, Callable[[T], float | None]]]


class Metrics(Collector):
    """Counters and histograms follow the events since the daemon started. Gauges are read at each scrape."""

    def __init__(self, supervisor: Supervisor) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._supervisor = supervisor
        self._units_seen: set[str] = set()
        self._metrics: list[Counter | Histogram] = []
        self._requests = self._counter("requests", "Requests that have ended, by HTTP status.", "status")
        self._tokens = self._counter("tokens", "Tokens, by kind. Prompt tokens include cached ones.", "kind")
        self._generating = self._counter("generation_seconds", "Time spent generating tokens.")
        self._starts = self._counter("starts", "Starts of a unit's process.")
        self._crashes = self._counter("crashes", "Crashes of a unit's process.", "cause")
        self._warnings = self._counter("warnings", "Warning events.", "code")
        self._first_token = self._histogram("time_to_first_token_seconds", "From a request's arrival to its output.")
        self._queued = self._histogram("request_queued_seconds", "A request's wait for its turn.")
        self._loading = self._histogram("request_loading_seconds", "A request's wait for a load, if it had one.")
        supervisor.bus.listen(self._count)

    @requires(Level.INFERENCE)
    async def show(self, request: web.Request) -> web.Response:
        return web.Response(body=generate_latest(self), headers={"Content-Type": CONTENT_TYPE})

    def collect(self) -> Iterator[Metric]:
        now = status(self._supervisor)
        yield from _unit_gauges(now.units)
        yield from _gpu_gauges(now.gpus)
        counts = ((state, sum(lease.state == state for lease in now.leases)) for state in ("waiting", "granted"))
        yield _gauge("leases", "Leases of GPU memory.", ("state",), counts)
        yield CounterMetricFamily(f"{PREFIX}_log_lines_dropped", "Lines that stderr missed.", STDERR.dropped_lines)
        self._forget_removed_units()
        for metric in self._metrics:
            yield from metric.collect()

    def _counter(self, name: str, description: str, *labels: str) -> Counter:
        counter = Counter(name, description, ("unit", *labels), PREFIX, registry=None)
        self._metrics.append(counter)
        return counter

    def _histogram(self, name: str, description: str) -> Histogram:
        histogram = Histogram(name, description, ("unit",), PREFIX, registry=None, buckets=SECONDS)
        self._metrics.append(histogram)
        return histogram

    def _count(self, event: Event) -> None:
        unit = event.unit or ""
        if unit:
            self._units_seen.add(unit)
        match event:
            case RequestEvent():
                self._count_request(unit, event)
            case StateEvent(state=State.STARTING):
                self._starts.labels(unit).inc()
            case CrashEvent():
                self._crashes.labels(unit, event.cause).inc()
            case WarningEvent():
                self._warnings.labels(unit, event.code).inc()
            case ReloadEvent():
                self._forget_removed_units()

    def _count_request(self, unit: str, request: RequestEvent) -> None:
        self._requests.labels(unit, request.status).inc()
        self._queued.labels(unit).observe(request.queued_seconds)
        if request.loading_seconds:
            self._loading.labels(unit).observe(request.loading_seconds)
        if request.first_token_time:
            self._first_token.labels(unit).observe(max(request.first_token_time - request.start_time, 0))
        # The figures below are the server's, and a counter raises on a negative one.
        self._generating.labels(unit).inc(max(request.generation_seconds or 0, 0) if request.first_token_time else 0)
        counts = {kind: getattr(request, f"{kind}_tokens") for kind in TOKEN_KINDS}
        for kind, tokens in (counts | {"draft_accepted": request.draft_accepted}).items():
            if tokens and tokens > 0:
                self._tokens.labels(unit, kind).inc(tokens)

    def _forget_removed_units(self) -> None:
        for unit in self._units_seen - self._supervisor.world.units.keys():
            self._units_seen.remove(unit)
            for metric in self._metrics:
                metric.remove_by_labels({"unit": unit})


def _gauge(name: str, description: str, labels: Sequence[str], rows: Iterable[Sequence[Any]]) -> GaugeMetricFamily:
    """A row is the labels' values and then the figure, which is None if it is not known."""
    gauge = GaugeMetricFamily(f"{PREFIX}_{name}", description, labels=labels)
    for *values, figure in rows:
        if figure is not None:
            gauge.add_metric(list(map(str, values)), figure)
    return gauge


def _unit_gauges(units: list[UnitStatus]) -> Iterator[GaugeMetricFamily]:
    states = ((unit.name, state, unit.state is state) for unit in units for state in State)
    yield _gauge("unit_state", "1 for the state that a unit is in.", ("unit", "state"), states)
    gauges: _Gauges[UnitStatus] = (
        ("unit_reduced", "1 while a unit has a reduced profile.", lambda unit: unit.profile.reduced),
        ("unit_context_tokens", "The context of a unit's profile.", lambda unit: unit.profile.context),
        ("requests_running", "Requests that a unit is working on.", lambda unit: unit.in_flight),
        ("requests_waiting", "Requests that wait for a unit.", lambda unit: unit.queued),
    )
    for name, description, read in gauges:
        yield _gauge(name, description, ("unit",), ((unit.name, read(unit)) for unit in units))


def _gpu_gauges(gpus: list[GpuStatus]) -> Iterator[GaugeMetricFamily]:
    gauges: _Gauges[GpuStatus] = (
        ("gpu_memory_total_bytes", "A GPU's memory.", lambda gpu: gpu.total_bytes),
        ("gpu_memory_free_bytes", "A GPU's free memory.", lambda gpu: gpu.free_bytes),
        ("gpu_utilisation_ratio", "How busy a GPU is.", lambda gpu: gpu.utilisation and gpu.utilisation / 100),
        ("gpu_temperature_celsius", "A GPU's temperature.", lambda gpu: gpu.temperature),
        ("gpu_power_watts", "A GPU's power draw.", lambda gpu: gpu.power_watts),
        ("gpu_throttled", "1 while a GPU is being slowed down.", lambda gpu: bool(gpu.throttled)),
    )
    for name, description, read in gauges:
        yield _gauge(name, description, ("gpu",), ((gpu.index, read(gpu)) for gpu in gpus))
    held = (row for gpu in gpus for row in _memory_by_holder(gpu))
    yield _gauge("gpu_memory_held_bytes", "A GPU's memory, by holder.", ("gpu", "kind", "unit"), held)


def _memory_by_holder(gpu: GpuStatus) -> Iterator[tuple[int, str, str, int]]:
    """Leases and outside processes are summed by kind, to bound the number of series."""
    yield from ((gpu.index, "unit", each.name, each.memory_bytes) for each in gpu.holders if each.kind == "unit")
    for kind in ("lease", "outside"):
        yield gpu.index, kind, "", sum(each.memory_bytes for each in gpu.holders if each.kind == kind)
