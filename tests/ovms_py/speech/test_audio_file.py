import io
import socket
import struct

import av
import numpy as np
import pytest

from ovms_py.errors import InvalidRequest
from ovms_py.speech.audio.audio_file import read_samples
from tests.ovms_py.speech.audio_files import (
    RECORDERS,
    decoded,
    float_wav,
    pitch_of,
    recorded,
    referring_m4a,
    silent_flac,
    tone,
    with_packets_at,
)


def refusal(data):
    with pytest.raises(InvalidRequest) as caught:
        decoded(data)
    assert caught.value.param == "file"
    return caught.value


def assert_tone(samples, seconds=1.0):
    assert samples.dtype == np.float32 and len(samples) / 16_000 == pytest.approx(seconds, abs=0.1)
    assert pitch_of(samples) == pytest.approx(440, abs=3) and 0.03 < samples.std() < 0.4


@pytest.mark.parametrize("recorder", RECORDERS)
def test_a_recording_keeps_its_length_and_its_pitch(recorder):
    assert_tone(decoded(recorded(tone(), recorder)))


@pytest.mark.parametrize("recorder", RECORDERS)
def test_a_recording_may_be_as_short_as_a_word(recorder):
    assert_tone(decoded(recorded(tone(0.4), recorder)), 0.4)


def test_samples_that_need_no_change_get_none():
    assert np.array_equal(decoded(float_wav(tone(2.3))), tone(2.3))


@pytest.mark.parametrize(("channels", "rate"), [(2, 1000), (3, 12_345), (9, 16_000), (64, 8000), (1, 768_000)])
def test_any_channel_is_heard_at_any_rate(channels, rate):
    last = np.zeros((rate, channels))
    last[:, -1] = tone(rate=rate)
    samples = decoded(float_wav(last, rate))
    assert len(samples) == pytest.approx(16_000, abs=50) and pitch_of(samples) == pytest.approx(440, abs=2)


@pytest.mark.parametrize(("channels", "rate"), [(1, 1), (1, 2_000_000_000), (65, 8000)])
def test_a_rate_or_a_count_of_channels_past_the_limits_is_refused(channels, rate):
    assert f"{channels} channels at {rate} Hz" in refusal(float_wav(np.zeros((1000, channels)), rate)).message


def test_a_video_gives_its_sound_if_it_has_any():
    assert_tone(decoded(recorded(tone(), "m4a, index last", has_video=True)))
    assert "no sound track" in refusal(recorded(None, "m4a, index last", has_video=True)).message


