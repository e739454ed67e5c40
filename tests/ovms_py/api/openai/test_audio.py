"""The parts of the audio routes that need no model."""

import asyncio
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest

from ovms_py.api import limits
from ovms_py.api.http.streaming import EventStream, Framing
from ovms_py.api.openai.audio import upload
from ovms_py.api.openai.audio.subtitles import srt, vtt
from ovms_py.api.openai.audio.transcriptions import TranscriptionForm
from ovms_py.api.openai.audio.upload import Upload
from ovms_py.errors import Overloaded, Unavailable


def test_subtitles_count_hours_and_keep_text_as_text():
    segments = [SimpleNamespace(start=59.9996, end=3723.04, text=" a <b> &\n\nc --> d")]
    assert srt(segments) == "1\n00:01:00,000 --> 01:02:03,040\na <b> & c → d\n\n"
    assert vtt(segments) == "WEBVTT\n\n00:01:00.000 --> 01:02:03.040\na &lt;b&gt; &amp; c --&gt; d\n\n"


def test_the_newer_fields_become_a_language_and_a_prompt():
    form = TranscriptionForm(languages=["de"], prompt="Hallo.", keywords=["Küche", "Flur"])
    assert (request := form.request(translate=False)).language == "de" and request.prompt == "Hallo. Küche, Flur"
    assert TranscriptionForm(languages=["de", "fr"]).request(translate=False).language is None


def test_uploads_share_their_room_give_it_back_and_leave_some_to_short_ones(monkeypatch):
    async def decode(file, on_growth):
        on_growth(99_000)

    monkeypatch.setattr(upload, "MAX_SAMPLES", 0)
    monkeypatch.setattr(limits, "ORDINARY_AUDIO_BYTES", 1000)
    with ExitStack() as stack:
        first, second, short, last = (stack.enter_context(closing(Upload(100_000))) for _ in range(4))
        first.write(bytes(100_000))
        with pytest.raises(Overloaded):
            second.write(bytes(2000))
        short.write(bytes(1000))
        first.close()
        last.write(bytes(2000))
        with pytest.raises(Overloaded):  # the file fits, and its samples do not
            asyncio.run(last.samples(SimpleNamespace(decode=decode)))
    assert not upload._sizes


def test_sound_that_fails_midway_does_not_end_as_if_it_were_whole():
    sent = []

    async def write(stream):
        await stream.send([{"audio": b"one"}])
        raise Unavailable("The worker died.")

    async def send(message):
        sent.append(message)

    stream = EventStream(write, Framing("audio/pcm", lambda event: event["audio"]), on_error=None)
    asyncio.run(stream({}, asyncio.Event().wait, send))
    assert [(message["body"], message["more_body"]) for message in sent[1:]] == [(b"one", True)]
