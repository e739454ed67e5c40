"""Seeded random traffic, whose every token is compared with the model's stateful graph, run alone and uncached.

Requests enter just below HTTP, where replies still have their token ids. A vision-language model gets images too.
The stateful graph cannot read those, so the engine does, alone and without its prefix cache or draft tokens. So it
also shows which tokens a greedy reply has under a grammar or a penalty.
"""

import asyncio
import math
import os
import random
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from os.path import commonprefix
from pathlib import Path
from typing import Any, cast

import numpy
import PIL.Image

from io_processing.conversation import Conversation, Message, Tool, ToolCall
from io_processing.prompt import Prompt
from ovms_py.engine.genai.batching.loop import Batching
from ovms_py.engine.genai.planning.planner import plan_load
from ovms_py.engine.genai.reference import ReferenceModel
from ovms_py.engine.protocol import Generate, Load, PromptImage, Sampling
from ovms_py.images import Picture
from ovms_py.kinds import TEXT
from ovms_py.serving.registry import Registry
from ovms_py.settings import Catalog, DraftSettings, ModelSettings, SchedulerSettings, ServerSettings
from ovms_py.text import prompt_images
from ovms_py.text.language_model import LanguageModel
from ovms_py.text.request import Finished, NamedTool, Request, TokenLogprob, ToolChoice
from scripts.support.checkout import ROOT
from scripts.support.tested_models import EXACT

DEVICE_VARIABLE = "TEST_DEVICE"  # where batching runs, here and in the tests of the cache; the reference is on the CPU
DEVICE = os.environ.get(DEVICE_VARIABLE, "CPU")
COMPILED = ROOT / ".gpu_cache"
ON_DEVICE: dict[str, Any] = {} if DEVICE == "CPU" else {"CACHE_DIR": str(COMPILED)}  # so that models share kernels
TOLERANCE = 0.005
# So small that replies pause, cached blocks are overwritten and prompts are split.
CONTEXT, STEP_TOKENS = 384, 72
_CONTEXT_WITH_TOOLS = 1024
# Of a long run. With "copies" and "tools" the server proposes draft tokens, and with "lookup" and "draft" the engine.
SHARES = {"plain": 0.45, "copies": 0.15, "tools": 0.1, "lookup": 0.2, "draft": 0.1}

_LONGEST_PROMPT, _LONGEST_LEAD = 160, 110
_PICTURES = 4  # in a drawn prompt, the negative numbers stand for these
_WORDS = range(300, 20_000)
_SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
_GRAMMAR = {"type": "json_schema", "json_schema": {"name": "number", "schema": _SCHEMA}}
_PENALTIES: list[dict[str, Any]] = [{"repetition_penalty": 1.05}, {"presence_penalty": 0.4}, {"frequency_penalty": 0.2}]
_CITIES = ("Oslo", "Lima", "San José", "Ho Chi Minh City", "Bath")
_QUESTIONS = (
    "What is the weather in {}?",
    "What Time Is It In {} Right Now?",  # the capitals make a longer name likely, whose draft tokens are rejected
    "Is it warmer in {} or in {}? Answer in Celsius.",
)


@dataclass
class Report:
    counts: Counter[str] = field(default_factory=Counter)
    mismatches: list[str] = field(default_factory=list)
    largest_error: float = 0.0


@dataclass(frozen=True)
class _Reply:
    task: Generate
    tokens: Sequence[int]
    logprobs: Sequence[float]


def compare(
    folder: Path,
    setup: str,
    requests: int,
    seed: int,
    *,
    caches: bool = True,
    clients: int = 4,
    arithmetic: Mapping[str, Any] = EXACT,
    tolerance: float = TOLERANCE,
) -> Report:
    """Send `requests`, or the few more that finish a round, to `folder`'s model, which is its own draft."""
    report = Report()
    kind = {"copies": _CopyTraffic, "tools": _ToolTraffic}.get(setup, _Traffic)
    traffic = kind(_settings(folder, setup, caches, arithmetic), random.Random(seed), report.counts)
    replies = asyncio.run(traffic.run(requests, clients if kind is _Traffic else 1))  # only a lone sequence speculates
    without_cache = Load.alone(_settings(folder, "plain", False, arithmetic), CONTEXT)
    uncached, graph = Batching(plan_load(without_cache)), ReferenceModel(folder, "CPU", EXACT)
    for reply in replies:
        task = reply.task
        error = _error_with_images(uncached, reply) if task.images else _error(graph, reply)
        if _is_steered(task) and _is_greedy(task) and arithmetic is EXACT:
            report.counts["steered replies compared"] += 1
            error = error if _is_written_alone(uncached, reply) else math.inf
        report.largest_error = max(report.largest_error, error)
        report.counts["tokens compared"] += len(reply.tokens)
        if not error <= tolerance:
            report.mismatches.append(f"{error:.4f} in {reply}")
    return report


