"""Seeded random traffic, whose every token is compared with the model's plain graph, which has no cache and runs alone.

Requests enter just below HTTP, where replies still have their token ids.
"""

import asyncio
import json
import random
import tempfile
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy

from ovms_py.engine.genai.plain_graph import PlainGraph
from ovms_py.engine.protocol import Sampling
from ovms_py.serving.registry import Registry
from ovms_py.settings import Catalog, DraftSettings, ModelSettings, SchedulerSettings, ServerSettings
from ovms_py.text.language_model import LanguageModel
from ovms_py.text.request import Finished, Request, TokenLogprob
from scripts.support.tested_models import EXACT

TOLERANCE = 0.005
# So small that replies pause, cached blocks are overwritten and prompts are split.
CONTEXT, STEP_TOKENS = 384, 72
SHARES = {"plain": 0.7, "lookup": 0.2, "draft": 0.1}  # of a long run, by how the model speculates

_LONGEST_PROMPT, _LONGEST_LEAD = 160, 110
_WORDS = range(300, 20_000)
_SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
_GRAMMAR = {"type": "json_schema", "json_schema": {"name": "number", "schema": _SCHEMA}}


@dataclass
class Report:
    counts: Counter[str] = field(default_factory=Counter)
    mismatches: list[str] = field(default_factory=list)
    largest_error: float = 0.0


@dataclass(frozen=True)
class _Reply:
    request: Request
    prompt: Sequence[int]
    tokens: Sequence[int]
    logprobs: Sequence[float]


def compare(folder: Path, setup: str, requests: int, seed: int, *, caches: bool = True, clients: int = 4) -> Report:
    """Send `requests`, or the few more that finish a round, to `folder`'s model, which is its own draft."""
    report = Report()
    with tempfile.TemporaryDirectory() as scratch:
        model = _settings(_with_short_context(folder, Path(scratch)), setup, caches)
        replies = asyncio.run(_Traffic(model, random.Random(seed), report.counts).run(requests, clients))
    graph = PlainGraph(folder, "CPU", EXACT)
    for reply in replies:
        error = _error(graph, reply)
        report.largest_error = max(report.largest_error, error)
        report.counts["tokens compared"] += len(reply.tokens)
        if not error <= TOLERANCE:
            report.mismatches.append(f"{error:.4f} in {reply}")
    return report


def _error(graph: PlainGraph, reply: _Reply) -> float:
    graph.reset()
    rows = graph.read([*reply.prompt, *reply.tokens[:-1]], last=len(reply.tokens))
    expected = rows[numpy.arange(len(rows)), reply.tokens]
    errors = abs(expected - reply.logprobs)
    sampling = reply.request.sampling
    is_greedy = not sampling.temperature and sampling.best_of == 1 and not reply.request.response_format
    return float(numpy.maximum(errors, rows.max(-1) - expected if is_greedy else 0).max())


def _with_short_context(folder: Path, copy: Path) -> Path:
    for file in folder.iterdir():
        if file.is_file() and file.name != "config.json":
            (copy / file.name).symlink_to(file.resolve())
    config = json.loads((folder / "config.json").read_bytes()) | {"max_position_embeddings": CONTEXT}
    (copy / "config.json").write_text(json.dumps(config))
    return copy


def _settings(folder: Path, setup: str, caches: bool) -> ModelSettings:
    return ModelSettings(
        "model",
        folder,
        device="CPU",
        plugin_config=EXACT | {"prompt_lookup": setup == "lookup"},
        scheduler=SchedulerSettings(max_num_batched_tokens=STEP_TOKENS, enable_prefix_caching=caches),
        draft=DraftSettings(folder) if setup == "draft" else None,
    )


