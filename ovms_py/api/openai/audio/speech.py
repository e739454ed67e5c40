"""Speech as OpenAI and OVMS serve it, and the lists of its models and voices as Open WebUI reads them."""

import asyncio
import base64
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Literal

from fastapi import Response
from pydantic import Field
from typing_extensions import TypedDict

from ovms_py.api.http.body import RequestModel
from ovms_py.api.http.routing import HttpRequest, json_router, registry_of
from ovms_py.api.http.streaming import SSE, EventStream, Framing
from ovms_py.api.http.wire import JsonResponse
from ovms_py.api.openai.audio.names import model_for, models_of
from ovms_py.api.openai.errors import error_body
from ovms_py.errors import SetupError
from ovms_py.model_files.voices import Voices, voices_of
from ovms_py.serving.registry import Registry
from ovms_py.speech.audio.encoding import FORMATS, encode
from ovms_py.speech.synthesis.model import SpeechModel
from ovms_py.speech.synthesis.sentences import phrases

router = json_router()

_SHORT = 200  # characters, which take no time to split
_DELTA_BYTES = 3 * 2**13  # some clients read no line of more than 64 KiB


class VoiceId(RequestModel):
    id: str


class SpeechRequest(RequestModel):
    model: str | None = Field(None, description="Without one, or for one of OpenAI's, the first that is served.")
    input: str
    voice: str | VoiceId | None = Field(None, description="One of GET audio/voices, or one of OpenAI's.")
    language: str | None = Field(None, description="By default, that of the voice.")
    speed: float = 1
    instructions: str = Field("", description="Has no effect, as with OpenAI's tts-1.")
    response_format: Literal["mp3", "opus", "aac", "flac", "wav", "pcm"] | None = Field(
        None, description="By default mp3. Under /v3 it is wav, as in OVMS."
    )
    stream_format: Literal["audio", "sse"] = "audio"
    stream: bool = Field(True, description="False waits for the whole file, whose header then gives its length.")


class Entry(TypedDict):
    id: str
    name: str


class Voice(Entry):
    language: str


class VoiceList(TypedDict):
    voices: list[Voice]
    default: str
    aliases: dict[str, str]


class AudioModelList(TypedDict):
    models: list[Entry]


_MEDIA_TYPES = [SSE.media_type, *(format.media_type for format in FORMATS.values())]


@router.post(
    "/audio/speech",
    response_class=Response,
    responses={200: {"description": "The sound.", "content": {name: {"schema": {}} for name in _MEDIA_TYPES}}},
)
async def speech(body: SpeechRequest, http: HttpRequest) -> Response:
    """A text, read aloud. The sound begins once its first sentence is ready."""
    registry, voice = registry_of(http), body.voice.id if isinstance(body.voice, VoiceId) else body.voice
    format = body.response_format or ("wav" if http.scope["path"].startswith("/v3/audio/") else "mp3")

    async def file() -> AsyncGenerator[bytes, None]:
        async with registry.use(model_for(registry, body.model, SpeechModel.kind), SpeechModel) as model:
            # One phrase has nothing to stream, so its header may as well give its length.
            is_whole = not body.stream or (len(body.input) < _SHORT and len(phrases(body.input, "en")) <= 1)
            spoken = model.speak(body.input, voice=voice, language=body.language, speed=body.speed, stream=body.stream)
            async with (
                aclosing(spoken),
                aclosing(encode(spoken, format, model.sample_rate, is_whole=is_whole)) as pieces,
            ):
                async for piece in pieces:
                    yield piece

    async def write_audio(stream: EventStream) -> None:
        async with aclosing(file()) as pieces:
            async for piece in pieces:
                await stream.send([{"audio": piece}])

    async def write_events(stream: EventStream) -> None:
        async with aclosing(file()) as pieces:
            async for piece in pieces:
                parts = (piece[at : at + _DELTA_BYTES] for at in range(0, len(piece), _DELTA_BYTES))
                await stream.send(
                    {"type": "speech.audio.delta", "audio": base64.b64encode(it).decode()} for it in parts
                )
        # These models read characters, and write no tokens.
        usage = {"input_tokens": len(body.input), "output_tokens": 0, "total_tokens": len(body.input)}
        await stream.send([{"type": "speech.audio.done", "usage": usage}])

    media_type = FORMATS[format].media_type
    if body.stream_format == "sse":
        return EventStream(write_events, SSE, on_error=lambda error: [dict(error_body(error))])
    if body.stream:
        return EventStream(write_audio, Framing(media_type, lambda event: event["audio"]), on_error=None)
    return Response(b"".join([piece async for piece in file()]), media_type=media_type)


@router.get("/audio/models", response_model=AudioModelList)
async def audio_models(http: HttpRequest) -> Response:
    """The models that speak."""
    names = models_of(registry_of(http), SpeechModel.kind)
    return JsonResponse(AudioModelList(models=[Entry(id=name, name=name) for name in names]))


@router.get("/audio/voices", response_model=VoiceList)
async def audio_voices(http: HttpRequest, model: str | None = None) -> Response:
    """A model's voices, and the one that stands for each of OpenAI's."""
    registry = registry_of(http)
    voices = await _voices(registry, model_for(registry, model, SpeechModel.kind))
    listed = [Voice(id=name, name=name, language=voices.language(name)) for name in voices.names]
    return JsonResponse(VoiceList(voices=listed, default=voices.default, aliases=voices.aliases))


async def _voices(registry: Registry, name: str) -> Voices:
    """Clients ask as they open, and a load might evict another model. So only a fault leads to one, which names it."""
    folder, settings = (await registry.describe(name)).folder, registry.settings_of(name)
    if settings.kind == SpeechModel.kind:
        with suppress(SetupError):
            return await asyncio.to_thread(voices_of, folder, settings)
    async with registry.use(name, SpeechModel) as model:
        return model.voices
