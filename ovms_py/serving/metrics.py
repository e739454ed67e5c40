"""Prometheus metrics. Their labels hold only configured model names, never a client's text."""

import time
from collections.abc import Collection, Iterator, Mapping
from types import TracebackType
from typing import Self

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from ovms_py.engine.supervisor import Engine
from ovms_py.errors import Overloaded, RequestError, Unavailable
from ovms_py.serving.request_record import current_record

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
_tool_calls = _counter("ovms_tool_calls", "Tool calls: parsed (which includes repaired) or broken", ("name", "outcome"))
_first_token = _histogram("ovms_time_to_first_token_seconds", "Time to the first token", ("name",), _SECONDS)


class RequestMeter:
    """Counts one request, for the length of a `with` block."""

    def __init__(self, model: str, *, stream: bool) -> None:
        self.responses = 0
        self.prompt_tokens = self.generated_tokens = 0
        self.cached_tokens = 0  # of the prompt
        self._record = current_record()
        if self._record.model and self._record.is_served:  # an alias has counts of its own
            model = self._record.model
        self._model, self._method = model, "Stream" if stream else "Unary"
        self._labels = (model, "V3", "REST", self._method)
        self._generated = _generated_tokens.labels(model)
        self._started = time.perf_counter()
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
        microseconds = self.seconds * 1e6
        _processing.labels(self._model, self._method).observe(microseconds)
        _responses.labels(*self._labels).inc(self.responses if self._method == "Stream" else not error)
        if not error:
            _latency.labels(self._model, self._method).observe(microseconds)
        elif isinstance(error, RequestError):
            _errors.labels(*self._labels).inc()

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._started

    def accept(self, prompt_tokens: int) -> None:
        self._is_accepted, self.prompt_tokens = True, prompt_tokens
        self._record.counts.append(self)
        _accepted.labels(*self._labels).inc()
        _prompt_tokens.labels(self._model).inc(prompt_tokens)

    def count_output(self, tokens: int) -> None:
        if not self._has_output:
            self._has_output = True
            _first_token.labels(self._model).observe(self.seconds)
        self._generated.inc(tokens)
        if tokens:
            self.generated_tokens += tokens
            self._record.last_output = time.perf_counter()
            self._record.first_output = self._record.first_output or (self._record.last_output, tokens)

    def count_calls(self, parsed: int, repaired: int, broken: int) -> None:
        for outcome, count in (("parsed", parsed), ("repaired", repaired), ("broken", broken)):
            _tool_calls.labels(self._model, outcome).inc(count)


def exposition(engines: Mapping[str, Engine], only: Collection[str]) -> bytes:
    """The Prometheus text for the metrics named in `only`, or for all if it is empty."""

    class Selection:
        def collect(self) -> Iterator[Metric]:
            for metric in (*_REGISTRY.collect(), *_engine_metrics(engines)):
                if not only or not _spellings(metric).isdisjoint(only):
                    yield _as_ovms_names_it(metric)

    return generate_latest(Selection())


def unknown_names(names: Collection[str]) -> list[str]:
    known = {name for metric in (*_REGISTRY.collect(), *_engine_metrics({})) for name in _spellings(metric)}
    return [name for name in names if name not in known]


def _spellings(metric: Metric) -> set[str]:
    return {metric.name, f"{metric.name}_total"}


def _engine_metrics(engines: Mapping[str, Engine]) -> list[Metric]:
    waiting = GaugeMetricFamily("ovms_requests_waiting", "Choices in the queue", labels=["name"])
    running = GaugeMetricFamily("ovms_requests_running", "Choices in the engine", labels=["name"])
    cache = GaugeMetricFamily("ovms_kv_cache_usage_ratio", "KV cache held by running requests", labels=["name"])
    restarts = CounterMetricFamily("ovms_worker_restarts", "Restarts of the worker since loading", labels=["name"])
    for name, engine in engines.items():
        waiting.add_metric([name], len(engine.scheduler.waiting))
        running.add_metric([name], len(engine.scheduler.running))
        cache.add_metric([name], engine.cache_use)
        restarts.add_metric([name], engine.restarts)
    return [waiting, running, cache, restarts]


def _as_ovms_names_it(metric: Metric) -> Metric:
    """Dashboards know OVMS's counters without `_total`, which prometheus-client leaves off only an untyped metric."""
    metric.samples = [sample for sample in metric.samples if not sample.name.endswith("_created")]
    if metric.name in _OVMS_COUNTERS:
        metric.type = "unknown"
        metric.samples = [sample._replace(name=metric.name) for sample in metric.samples]
    return metric
