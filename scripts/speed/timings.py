"""The benchmark's measurements, and the report on them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean, quantiles
from typing import TypeVar

from scripts.support.tables import markdown

Value = TypeVar("Value")

SERVER, BARE, LLAMA = "ovms_py", "openvino-genai", "llama.cpp"
COLD, RESUMED = "Long conversation, cold", "Long conversation, resumed"


@dataclass(frozen=True)
class Timing:
    """Seconds from sending a request until the first output that its client sees, and until its reply is whole."""

    first: float
    last: float
    prompt_tokens: int
    reply_tokens: int


@dataclass
class Series:
    """One engine on one workload: the timings of each batch of simultaneous requests."""

    batches: list[Sequence[Timing]] = field(default_factory=list)

    def mean(self, measure: str) -> float:
        return fmean(getattr(timing, measure) for batch in self.batches for timing in batch)

    @property
    def durations(self) -> list[float]:
        return [max(timing.last for timing in batch) for batch in self.batches]

    @property
    def tokens_per_second(self) -> float:
        return sum(timing.reply_tokens for batch in self.batches for timing in batch) / sum(self.durations)


@dataclass
class Measurements:
    rows: dict[str, dict[str, Series]] = field(default_factory=dict)  # by workload, then by engine
    peak_bytes: dict[str, int] = field(default_factory=dict)

    def add(self, row: str, engine: str, batch: Sequence[Timing]) -> None:
        self.rows.setdefault(row, {}).setdefault(engine, Series()).batches.append(batch)

    def with_fastest_peer(self) -> "Measurements":
        """Of llama.cpp's sets of flags, the fastest in each row, and the one that takes the least memory."""
        rows = {row: _best_peer(engines, lambda series: sum(series.durations)) for row, engines in self.rows.items()}
        return Measurements(rows, _best_peer(self.peak_bytes, float))


def _best_peer(by_engine: Mapping[str, Value], cost: Callable[[Value], float]) -> dict[str, Value]:
    peers = [value for engine, value in by_engine.items() if engine.startswith(LLAMA)]
    others = {engine: value for engine, value in by_engine.items() if not engine.startswith(LLAMA)}
    return others | ({LLAMA: min(peers, key=cost)} if peers else {})


def report(measured: Measurements) -> str:
    header = ["Workload", "Engine", "Batches", "Tokens in", "Tokens out", "First output, s", "Finished, s", "Tokens/s"]
    times = [
        [
            *(row, engine, len(series.batches)),
            *(f"{series.mean(tokens):.0f}" for tokens in ("prompt_tokens", "reply_tokens")),
            *(f"{series.mean(seconds):.2f}" for seconds in ("first", "last")),
            f"{series.tokens_per_second:.1f}",
        ]
        for row, engines in measured.rows.items()
        for engine, series in engines.items()
    ]
    ratios = [
        [row, *(time_ratio(engines[SERVER], engines[peer]) if peer in engines else "" for peer in (LLAMA, BARE))]
        for row, engines in measured.with_fastest_peer().rows.items()
    ]
    memory = [[engine, f"{peak / 1e6:.0f}"] for engine, peak in measured.peak_bytes.items()]
    return "\n\n".join(
        [
            markdown(header, times),
            markdown([f"{SERVER}'s time (quartiles of the batches)", f"over {LLAMA}'s", f"over {BARE}'s"], ratios),
            markdown(["Engine", "Peak resident memory, MB"], memory),
            *_resuming(measured),
        ]
    )


def time_ratio(ours: Series, theirs: Series) -> str:
    """The ratio of the total times, and the middle half of the batch-by-batch ratios, which shows the noise."""
    total = f"{sum(ours.durations) / sum(theirs.durations):.3f}"
    if len(ours.batches) < 2:
        return total
    low, _, high = quantiles((a / b for a, b in zip(ours.durations, theirs.durations, strict=True)), method="inclusive")
    return f"{total} ({low:.2f} to {high:.2f})"


def _resuming(measured: Measurements) -> Iterator[str]:
    if RESUMED in measured.rows:
        gains = {
            engine: [a / b for a, b in zip(measured.rows[COLD][engine].durations, series.durations, strict=True)]
            for engine, series in measured.rows[RESUMED].items()
        }
        rows = [[engine, ", ".join(f"{gain:.1f}" for gain in each)] for engine, each in gains.items()]
        yield markdown(["Engine", "Each conversation resumed: times faster than cold"], rows)