class _Traffic:
    _model: LanguageModel

    def __init__(self, settings: ModelSettings, chance: random.Random, counts: Counter[str]) -> None:
        self._settings, self._chance, self._counts = settings, chance, counts
        self._conversations: deque[list[int]] = deque(maxlen=8)
        self._replies: list[_Reply] = []

    async def run(self, requests: int, clients: int) -> list[_Reply]:
        registry = Registry(ServerSettings(), lambda: Catalog([self._settings]))
        try:
            await registry.reload()
            async with registry.use(self._settings.name, LanguageModel) as self._model:
                if self._model.engine.available().limits.backend != "batching":
                    raise RuntimeError("The model does not batch, so there is no cache to test.")
                await asyncio.gather(*(self._client(requests) for _ in range(clients)))
        finally:
            await registry.aclose()
        return self._replies

    async def _client(self, requests: int) -> None:
        while self._counts["requests"] < requests:
            await asyncio.gather(*map(self._send, self._round()))

    def _round(self) -> Iterator[Request]:
        """Requests that begin alike, and are sent at once."""
        chance, lead = self._chance, self._lead()
        forks = chance.choice((1, 1, 2, 3))
        self._counts["forks"] += forks > 1
        for _ in range(forks):
            addition = self._text(chance.choice((0, 1, chance.randrange(2, 12), chance.randrange(12, 80))))
            yield self._request([*lead, *addition][:_LONGEST_PROMPT])

    def _lead(self) -> list[int]:
        chance = self._chance
        short = [tokens for tokens in self._conversations if len(tokens) <= _LONGEST_LEAD]
        if not short or chance.random() < 0.3:
            return self._text(chance.choice((chance.randrange(1, 70), 31, 32, 33)))
        self._counts["follow-ups"] += 1
        past = chance.choice(short)
        # The engine has computed all of a conversation but its last token.
        return past[: chance.choice((len(past), len(past), max(1, len(past) - 1), chance.randint(1, len(past))))]

    def _text(self, length: int) -> list[int]:
        """Few different words, so that prompt lookup finds matches, both right and wrong."""
        return self._chance.choices(self._chance.sample(_WORDS, 6), k=length)

    def _request(self, prompt: list[int]) -> Request:
        chance = self._chance
        sampling = Sampling(
            max_tokens=chance.choice((1, 2, chance.randrange(3, 12), chance.randrange(3, 12))),
            temperature=chance.choice((0, 1)),
            seed=chance.randrange(2**32),
            logprobs=True,
        )
        request = Request(prompt, sampling)
        kind = chance.choice(("n", "grammars", "stop strings", "beams", "pauses", *["ordinary"] * 5))
        if kind == "n":
            request = replace(request, n=chance.randint(2, 3))
        elif kind == "grammars":
            request = replace(request, response_format=_GRAMMAR)
        elif kind == "stop strings":
            request = replace(request, stop=["e", "a"], sampling=replace(sampling, max_tokens=12))
        elif kind == "beams" and not self._model.engine.available().limits.speculation:
            request = replace(request, n=2, sampling=replace(sampling, best_of=3))
        elif kind == "pauses" and len(prompt) <= CONTEXT // 8:  # the length of a stretch, in a cache of four contexts
            request = replace(request, sampling=replace(sampling, max_tokens=CONTEXT // 8 + 4, ignore_eos=True))
        else:
            kind = "ordinary"
        self._counts[kind] += 1
        return request

    async def _send(self, request: Request) -> None:
        if self._chance.random() < 0.15:
            self._counts["cancellations"] += 1
            with suppress(TimeoutError):
                await asyncio.wait_for(self._ask(request), 10 ** self._chance.uniform(-3, 0))
                self._counts["cancellations"] -= 1
        await self._ask(request)

    async def _ask(self, request: Request) -> None:
        self._counts["requests"] += 1
        logprobs: list[list[float]] = [[] for _ in range(request.n)]
        async with self._model.generate(request) as generation:
            prompt = generation.prompts[0].ids
            async for choice, event in generation:
                if isinstance(event, TokenLogprob):
                    logprobs[choice].append(event.logprob)
                elif isinstance(event, Finished):
                    self._replies.append(_Reply(request, prompt, event.tokens, logprobs[choice]))
                    self._conversations.append([*prompt, *event.tokens])