def _error(graph: ReferenceModel, reply: _Reply) -> float:
    graph.reset()
    rows = graph.read([*reply.task.prompt, *reply.tokens[:-1]], last=len(reply.tokens))
    expected = rows[numpy.arange(len(rows)), reply.tokens]
    errors = abs(expected - reply.logprobs)
    takes_likeliest = _is_greedy(reply.task) and not _is_steered(reply.task)
    return float(numpy.maximum(errors, rows.max(-1) - expected if takes_likeliest else 0).max())


def _is_greedy(task: Generate) -> bool:
    return not task.sampling.temperature and task.sampling.best_of == 1


def _is_steered(task: Generate) -> bool:
    return bool(task.grammar or task.sampling.has_penalty)


def _is_written_alone(uncached: Batching, reply: _Reply) -> bool:
    """Where two tokens tie, a slight bias decides for the reply's."""
    task = replace(reply.task, max_tokens=len(reply.tokens))
    for _ in ("as it is", "with a bias"):
        (expected,) = uncached.complete([task])
        if (shared := _shared(reply.tokens, expected.ids)) == len(reply.tokens):
            return True
        task = replace(task, sampling=replace(task.sampling, logit_bias={reply.tokens[shared]: TOLERANCE}))
    return False


def _shared(tokens: Sequence[int], others: Sequence[int]) -> int:
    return len(commonprefix([list(tokens), list(others)]))  # noqa: RUF071 (not paths)


def _error_with_images(uncached: Batching, reply: _Reply) -> float:
    """The replies are greedy. Where two tokens tie, they may part."""
    task = Generate(reply.task.prompt, len(reply.tokens), 0, Sampling(logprobs=True), images=reply.task.images)
    (expected,) = uncached.complete([task])
    shared = _shared(reply.tokens, expected.ids) + 1
    return float(abs(numpy.subtract(reply.logprobs[:shared], expected.logprobs[:shared])).max())


def _settings(folder: Path, setup: str, caches: bool, arithmetic: Mapping[str, Any]) -> ModelSettings:
    return ModelSettings(
        "model",
        folder,
        device=DEVICE,
        max_context=_CONTEXT_WITH_TOOLS if setup == "tools" else CONTEXT,
        plugin_config={**ON_DEVICE, **arithmetic} | ({"prompt_lookup": True} if setup == "lookup" else {}),
        scheduler=SchedulerSettings(max_num_batched_tokens=STEP_TOKENS, enable_prefix_caching=caches),
        draft=DraftSettings(folder) if setup == "draft" else None,
        enable_draft_tokens=setup in ("copies", "tools") or None,
        enable_device_check=False,  # this is a stricter one
    )


@cache
def _picture(seed: int) -> Picture:
    """Nine fields of colour. Two of the pictures are of one size."""
    width, height = 96 + 64 * (seed % 3), 128
    colours = numpy.random.default_rng(seed).integers(0, 256, (3, 3, 3), numpy.uint8)
    return Picture(width, height, PIL.Image.fromarray(colours).resize((width, height)).tobytes(), b"")


