"""Audio files as recorders write them, made from samples."""

import io
import struct
from fractions import Fraction

import av
import numpy as np

from ovms_py.speech.audio.audio_file import read_samples

# The container, the codec, the rate, the channels and the container's options. `live` cannot go back to its header.
RECORDERS = {
    "wav": ("wav", "pcm_s16le", 44_100, "stereo", {}),
    "telephone wav": ("wav", "pcm_mulaw", 8000, "mono", {}),
    "studio wav": ("wav", "pcm_s24le", 192_000, "5.1", {}),
    "piped wav": ("wav", "pcm_s16le", 16_000, "mono", {"live": "1"}),
    "mp3": ("mp3", "libmp3lame", 22_050, "stereo", {}),
    "ogg": ("ogg", "libopus", 48_000, "mono", {}),
    "vorbis": ("ogg", "vorbis", 44_100, "stereo", {}),
    "flac": ("flac", "flac", 96_000, "7.1", {}),
    "Chrome's webm": ("webm", "libopus", 48_000, "mono", {"live": "1"}),
    "m4a, index last": ("ipod", "aac", 44_100, "stereo", {}),
    "Safari's mp4": ("mp4", "aac", 48_000, "mono", {"movflags": "empty_moov", "frag_duration": "250000", "live": "1"}),
    "aac": ("adts", "aac", 32_000, "mono", {}),
    "aiff": ("aiff", "pcm_s16be", 11_025, "mono", {}),
    "caf": ("caf", "pcm_s16le", 48_000, "mono", {}),
    "wma": ("asf", "wmav2", 44_100, "stereo", {}),
}


class _Pipe(io.BytesIO):
    def seekable(self):
        return False


def tone(seconds=1.0, rate=16_000, pitch=440):
    return (0.5 * np.sin(2 * np.pi * pitch * np.arange(round(seconds * rate)) / rate)).astype(np.float32)


def pitch_of(samples, rate=16_000):
    return np.abs(np.fft.rfft(samples)).argmax() * rate / len(samples)


def decoded(data):
    return np.frombuffer(b"".join(read_samples(io.BytesIO(data), max_hours=4)), np.float32)


def recorded(samples, recorder, *, has_video=False, pictures=1):
    """`samples` are at 16 kHz. With None there is no sound track. A video has ten pictures a second."""
    container, codec, rate, layout, options = RECORDERS[recorder]
    file = _Pipe() if "live" in options else io.BytesIO()
    with av.open(file, "w", container, container_options=options) as output:
        video = output.add_stream("mpeg4", 10, width=64, height=64) if has_video else None
        sound = output.add_stream(codec, rate, layout=layout) if samples is not None else None
        if sound:
            sound.bit_rate, sound.options = 64_000, {"strict": "experimental"}
            frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
            frame.sample_rate, frame.time_base, frame.pts = 16_000, Fraction(1, 16_000), 0
            output.mux(sound.encode(frame) + sound.encode(None))
        if video:
            picture = av.VideoFrame.from_ndarray(np.zeros((64, 64, 3), np.uint8))
            for picture.pts in range(pictures):
                output.mux(video.encode(picture))
            output.mux(video.encode(None))
    return file.getvalue()


def with_packets_at(seconds, *, has_video=False):
    """Matroska, with a second of `tone` at each of these times. A video begins at 0."""
    file = io.BytesIO()
    with av.open(file, "w", "matroska") as output:
        sound = output.add_stream("pcm_f32le", 16_000, layout="mono")
        if has_video:
            video = output.add_stream("mpeg4", 10, width=64, height=64)
            output.mux(video.encode(av.VideoFrame.from_ndarray(np.zeros((64, 64, 3), np.uint8))) + video.encode(None))
        for start in seconds:
            packet = av.Packet(tone().tobytes())
            packet.stream, packet.time_base = sound, Fraction(1, 1000)
            packet.pts = packet.dts = round(start * 1000)
            output.mux(packet)
    return file.getvalue()


def float_wav(samples, rate=16_000):
    """A row for each instant, and a column for each channel. FFmpeg has no part in it."""
    data, channels = samples.astype("<f4").tobytes(), samples.shape[1] if samples.ndim > 1 else 1
    format = struct.pack("<HHIIHH", 3, channels, rate, 4 * channels * rate % 2**32, 4 * channels, 32)
    chunks = b"WAVEfmt " + struct.pack("<I", 16) + format + b"data" + struct.pack("<I", len(data)) + data
    return b"RIFF" + struct.pack("<I", len(chunks)) + chunks


def silent_flac(hours):
    """A slow rate and the longest blocks make an hour about a kilobyte."""
    file = _Pipe()
    with av.open(file, "w", "flac") as output:
        track = output.add_stream("flac", 1000, layout="mono", options={"frame_size": "60000"})
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 60_000), np.int16), "s16", "mono")
        frame.sample_rate, frame.time_base = 1000, Fraction(1, 1000)
        for minute in range(round(60 * hours)):
            frame.pts = minute * 60_000
            output.mux(track.encode(frame))
        output.mux(track.encode(None))
    return file.getvalue()


def overstated_m4a():
    """Two kilobytes, whose tables list 80 million packets."""
    data, count = bytearray(recorded(tone(0.1), "m4a, index last")), 80_000_000
    for box, skipped, values in (
        (b"stsz", 8, (6, count)),
        (b"stsc", 12, (1, count, 1)),
        (b"stts", 8, (1, count, 1024)),
    ):
        struct.pack_into(f">{len(values)}I", data, data.rindex(box) + skipped, *values)
    return bytes(data)


def referring_m4a(target):
    """A QuickTime alias says that its sound lies in `target`, a file in the current folder."""
    data, path = bytearray(recorded(tone(), "m4a, index last")), b"/" + target.encode()
    path += bytes(len(path) % 2)
    alias = b"alis" + bytes(134) + struct.pack(">HH16xHH", 1, 1, 2, len(path)) + path + b"\xff\xff\0\0"
    entry = data.rindex(b"url ") - 4
    data[entry : entry + 12] = struct.pack(">I", 4 + len(alias)) + alias
    for box in (b"dref", b"dinf", b"minf", b"mdia", b"trak", b"moov"):
        at = data.rindex(box, 0, entry) - 4
        struct.pack_into(">I", data, at, int.from_bytes(data[at : at + 4]) + len(alias) - 8)
    return bytes(data)
