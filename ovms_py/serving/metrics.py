"""What is counted and timed of each request: for Prometheus, for the log, and for the reply's own figures.

Labels hold only configured model names, never a client's text.
"""

import time
from collections.abc import Collection, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import TracebackType
from typing import Self

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from ovms_py.errors import Overloaded, RequestError, Unavailable
from ovms_py.serving.slot import Slot

_REGISTRY = CollectorRegistry()
_OVMS_LABELS = ("name", "api", "interface", "method")
_MICROSECONDS = [10 * 1.8**power for power in range(33)]
_SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250)


def _counter(name: str, meaning: str, labels: tuple[str, ...] = _OVMS_LABELS) -> Counter:
    return Counter(name, meaning, labels, registry=_REGISTRY)


def _histogram(name: str, meaning: str, labels: tuple[str, ...], buckets: Collection[float]) -> Histogram:
    return Histogram(name, meaning, labels, registry=_REGISTRY, buckets=list(buckets))


_accepted = _counter("ovms_requests_accepted", "Requests that reached a model")
_rejected = _counter("ovms_requests_rejected", "Requests turned away because the model was full or down")
_responses = _counter("ovms_responses", "Unary replies and streamed deltas")
_errors = _counter("ovms_graph_error", "Accepted requests that ended in an error")
_in_flight = Gauge("ovms_current_graphs", "Requests in flight", ("name",), registry=_REGISTRY)
_processing = _histogram("ovms_graph_processing_time_us", "Time a request was open", ("name", "method"), _MICROSECONDS)
_latency = _histogram("ovms_graph_request_latency_us", "Time to a whole reply", ("name", "method"), _MICROSECONDS)
_OVMS_COUNTERS = {"ovms_requests_accepted", "ovms_requests_rejected", "ovms_responses", "ovms_graph_error"}

_prompt_tokens = _counter("ovms_prompt_tokens", "Tokens in prompts", ("name",))
_generated_tokens = _counter("ovms_generated_tokens", "Tokens generated", ("name",))
_audio = _counter("ovms_audio_seconds", "Audio that was transcribed or spoken", ("name",))
_tool_calls = _counter("ovms_tool_calls", "Tool calls, by what became of them", ("name", "outcome"))
_retries = _counter("ovms_tool_call_retries", "Hidden turns after a call that broke its schema", ("name",))
_first_token = _histogram("ovms_time_to_first_token_seconds", "Time to the first token", ("name",), _SECONDS)


@dataclass
class RequestRecord:
    """What becomes known of one HTTP request while it runs."""

    model: str | None = None  # as the client named it
    is_served: bool = False  # whether that is a name of ours
    failure: RequestError | None = None
    meters: list["RequestMeter"] = field(default_factory=list)  # one for each prompt that was accepted


_current: ContextVar[RequestRecord] = ContextVar("request")


def start_record() -> RequestRecord:
    """It is the current one in this task, and in those that it starts."""
    _current.set(record := RequestRecord())
    return record


def current_record() -> RequestRecord:
    """Outside a request, one that nobody reads."""
    return _current.get(None) or RequestRecord()


