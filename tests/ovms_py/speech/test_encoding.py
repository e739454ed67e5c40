import asyncio
import io
import wave

import numpy as np
import pytest

from ovms_py.speech.audio.encoding import FORMATS, encode
from tests.ovms_py.speech.audio_files import decoded, pitch_of, tone


def encoded(format, rate=24_000, **options):
    """The bytes that each of two tones gave, and those that came after."""
    parts = []

    async def tones():
        for pitch in (440, 660):
            parts.append(b"")
            yield tone(1, rate, pitch)
        parts.append(b"")

    async def collect():
        async for piece in encode(tones(), format, rate, **options):
            parts[-1] += piece

    asyncio.run(collect())
    return parts


@pytest.mark.parametrize("rate", [16_000, 24_000])
@pytest.mark.parametrize("format", sorted(FORMATS.keys() - {"pcm"}))
def test_a_sentence_can_be_played_before_the_next_is_made_and_all_are_one_file(format, rate):
    parts = encoded(format, rate)
    first, whole = decoded(parts[0]), decoded(b"".join(parts))
    assert len(first) > 0.8 * 16_000 and len(whole) / 16_000 == pytest.approx(2.04, abs=0.05)
    assert [pitch_of(half) for half in (first, whole[-14_000:])] == pytest.approx([440, 660], abs=2)


@pytest.mark.parametrize("rate", [16_000, 24_000])
def test_pcm_is_at_24_khz_and_wav_is_the_same_after_44_bytes(rate):
    pcm, wav = (b"".join(encoded(format, rate)) for format in ("pcm", "wav"))
    assert len(pcm) == 2 * 48_000 and wav[44:] == pcm
    assert np.allclose(np.frombuffer(pcm, "<i2")[100:23_900] / 32768, tone(1, 24_000)[100:23_900], atol=0.002)
    with wave.open(io.BytesIO(wav)) as file:
        assert file.getparams()[:3] == (1, 2, 24_000) and file.readframes(50_000) == pcm


def test_a_whole_file_says_how_long_it_is():
    with wave.open(io.BytesIO(encoded("wav", is_whole=True)[-1])) as file:
        assert file.getnframes() == 48_000
    assert int.from_bytes(encoded("flac", is_whole=True)[-1][22:26]) == 48_000
