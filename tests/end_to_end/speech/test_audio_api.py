"""The audio routes, through the clients that people use."""

import asyncio
import base64
import io
import json
import re
import wave

import numpy as np
import openai
import pytest
from agents import voice
from websockets import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from scripts.support.speech import KOKORO, WHISPER, spoken, wav
from tests.ovms_py.speech.audio_files import decoded, recorded, silent_flac

pytestmark = pytest.mark.slow

COMMAND = "Turn on the kitchen light."
TWO_SENTENCES = "The door is locked. It is raining."


def words(text):
    return re.findall(r"\w+", text.lower())


@pytest.fixture(scope="module")
def audio(speech_server):
    """It holds each reply to the SDK's own types."""
    url = f"{speech_server.url}/v1"
    return openai.OpenAI(base_url=url, api_key="unused", max_retries=0, _strict_response_validation=True).audio


@pytest.fixture(scope="module")
def command():
    return "command.wav", wav(spoken(COMMAND))


@pytest.mark.parametrize("recorder", ["mp3", "Chrome's webm", "m4a, index last"])
def test_openais_name_reaches_the_model_and_the_name_of_the_file_does_not_matter(audio, recorder):
    reply = audio.transcriptions.create(model="whisper-1", file=("a.wav", recorded(spoken(COMMAND), recorder)))
    assert words(reply.text) == words(COMMAND)
    assert (reply.languages[0].code, reply.usage.type, reply.usage.seconds) == (
        "en",
        "duration",
        pytest.approx(2, abs=1),
    )


def test_the_five_formats_and_the_stream_agree(audio, command):
    def ask(**fields):
        return audio.transcriptions.create(model=WHISPER, file=command, language="en", **fields)

    verbose = ask(response_format="verbose_json", timestamp_granularities=["word", "segment"])
    text, (segment,) = verbose.text, verbose.segments
    assert words(text) == words(COMMAND) and " ".join(word.word for word in verbose.words) == text
    assert (verbose.language, verbose.duration) == ("english", pytest.approx(len(spoken(COMMAND)) / 16_000, abs=0.01))
    assert 0 <= segment.start < segment.end <= verbose.duration
    times = f"00:00:{segment.start:06.3f} --> 00:00:{segment.end:06.3f}"
    assert ask(response_format="srt") == f"1\n{times.replace('.', ',')}\n{text}\n\n"
    assert ask(response_format="vtt") == f"WEBVTT\n\n{times}\n{text}\n\n"
    assert ask(response_format="text") == f"{text}\n"
    *deltas, done = ask(stream=True, chunking_strategy={"type": "server_vad"})
    assert "".join(event.delta for event in deltas) == done.text == text and done.usage.output_tokens >= 5


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_translation(audio, command):
    reply = audio.translations.create(model="whisper-1", file=command, response_format="verbose_json")
    assert words(reply.text) == words(COMMAND) and reply.language == "english" and reply.segments


def test_ovms_gives_timestamps_in_plain_json_and_speaks_wav(speech_server, command):
    form = {"timestamp_granularities[]": "word", "temperature": "0.0"}
    reply = speech_server.http.post("/v3/audio/transcriptions", data=form, files={"file": command}).json()
    assert words(" ".join(word["word"] for word in reply["words"])) == words(COMMAND) and "segments" not in reply
    sound = speech_server.http.post("/v3/audio/speech", json={"model": KOKORO, "input": "Hello.", "language": "en-us"})
    with wave.open(io.BytesIO(sound.content)) as file:
        assert sound.headers["content-type"] == "audio/wav" and 2 * file.getnframes() == len(sound.content) - 44


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("include", ["logprobs"]),
        ("known_speaker_names", ["agent"]),
        ("known_speaker_references", ["data:audio/wav;base64,"]),
        ("response_format", "diarized_json"),
        ("chunking_strategy", {"type": "server_vad", "threshold": 0.9}),
        ("timestamp_granularities", ["letter"]),
        ("temperature", -1),
        ("language", "Klingon"),
        ("model", KOKORO),
        ("file", ("a.mp3", b"Not audio.")),
        ("file", ("a.flac", silent_flac(5))),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("stream", [False, True])