class RequestMeter:
    """Counts and times one prompt, for the length of a `with` block. Times are those of `time.perf_counter`."""

    def __init__(self, model: str, *, stream: bool) -> None:
        self.responses = 0
        self.prompt_tokens = self.generated_tokens = 0
        self.cached_tokens = 0  # of the prompt
        self.audio_seconds: float | None = None  # heard or spoken
        self.calls: dict[str, int] = {}  # by outcome
        self.retries = 0
        self.started = time.perf_counter()
        self.first_token_at: float | None = None
        self.last_token_at: float | None = None
        self.first_tokens = 0  # how many came at `first_token_at`
        self._record = current_record()
        if self._record.model and self._record.is_served:  # an alias has counts of its own
            model = self._record.model
        self._model, self._method = model, "Stream" if stream else "Unary"
        self._labels = (model, "V3", "REST", self._method)
        self._generated = _generated_tokens.labels(model)
        self._is_accepted = self._has_output = False

    def __enter__(self) -> Self:
        _in_flight.labels(self._model).inc()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        _in_flight.labels(self._model).dec()
        if not self._is_accepted:
            if isinstance(error, Overloaded | Unavailable):
                _rejected.labels(*self._labels).inc()
                return
            _accepted.labels(*self._labels).inc()  # as OVMS counts an invalid request
        microseconds = (time.perf_counter() - self.started) * 1e6
        _processing.labels(self._model, self._method).observe(microseconds)
        _responses.labels(*self._labels).inc(self.responses if self._method == "Stream" else not error)
        if not error:
            _latency.labels(self._model, self._method).observe(microseconds)
        elif isinstance(error, RequestError):
            _errors.labels(*self._labels).inc()

    def accept(self, prompt_tokens: int) -> None:
        self._is_accepted, self.prompt_tokens = True, prompt_tokens
        self._record.meters.append(self)
        _accepted.labels(*self._labels).inc()
        _prompt_tokens.labels(self._model).inc(prompt_tokens)

    def count_output(self, tokens: int, cached: int) -> None:
        now = time.perf_counter()
        if not self._has_output:  # later outputs may be of a reply that paused, or of another choice
            self._has_output, self.cached_tokens = True, cached
            _first_token.labels(self._model).observe(now - self.started)
        self._generated.inc(tokens)
        if tokens:
            self.generated_tokens += tokens
            self.last_token_at = now
            if self.first_token_at is None:
                self.first_token_at, self.first_tokens = now, tokens

    def count_audio(self, seconds: float) -> None:
        self.audio_seconds = (self.audio_seconds or 0) + seconds
        _audio.labels(self._model).inc(seconds)

    def count_calls(self, retries: int, **outcomes: int) -> None:
        self.retries += retries
        _retries.labels(self._model).inc(retries)
        for outcome, count in outcomes.items():
            self.calls[outcome] = self.calls.get(outcome, 0) + count
            _tool_calls.labels(self._model, outcome).inc(count)


def exposition(slots: Mapping[str, Slot], only: Collection[str]) -> bytes:
    """The Prometheus text for the metrics named in `only`, or for all if it is empty."""

    class Selection:
        def collect(self) -> Iterator[Metric]:
            for metric in (*_REGISTRY.collect(), *_engine_metrics(slots)):
                if not only or not _spellings(metric).isdisjoint(only):
                    yield _as_ovms_names_it(metric)

    return generate_latest(Selection())


def unknown_names(names: Collection[str]) -> list[str]:
    known = {name for metric in (*_REGISTRY.collect(), *_engine_metrics({})) for name in _spellings(metric)}
    return [name for name in names if name not in known]


def _spellings(metric: Metric) -> set[str]:
    return {metric.name, f"{metric.name}_total"}


def _engine_metrics(slots: Mapping[str, Slot]) -> list[Metric]:
    waiting = GaugeMetricFamily("ovms_requests_waiting", "Choices in the queue", labels=["name"])
    running = GaugeMetricFamily("ovms_requests_running", "Choices in the engine", labels=["name"])
    cache = GaugeMetricFamily("ovms_kv_cache_usage_ratio", "KV cache held by running requests", labels=["name"])
    restarts = CounterMetricFamily("ovms_worker_restarts", "Restarts of the worker since loading", labels=["name"])
    to_warm = GaugeMetricFamily(
        "ovms_prompts_to_warm", "Known prompts that the worker has yet to read", labels=["name"]
    )
    for name, slot in slots.items():
        if slot.model is None:
            continue
        engine = slot.model.engine
        waiting.add_metric([name], len(engine.scheduler.waiting))
        running.add_metric([name], len(engine.scheduler.running))
        cache.add_metric([name], engine.cache_use)
        restarts.add_metric([name], slot.restarts)
        to_warm.add_metric([name], len(slot.warmer.pending))
    return [waiting, running, cache, restarts, to_warm]


def _as_ovms_names_it(metric: Metric) -> Metric:
    """Dashboards know OVMS's counters without `_total`, which prometheus-client leaves off only an untyped metric."""
    metric.samples = [sample for sample in metric.samples if not sample.name.endswith("_created")]
    if metric.name in _OVMS_COUNTERS:
        metric.type = "unknown"
        metric.samples = [sample._replace(name=metric.name) for sample in metric.samples]
    return metric
