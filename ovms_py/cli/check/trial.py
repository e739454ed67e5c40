"""One model on one device, put through what an agent would ask of it. It runs in a worker, as it would in a server."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from io_processing import Tool, ToolCall
from io_processing.conversation import Conversation, Message
from ovms_py.cli.server import MODEL_TYPES
from ovms_py.engine.genai.speech.whisper import trial_task
from ovms_py.engine.process import resident_bytes
from ovms_py.engine.protocol import Samples, Sampling
from ovms_py.errors import InvalidRequest, RequestError, SetupError
from ovms_py.kinds import EMBEDDINGS, RERANK, SPEECH_TO_TEXT, TEXT, TEXT_TO_SPEECH, Kind
from ovms_py.memory import MemoryShare, host_memory
from ovms_py.model_files.fingerprint import Fingerprint
from ovms_py.scoring.models import EmbeddingModel, RerankModel
from ovms_py.serving.model import Model, ModelVersion
from ovms_py.settings import ModelSettings, ServerSettings
from ovms_py.speech.synthesis.model import SpeechModel
from ovms_py.speech.transcription.model import TranscriptionModel, TranscriptionRequest
from ovms_py.text.generation import Generation
from ovms_py.text.language_model import LanguageModel
from ovms_py.text.request import Request

T = TypeVar("T")

_ROUNDS = 2  # a GPU's first compiles kernels for each new shape
_PROMPT_TOKENS, _REPLY_TOKENS, _CALL_TOKENS = 600, 48, 256
_SAMPLE_SECONDS = 0.1
_ROOMS, _STATES = ["kitchen", "bedroom", "garage"], ["on", "off"]
_LIGHT = Tool(
    "set_light",
    "Turn the light in a room on or off.",
    {
        "type": "object",
        "properties": {"room": {"type": "string", "enum": _ROOMS}, "state": {"type": "string", "enum": _STATES}},
        "required": ["room", "state"],
        "additionalProperties": False,
    },
)
_ORDERS = (("kitchen", "on"), ("garage", "off"), ("bedroom", "on"))


@dataclass
class Measurements:
    """None is what was not reached, or does not apply to this model."""

    error: str | None = None
    backend: str | None = None
    load_seconds: float | None = None
    agreement: str | None = None  # with the CPU
    tool_call: bool | None = None  # whether the model made each call rightly, unaided
    forced_call: bool | None = None  # whether a forced call fitted its schema
    reuse: float | None = None  # the share of a second turn's prompt that came from the prefix cache
    prompt_tokens_per_second: float | None = None
    reply_tokens_per_second: float | None = None
    audio_seconds_per_second: float | None = None  # heard or spoken
    peak_memory_bytes: int = 0  # the worker's resident memory
    work_seconds: float | None = None  # of the quickest round of requests, which are the same for every device
    calls: list[Any] = field(default_factory=list)


async def measure(settings: ModelSettings) -> Measurements:
    found = Measurements()
    try:
        version = ModelVersion.read(Fingerprint.take(replace(settings, repeats_checks=True)))
        await _run(MODEL_TYPES[settings.kind](version, ServerSettings()), found)
    except (SetupError, RequestError) as error:
        found.error = str(error)
    return found


async def _run(model: Model, found: Measurements) -> None:
    started, watcher = time.perf_counter(), asyncio.create_task(_watch_memory(model, found))
    try:
        await model.start(MemoryShare(host_memory().free))
        try:
            limits = model.engine.scheduler.limits
            found.load_seconds = time.perf_counter() - started
            found.backend, found.agreement = limits.backend, limits.agreement
            await _TRIALS[model.kind](model, found)
        finally:
            await model.aclose()
    finally:
        watcher.cancel()


async def _watch_memory(model: Model, found: Measurements) -> None:
    while True:
        await asyncio.sleep(_SAMPLE_SECONDS)
        with suppress(AttributeError):  # it has no worker yet
            found.peak_memory_bytes = max(found.peak_memory_bytes, resident_bytes(model.engine.pid))


async def _write(model: LanguageModel, found: Measurements) -> None:
    has_tools = bool(model.processor.builders and model.processor.output_format.tool_parser)
    rounds = []
    for round_number in range(_ROUNDS):
        started = time.perf_counter()
        await _two_turns(model, found, round_number)
        if has_tools:
            found.calls = [await _calls(model, f"Turn the {room} light {state}.") for room, state in _ORDERS]
        rounds.append(time.perf_counter() - started)
    found.work_seconds = min(rounds)
    if has_tools:
        found.tool_call = found.calls == [[_call(*order)] for order in _ORDERS]
        with suppress(InvalidRequest):  # these settings allow no grammar
            forced = await _calls(model, "It is getting dark.", tool_choice="required", parallel_tool_calls=False)
            found.forced_call = forced in ([_call(room, state)] for room in _ROOMS for state in _STATES)


async def _two_turns(model: LanguageModel, found: Measurements, round_number: int) -> None:
    """A first turn that is in no cache, and a second that goes on from it."""
    limits = model.engine.scheduler.limits
    room = min(filter(None, (model.processor.context_length, limits.max_prompt, limits.cache_tokens, 2**20)))
    prompt = list(model.processor.render_text(_notes(round_number, _PROMPT_TOKENS)).ids)
    prompt = prompt[: min(_PROMPT_TOKENS, room // 2)]
    # Sampled, since a greedy reply may repeat the prompt, and draft tokens would then flatter the speed.
    sampling = Sampling(min(_REPLY_TOKENS, room // 4), temperature=1, seed=1, ignore_eos=True)
    first, _ = await _generate(model, Request(prompt, sampling))
    meter = first.choices[0].meter
    assert meter.first_token_at and meter.last_token_at
    found.prompt_tokens_per_second = (len(prompt) - first.cached_tokens) / (meter.first_token_at - meter.started)
    if later := meter.generated_tokens - meter.first_tokens:
        found.reply_tokens_per_second = later / (meter.last_token_at - meter.first_token_at)
    history = [*prompt, *first.finished[0].tokens, *prompt[:8]]
    second, _ = await _generate(model, Request(history, replace(sampling, max_tokens=1)))
    found.reuse = second.cached_tokens / len(history)


async def _calls(model: LanguageModel, question: str, **options: Any) -> list[Any]:
    tool = replace(_LIGHT, strict=bool(options))
    conversation = Conversation([Message("user", question)], [tool], {"enable_thinking": False})
    _, calls = await _generate(model, Request(conversation, Sampling(_CALL_TOKENS, temperature=0), **options))
    return [[call.name, json.loads(call.arguments)] for call in calls]


def _call(room: str, state: str) -> list[Any]:
    return [_LIGHT.name, {"room": room, "state": state}]


async def _generate(model: LanguageModel, request: Request) -> tuple[Generation, Sequence[ToolCall]]:
    async with model.generate(request) as generation:
        return generation, [event async for _, event in generation if isinstance(event, ToolCall)]


async def _score(model: EmbeddingModel | RerankModel, found: Measurements) -> None:
    texts = [_notes(number, 40) for number in range(16)]
    scored, found.work_seconds = await _timed(
        lambda: model.embed(texts) if isinstance(model, EmbeddingModel) else model.rerank("Which?", texts)
    )
    found.prompt_tokens_per_second = scored.prompt_tokens / found.work_seconds


async def _listen(model: TranscriptionModel, found: Measurements) -> None:
    samples = trial_task().samples
    transcript, found.work_seconds = await _timed(lambda: model.transcribe(samples, TranscriptionRequest()))
    found.audio_seconds_per_second = transcript.duration / found.work_seconds
    if not transcript.text:
        found.error = "it heard no words in a spoken sentence"


async def _speak(model: SpeechModel, found: Measurements) -> None:
    async def phrases() -> list[Samples]:
        return [samples async for samples in model.speak("The kitchen light is on, and the garage is dark.")]

    spoken, found.work_seconds = await _timed(phrases)
    found.audio_seconds_per_second = sum(map(len, spoken)) / model.sample_rate / found.work_seconds
    if not any(samples.any() for samples in spoken):
        found.error = "it made no sound"


async def _timed(work: Callable[[], Awaitable[T]]) -> tuple[T, float]:
    """With the seconds of its quickest round."""
    rounds = []
    for _ in range(_ROUNDS):
        started, result = time.perf_counter(), await work()
        rounds.append(time.perf_counter() - started)
    return result, min(rounds)


def _notes(number: int, words: int) -> str:
    """Texts of different numbers differ from their first token on."""
    days = (f"On day {day} the {_ROOMS[day % 3]} light was {_STATES[day % 5 % 2]}." for day in range(words // 8))
    return " ".join([f"{number}.", *days])


_TRIALS: dict[Kind, Callable[[Any, Measurements], Awaitable[None]]] = {
    TEXT: _write,
    EMBEDDINGS: _score,
    RERANK: _score,
    SPEECH_TO_TEXT: _listen,
    TEXT_TO_SPEECH: _speak,
}