class _Traffic:
    _model: LanguageModel

    def __init__(self, settings: ModelSettings, chance: random.Random, counts: Counter[str]) -> None:
        self._settings, self._chance, self._counts = settings, chance, counts
        self._conversations: deque[list[int]] = deque(maxlen=8)
        self._replies: list[_Reply] = []

    async def run(self, requests: int, clients: int) -> list[_Reply]:
        registry = Registry(ServerSettings(), lambda: Catalog([self._settings]), {TEXT: LanguageModel})
        try:
            await registry.reload()
            async with registry.use(self._settings.name, LanguageModel) as self._model:
                self._model.prompt = self._prompt  # type: ignore[method-assign]
                if self._model.engine.available().limits.backend != "batching":
                    raise RuntimeError("The model does not batch, so there is no cache to test.")
                await asyncio.gather(*(self._client(requests) for _ in range(clients)))
        finally:
            await registry.aclose()
        return self._replies

    async def _prompt(self, request: Request) -> tuple[Prompt, Sequence[PromptImage]]:
        if isinstance(request.prompt, Conversation):
            return await LanguageModel.prompt(self._model, request)
        processor, drawn = self._model.processor, cast(list[int], request.prompt)
        if not processor.vision:
            return Prompt("", drawn), []
        tag = [
            processor.vocabulary.require(token) for token in processor.vocabulary.split(processor.vision.tag.read)[1::2]
        ]
        # With a word after it, as two images may not touch.
        ids = [token for each in drawn for token in ([each] if each >= 0 else [*tag, _WORDS[0]])]
        images = [prompt_images.fitted(_picture(-each), 1, processor.vision) for each in drawn if each < 0]
        return prompt_images.placed(Prompt("", ids), images, processor)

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
            prompt = [*lead, *addition][:_LONGEST_PROMPT]
            if self._model.processor.vision and sum(token < 0 for token in prompt) < 2 and chance.random() < 0.4:
                prompt.insert(chance.choice((len(lead), len(prompt))), -chance.randint(1, _PICTURES))
            yield self._request(prompt)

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
        kind = chance.choice(("n", "grammars", "stop strings", "beams", "pauses", "penalties", *["ordinary"] * 4))
        if min(prompt) < 0:
            self._counts["images"] += 1
            sampling = replace(sampling, temperature=0)
            kind = "ordinary" if kind in ("grammars", "beams", "penalties") else kind
        request = Request(prompt, sampling)
        if kind == "n":
            request = replace(request, n=chance.randint(2, 3))
        elif kind == "grammars":
            request = replace(request, response_format=_GRAMMAR)
        elif kind == "penalties":
            request = replace(request, sampling=replace(sampling, **chance.choice(_PENALTIES)))
        elif kind == "stop strings":
            request = replace(request, stop=["e", "a"], sampling=replace(sampling, max_tokens=12))
        elif kind == "beams" and not self._model.engine.available().limits.speculation:
            request = replace(request, n=2, sampling=replace(sampling, best_of=3))
        elif kind == "pauses" and len(prompt) <= CONTEXT // 8:  # one KV reservation, in a cache of four contexts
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
        turn, *_ = await self._model._plan(request)
        calls: list[ToolCall] = []
        async with self._model.generate(request) as generation:
            async for choice, event in generation:
                if isinstance(event, TokenLogprob):
                    logprobs[choice].append(event.logprob)
                elif isinstance(event, ToolCall):
                    calls.append(event)
                elif isinstance(event, Finished):
                    self._replies.append(_Reply(turn.task, event.tokens, logprobs[choice]))
                    self._remember(request, event, calls)

    def _remember(self, request: Request, end: Finished, calls: list[ToolCall]) -> None:
        self._conversations.append([*cast(list[int], request.prompt), *end.tokens])


class _CopyTraffic(_Traffic):
    """A real model goes on with a text that repeats, and so accepts some of the draft tokens that copy it."""

    def _text(self, length: int) -> list[int]:
        phrase = super()._text(self._chance.randint(3, 12))
        return [token if self._chance.random() < 0.95 else _WORDS[0] for token in (phrase * length)[:length]]

    def _request(self, prompt: list[int]) -> Request:
        request = super()._request(prompt)
        if self._chance.random() < 0.3 or request.sampling.best_of > 1:
            return request
        sampling = replace(request.sampling, max_tokens=self._chance.randrange(8, 40), seed=None)
        return replace(request, sampling=sampling)


class _ToolTraffic(_Traffic):
    """Conversations with tools, whose syntax and likely values are proposed as draft tokens. Some go on from a call."""

    _history: Sequence[Message] = ()

    def _round(self) -> Iterator[Request]:
        chance = self._chance
        question = Message("user", chance.choice(_QUESTIONS).format(*chance.sample(_CITIES, 2)))
        history = self._history if len(self._history) < 4 and chance.random() < 0.5 else ()
        self._counts["follow-ups"] += bool(history)
        tools = [_tool("get_weather", "city", "unit"), _tool("get_time", "city")]
        sampling = Sampling(max_tokens=64, temperature=chance.choice((0, 0, 0.7)), logprobs=True)
        kind = chance.choice(("ordinary", "strict", "required", "named", "penalties", "seeds"))
        self._counts[kind] += 1
        if kind == "penalties":
            sampling = replace(sampling, **chance.choice(_PENALTIES))
        elif kind == "seeds":
            sampling = replace(sampling, temperature=0.7, seed=chance.randrange(2**32))
        choices: dict[str, ToolChoice] = {"required": "required", "named": NamedTool(tools[0].name)}
        tools = [replace(tool, strict=kind == "strict") for tool in tools]
        # Without retries, whose hidden turns have other prompts.
        conversation, choice = Conversation([*history, question], tools), choices.get(kind, "auto")
        yield Request(conversation, sampling, tool_choice=choice, tool_call_retries=0)

    def _remember(self, request: Request, end: Finished, calls: list[ToolCall]) -> None:
        self._counts["calls"] += len(calls)
        results = [Message("tool", '{"value": 12}', tool_call_id=call.id, name=call.name) for call in calls]
        asked = cast(Conversation, request.prompt).messages
        self._history = [*asked, Message("assistant", tool_calls=calls), *results] if calls else ()


def _tool(name: str, *parameters: str) -> Tool:
    schema = {"type": "object", "properties": {key: {"type": "string"} for key in parameters}, "required": ["city"]}
    return Tool(name, f"{name.replace('_', ' ').capitalize()} in a city.", schema)