def test_what_cannot_be_transcribed_is_refused_by_name(audio, command, field, value, stream):
    with pytest.raises(openai.BadRequestError) as caught:
        audio.transcriptions.create(**{"model": WHISPER, "file": command, "stream": stream, field: value})
    assert caught.value.param.startswith(field)


def test_a_misspelt_model_is_not_replaced(audio, command):
    with pytest.raises(openai.NotFoundError, match=WHISPER):
        audio.transcriptions.create(model="wisper", file=command)


def test_a_foreign_page_cannot_post_a_form(speech_server, command):
    for origin in ("https://example.com", "null"):
        reply = speech_server.http.post("/v1/audio/transcriptions", files={"file": command}, headers={"origin": origin})
        assert reply.status_code == 403


def test_speech_is_an_mp3_that_whisper_understands_and_neither_is_logged(speech_server, audio):
    reply = audio.speech.create(model="tts-1", voice="alloy", input=TWO_SENTENCES, instructions="Be kind.")
    assert reply.response.headers["content-type"] == "audio/mpeg"
    heard = audio.transcriptions.create(model="gpt-transcribe", file=("secret.mp3", reply.content), keywords=["rain"])
    assert words(heard.text) == words(TWO_SENTENCES)
    assert not re.search(r"(?i)\bdoor|\brain|secret|be kind", speech_server.log)


def test_events_carry_a_file_at_the_speed_that_was_asked_for(audio):
    def ask(**fields):
        return audio.speech.create(model=KOKORO, voice={"id": "af_heart"}, input="Good morning.", **fields).content

    events = ask(response_format="opus", stream_format="sse", speed=2).decode()
    *deltas, done = map(json.loads, re.findall("^data: (.*)", events, re.MULTILINE))
    assert {event["type"] for event in deltas} == {"speech.audio.delta"} and done["type"] == "speech.audio.done"
    fast = decoded(b"".join(base64.b64decode(event["audio"]) for event in deltas))
    pcm = ask(response_format="pcm", extra_body={"stream": False})
    assert (len(fast) / 16_000) / (len(pcm) / 48_000) == pytest.approx(0.5, abs=0.12)


@pytest.mark.parametrize(
    ("field", "value"),
    [("input", ""), ("voice", "nobody"), ("speed", 5), ("response_format", "ogg"), ("model", WHISPER)],
)
@pytest.mark.parametrize("stream_format", ["audio", "sse"])
def test_what_cannot_be_spoken_is_refused_by_name(audio, field, value, stream_format):
    with pytest.raises(openai.BadRequestError) as caught:
        audio.speech.create(
            **{"model": KOKORO, "voice": "alloy", "input": "Hi.", field: value}, stream_format=stream_format
        )
    assert caught.value.param == field


def test_the_agents_sdks_voice_pipeline_is_told_to_name_a_speech_model_and_then_works(speech_server):
    heard = []

    class Workflow(voice.VoiceWorkflowBase):
        async def run(self, transcription):
            heard.append(words(transcription))
            yield "Done."

    async def converse(**options):
        async with openai.AsyncOpenAI(base_url=f"{speech_server.url}/v1", api_key="unused") as client:
            provider = voice.OpenAIVoiceModelProvider(openai_client=client)
            config = voice.VoicePipelineConfig(model_provider=provider, tracing_disabled=True)
            pipeline = voice.VoicePipeline(workflow=Workflow(), config=config, **options)
            result = await pipeline.run(voice.AudioInput(spoken(COMMAND), frame_rate=16_000))
            return [event.data async for event in result.stream() if event.type == "voice_stream_event_audio"]

    with pytest.raises(ConnectionClosed, match='tts_model="tts-1"'):
        asyncio.run(converse())
    assert np.concatenate(asyncio.run(converse(tts_model="tts-1"))).std() > 100
    assert heard == [words(COMMAND)] * 2
    with pytest.raises(InvalidStatus, match="403"):
        connect(f"ws://127.0.0.1:{speech_server.port}/v1/realtime", origin="https://example.com")


def test_open_webui_finds_the_models_and_the_voices(speech_server):
    assert speech_server.http.get("/v1/audio/models").json() == {"models": [{"id": KOKORO, "name": KOKORO}]}
    listed = speech_server.http.get("/v1/audio/voices").json()
    names = {each["id"]: each["name"] for each in listed["voices"]}
    assert names["af_heart"] == "af_heart" and listed["aliases"]["alloy"] in names