@pytest.mark.parametrize("recorder", ["wav", "mp3", "ogg", "flac", "Chrome's webm", "Safari's mp4"])
def test_a_file_that_is_cut_short_is_read_as_far_as_it_goes(recorder):
    data = recorded(tone(3), recorder)
    samples = decoded(data[: len(data) * 3 // 4])
    assert 1.5 < len(samples) / 16_000 < 2.5 and pitch_of(samples) == pytest.approx(440, abs=2)


def test_damage_in_the_middle_loses_only_that_part():
    noise = np.random.default_rng(0)
    data = bytearray(recorded(noise.random(48_000, np.float32) - 0.5, "mp3"))
    data[10_000:10_300] = noise.bytes(300)
    assert len(decoded(data)) / 16_000 == pytest.approx(3, abs=0.2)


@pytest.mark.parametrize("recorder", ["ogg", "vorbis", "flac", "Chrome's webm", "m4a, index last", "wma"])
def test_what_follows_damage_keeps_its_time(recorder, monkeypatch):
    monkeypatch.setitem(RECORDERS, "flac", ("flac", "flac", 16_000, "mono", {}))
    noise = np.random.default_rng(0)
    hiss = 0.05 * (noise.random(8 * 16_000, np.float32) - 0.5)
    data = bytearray(recorded(np.concatenate([hiss, tone(), hiss[:16_000]]), recorder))
    data[len(data) // 3 : len(data) // 3 + 4096] = noise.bytes(4096)
    assert np.flatnonzero(np.abs(decoded(data)) > 0.2)[-1] / 16_000 == pytest.approx(9, abs=0.1)


def test_what_follows_a_false_header_is_read():
    first, second = recorded(tone(8), "aac"), recorded(tone(pitch=880), "aac")
    assert pitch_of(decoded(first + b"\xff\xf1" + bytes(500) + second)[-16_000:]) == pytest.approx(880, abs=3)


@pytest.mark.parametrize(
    ("box", "offset", "damage"),
    [(b"moof", -4, bytes(600)), (b"mdat", -4, b"\xff" * 600), (b"trun", 18, b"\xff\xff")],
    ids=["its header", "that of its samples", "the size of a sample"],
)
def test_an_mp4_is_refused_rather_than_ended_at_a_damaged_fragment(box, offset, damage):
    data = bytearray(recorded(tone(3), "Safari's mp4"))
    at = data.index(box, len(data) // 2) + offset
    data[at : at + len(damage)] = damage
    assert "the rest cannot be read" in refusal(data).message


def test_an_mp4_that_is_cut_just_after_a_fragments_header_is_not_taken_for_damaged():
    data = recorded(tone(), "Safari's mp4")
    at = data.index(b"mdat", len(data) // 2)
    assert all(0.4 < len(decoded(data[:end])) / 16_000 < 0.9 for end in range(at - 4, at + 200, 3))


def test_a_fragmented_video_may_outlast_its_sound():
    assert_tone(decoded(recorded(tone(), "Safari's mp4", has_video=True, pictures=50)))


@pytest.mark.parametrize(
    ("starts", "has_video", "expected"),
    [
        ([0, 3, 4], False, "#..##"),
        ([0, 1.05, 1.97, 3.05], False, "####"),
        ([0, 1.1, 2.2, 3.3, 4.4], False, "#####"),
        ([0, 5000, 5002], False, "##.#"),
        ([2, 3], False, "##"),
        ([2, 3], True, "..##"),
    ],
    ids=["a gap", "jitter", "drift", "a clock that is set anew", "a late start", "a video that starts without sound"],
)
def test_a_gap_in_a_files_clock_is_silence(starts, has_video, expected):
    seconds = [tone() * (mark == "#") for mark in expected]
    assert np.array_equal(decoded(with_packets_at(starts, has_video=has_video)), np.concatenate(seconds))


@pytest.mark.parametrize("order", [("aac", "other"), ("other", "aac")], ids=["falling", "rising"])
def test_files_that_were_joined_may_differ_in_rate(order, monkeypatch):
    monkeypatch.setitem(RECORDERS, "other", ("adts", "aac", 16_000, "stereo", {}))
    samples = decoded(b"".join(recorded(tone(), recorder) for recorder in order))
    assert len(samples) / 16_000 == pytest.approx(2, abs=0.2)
    assert_tone(samples[:16_000])
    assert_tone(samples[-16_000:])


def test_joined_ogg_files_are_read_whole_or_refused():
    opus = recorded(tone(), "ogg")
    assert len(decoded(opus + opus + bytes(100_000))) / 16_000 == pytest.approx(2, abs=0.1)
    assert "joins recordings" in refusal(opus + recorded(tone(), "vorbis")).message


@pytest.mark.parametrize("rate", [16_000, 48_000])
def test_samples_that_are_no_numbers_or_too_loud_spoil_nothing_else(rate):
    samples = tone(rate=rate)
    samples[[10, 2000, 3000, 4000]] = np.nan, np.inf, -np.inf, 3e38
    heard = decoded(float_wav(samples, rate))
    assert np.abs(heard).max() <= 1 and np.allclose(heard[5000:15_000], tone()[5000:15_000], atol=0.01)


def test_a_header_alone_is_no_audio_and_no_error():
    assert len(decoded(float_wav(tone(0)))) == 0


@pytest.mark.parametrize(
    "data",
    [
        b"Turn on the light.",
        bytes(100_000),
        np.random.default_rng(0).bytes(100_000),
        b"\x89PNG\r\n\x1a\n" + bytes(100),
        b"RIFF\x04\0\0\0WAVE",
        b"ID3\x04\0\0\0\0\0\0" + bytes(5000),
        float_wav(tone()).replace(struct.pack("<IH", 16, 3), struct.pack("<IH", 16, 0x7777), 1),
        recorded(tone(), "m4a, index last")[:5000],
    ],
    ids=["text", "zeros", "random", "image", "empty wav", "tag alone", "unknown codec", "m4a without its index"],
)
def test_what_is_not_audio_is_refused(data):
    assert refusal(data).code == "invalid_audio"


@pytest.mark.parametrize(
    "write", [lambda: silent_flac(2.1), lambda: with_packets_at(range(0, 7500, 90))], ids=["silence", "gaps"]
)
def test_a_small_file_of_hours_is_refused_before_any_of_it_is_decoded(write):
    with pytest.raises(InvalidRequest, match="limit of 2 hours"):
        next(read_samples(io.BytesIO(write()), max_hours=2))


def test_a_file_leads_to_no_other_file_or_address(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.aac").write_bytes(recorded(tone(), "aac"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        for target in ("other.aac", (tmp_path / "other.aac").as_uri(), f"http://127.0.0.1:{port}/other.aac"):
            for playlist in (
                f"ffconcat version 1.0\nfile '{target}'\n",
                f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{target}\n#EXT-X-ENDLIST\n",
            ):
                assert refusal(playlist.encode()).code == "invalid_audio"
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_an_m4a_whose_sound_lies_in_another_file_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.m4a").write_bytes(recorded(tone(), "m4a, index last"))
    (tmp_path / "referring.m4a").write_bytes(data := referring_m4a("other.m4a"))
    with av.open("referring.m4a", container_options={"enable_drefs": "1", "use_absolute_path": "1"}) as trusting:
        assert list(trusting.decode())
    assert refusal(data).code == "invalid_audio"
