"""The benchmark's measurements, and the report on them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean, quantiles
from typing import TypeVar

from scripts.support.tables import markdown

Value = TypeVar("Value")

SERVER, BARE, LLAMA = "ovms_py", "openvino-genai", "llama.cpp"
_PEERS = LLAMA, BARE


@dataclass(frozen=True)
class Timing:
    """Seconds from sending a request until the first output that its client sees, and until its reply is whole."""

    first: float
    last: float
    prompt_tokens: int
    reply_tokens: int
    cached_tokens: int | None = None  # of the prompt, if the engine tells
    longest_gap: float = 0  # between two events of its stream, after the first output


@dataclass
class Series:
    """One engine on one workload: the timings of each batch of simultaneous requests."""

    batches: list[Sequence[Timing]] = field(default_factory=list)

    def mean(self, measure: str) -> float:
        return fmean(getattr(timing, measure) for batch in self.batches for timing in batch)

    @property
    def cached_tokens(self) -> float | None:
        return None if self.batches[0][0].cached_tokens is None else self.mean("cached_tokens")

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
    baselines: dict[str, str] = field(default_factory=dict)  # the row that a row is compared with

    def add(self, row: str, engine: str, batch: Sequence[Timing]) -> None:
        self.rows.setdefault(row, {}).setdefault(engine, Series()).batches.append(batch)

    def with_fastest_peer(self) -> "Measurements":
        """Of llama.cpp's sets of flags, the fastest in each row, and the one that takes the least memory."""
        rows = {row: _best_peer(engines, lambda series: sum(series.durations)) for row, engines in self.rows.items()}
        return Measurements(rows, _best_peer(self.peak_bytes, float), self.baselines)


def _best_peer(by_engine: Mapping[str, Value], cost: Callable[[Value], float]) -> dict[str, Value]:
    peers = [value for engine, value in by_engine.items() if engine.startswith(LLAMA)]
    others = {engine: value for engine, value in by_engine.items() if not engine.startswith(LLAMA)}
    return others | ({LLAMA: min(peers, key=cost)} if peers else {})


def report(measured: Measurements) -> str:
    header = ["Workload", "Engine", "Batches", "Tokens in", "Cached", "Tokens out"]
    header += ["First output, s", "Finished, s", "Tokens/s", "Longest gap, s"]
    times = [
        [
            *(row, engine, len(series.batches)),
            f"{series.mean('prompt_tokens'):.0f}",
            "" if series.cached_tokens is None else f"{series.cached_tokens:.0f}",
            f"{series.mean('reply_tokens'):.0f}",
            *(f"{series.mean(seconds):.2f}" for seconds in ("first", "last")),
            f"{series.tokens_per_second:.1f}",
            f"{max(timing.longest_gap for batch in series.batches for timing in batch):.2f}",
        ]
        for row, engines in measured.rows.items()
        for engine, series in engines.items()
    ]
    best = measured.with_fastest_peer()
    ratios = [
        [row, *(time_ratio(engines[SERVER], engines[peer]) if peer in engines else "" for peer in _PEERS)]
        for row, engines in best.rows.items()
    ]
    peaks = best.peak_bytes
    ratios.append(["Peak memory", *(f"{peaks[SERVER] / peaks[peer]:.3f}" if peer in peaks else "" for peer in _PEERS)])
    versus = [f"{SERVER}'s time (quartiles of the batches)", f"over {LLAMA}'s", f"over {BARE}'s"]
    memory = [[engine, f"{peak / 1e6:.0f}"] for engine, peak in measured.peak_bytes.items()]
    return "\n\n".join(
        [
            markdown(header, times),
            *([markdown(versus, ratios)] if len(peaks) > 1 else []),
            markdown(["Engine", "Peak resident memory, MB"], memory),
            *_over_baselines(measured),
        ]
    )


def time_ratio(ours: Series, theirs: Series) -> str:
    return ratio(ours.durations, theirs.durations)


def ratio(ours: Sequence[float], theirs: Sequence[float]) -> str:
    """The ratio of the mean times, and the middle half of the ratios pair by pair, which shows the noise."""
    total = f"{fmean(ours) / fmean(theirs):.3f}"
    if not 1 < len(ours) == len(theirs):
        return total
    low, _, high = quantiles((a / b for a, b in zip(ours, theirs, strict=True)), method="inclusive")
    return f"{total} ({low:.2f} to {high:.2f})"


def _over_baselines(measured: Measurements) -> Iterator[str]:
    rows = [
        [row, baseline, engine, time_ratio(series, measured.rows[baseline][engine])]
        for row, baseline in measured.baselines.items()
        for engine, series in measured.rows[row].items()
    ]
    if rows:
        yield markdown(["The time of", "Over that of", "Engine", "Ratio"], rows)
