"""Transcriptions and translations, as OpenAI and OVMS serve them."""

import asyncio
import json
import math
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Annotated, Any, Literal

from fastapi import Depends, Response
from fastapi.responses import PlainTextResponse
from pydantic import Field, field_validator

from ovms_py.api.fields import Name, refuse
from ovms_py.api.http.body import RequestModel
from ovms_py.api.http.form import describe_form, read_form
from ovms_py.api.http.routing import HttpRequest, json_router, registry_of, settings_of, while_connected
from ovms_py.api.http.streaming import SSE, EventStream
from ovms_py.api.http.wire import Json, JsonResponse
from ovms_py.api.openai.audio.names import model_for
from ovms_py.api.openai.audio.subtitles import srt, vtt
from ovms_py.api.openai.audio.upload import Upload
from ovms_py.api.openai.errors import error_body
from ovms_py.engine.protocol import Samples
from ovms_py.errors import invalid
from ovms_py.speech.transcription.model import TranscriptionModel, TranscriptionRequest
from ovms_py.speech.transcription.transcript import Segment, Transcript

router = json_router()

_AUDIO_TOKENS_A_SECOND = 50  # what Whisper's encoder gives its decoder
NoSpeakers = Annotated[None, refuse("Whisper does not tell speakers apart")]


class TranscriptionForm(RequestModel):
    model: Name | None = Field(None, description="Without one, or for one of OpenAI's, the first that is served.")
    language: Name | None = Field(None, description="The language that is spoken. Without one, it is detected.")
    languages: list[Name] = Field([], description="A single one stands for `language`. With more, it is detected.")
    prompt: str = Field("", description="The text before this audio, or an example of its style.")
    keywords: list[str] = Field([], description="Words to expect. They are added to the prompt.")
    temperature: float = Field(0, ge=0, le=2)
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    timestamp_granularities: list[Literal["segment", "word"]] = Field([])
    stream: bool = False
    chunking_strategy: Literal["auto"] = "auto"
    include: Annotated[None, refuse("the engine gives no log-probabilities for speech")] = None
    known_speaker_names: NoSpeakers = None
    known_speaker_references: NoSpeakers = None

    @field_validator("chunking_strategy", mode="before")
    @classmethod
    def _untuned(cls, given: Any) -> Any:
        with suppress(ValueError, TypeError, RecursionError):  # some clients send the object as JSON
            given = json.loads(given)
        if given not in ("auto", {"type": "server_vad"}):
            raise ValueError("not supported: the voice detector cannot be tuned. Use auto")
        return "auto"

    @property
    def granularities(self) -> list[Literal["segment", "word"]]:
        return self.timestamp_granularities or (["segment"] if self.response_format == "verbose_json" else [])

    def request(self, *, translate: bool) -> TranscriptionRequest:
        is_subtitles = self.response_format in ("srt", "vtt")
        if self.stream and is_subtitles:
            raise invalid("response_format", "subtitles cannot be streamed. Use json, or leave out stream")
        return TranscriptionRequest(
            language=self.language or (self.languages[0] if len(self.languages) == 1 else None),
            translate=translate,
            prompt=" ".join(filter(None, [self.prompt, ", ".join(self.keywords)])),
            temperature=self.temperature,
            timestamps=is_subtitles or bool(self.granularities),
        )


async def _upload(http: HttpRequest) -> AsyncIterator[Upload]:
    """As a dependency, it outlasts a streamed reply."""
    upload = Upload(settings_of(http).max_audio_bytes)
    try:
        yield upload
    finally:
        upload.close()


_DESCRIPTION: Json = {"openapi_extra": describe_form(TranscriptionForm), "responses": SSE.responses}


@router.post("/audio/transcriptions", **_DESCRIPTION)
async def transcriptions(http: HttpRequest, upload: Annotated[Upload, Depends(_upload)]) -> Response:
    """The words of a recording."""
    return await _respond(http, upload, translate=False)


@router.post("/audio/translations", **_DESCRIPTION)
async def translations(http: HttpRequest, upload: Annotated[Upload, Depends(_upload)]) -> Response:
    """The words of a recording, in English."""
    return await _respond(http, upload, translate=True)


async def _respond(http: HttpRequest, upload: Upload, *, translate: bool) -> Response:
    form = await read_form(http, TranscriptionForm, upload.write, upload.max_file_bytes)
    registry, request = registry_of(http), form.request(translate=translate)

    @asynccontextmanager
    async def prepared() -> AsyncIterator[tuple[TranscriptionModel, Samples]]:
        async with registry.use(model_for(registry, form.model, TranscriptionModel.kind), TranscriptionModel) as model:
            model.check(request)
            yield model, await upload.samples(model.decoder)

    async def whole() -> Response:
        async with prepared() as (model, samples):
            transcript = await model.transcribe(samples, request)
        return await asyncio.to_thread(_reply, transcript, form, translate=translate)

    async def write(stream: EventStream) -> None:
        async with prepared() as (model, samples), aclosing(model.stream(samples, request)) as pieces:
            await stream.send(())
            async for piece in pieces:
                await stream.send([_event(piece, form)])

    if form.stream:
        return EventStream(write, SSE, on_error=lambda error: [dict(error_body(error))])
    response: Response = await while_connected(http.receive, whole())
    return response


def _reply(transcript: Transcript, form: TranscriptionForm, *, translate: bool) -> Response:
    body = _body(transcript, form) | {"usage": {"type": "duration", "seconds": math.ceil(transcript.duration)}}
    match form.response_format:
        case "json":
            return JsonResponse(body)
        case "verbose_json":
            task, language = ("translate", "english") if translate else ("transcribe", transcript.language_name)
            return JsonResponse({"task": task, "language": language, "duration": transcript.duration} | body)
        case "text":
            return PlainTextResponse(transcript.text + "\n")
        case "srt":
            return PlainTextResponse(srt(transcript.segments))
        case "vtt":
            return PlainTextResponse(vtt(transcript.segments))


def _event(piece: str | Transcript, form: TranscriptionForm) -> Json:
    if isinstance(piece, str):
        return {"type": "transcript.text.delta", "delta": piece}
    # OpenAI's event has no usage in seconds.
    heard, written = math.ceil(piece.duration * _AUDIO_TOKENS_A_SECOND), piece.tokens
    usage = {"type": "tokens", "input_tokens": heard, "output_tokens": written, "total_tokens": heard + written}
    return {"type": "transcript.text.done", **_body(piece, form), "usage": usage}


def _body(transcript: Transcript, form: TranscriptionForm) -> Json:
    """As in OVMS, timestamps need no verbose_json."""
    body: Json = {"text": transcript.text, "languages": [{"code": transcript.language}] if transcript.language else []}
    if "segment" in form.granularities:
        body["segments"] = [_segment(index, segment) for index, segment in enumerate(transcript.segments)]
    if "word" in form.granularities:
        body["words"] = [{"word": word.text, "start": word.start, "end": word.end} for word in transcript.words]
    return body


def _segment(index: int, segment: Segment) -> Json:
    return {
        "id": index,
        "start": segment.start,
        "end": segment.end,
        "text": segment.text,
        "tokens": list(segment.tokens),
        "temperature": segment.temperature,
        "compression_ratio": segment.compression_ratio,
        "no_speech_prob": segment.no_speech_prob,
        # The engine tells neither of these, and typed clients fail without a number.
        "seek": 0,
        "avg_logprob": 0.0,
    }
