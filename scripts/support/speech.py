"""Speech for tests and benchmarks. Kokoro speaks it, so the project holds nobody's recording."""

import hashlib
import io
import wave
from functools import cache
from typing import Any

import av
import numpy
from filelock import FileLock

from ovms_py.engine.protocol import Samples
from scripts.support.tested_models import EXACT, REPOSITORY, pulled

WHISPER, KOKORO = "whisper", "kokoro"  # the names under which the tests' shared server has them


def spoken(text: str, voice: str = "af_heart", rate: int = 16_000) -> Samples:
    """English, in mono. It is kept under models/, so each text is spoken once on a machine."""
    file = REPOSITORY / ".spoken" / f"{hashlib.sha256(ascii((text, voice, rate)).encode()).hexdigest()[:16]}.npy"
    file.parent.mkdir(exist_ok=True)
    with FileLock(file.with_suffix(".lock")):
        if not file.exists():
            numpy.save(unfinished := file.with_suffix(".partial.npy"), _speak(text, voice, rate))
            unfinished.replace(file)
    samples: Samples = numpy.load(file)
    return samples


def wav(samples: Samples, rate: int = 16_000) -> bytes:
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, rate, 0, "NONE", ""))
        writer.writeframes((samples.clip(-1, 1) * 32767).astype("<i2").tobytes())
    return file.getvalue()


def _speak(text: str, voice: str, rate: int) -> Samples:
    import openvino  # slow to import

    styles = numpy.fromfile(pulled("speech") / "voices" / f"{voice}.bin", "<f4").reshape(-1, 1, 256)
    result = _kokoro().generate(text, openvino.Tensor(styles), language="en-gb" if voice[0] == "b" else "en-us")
    frame = av.AudioFrame.from_ndarray(result.speeches[0].data.reshape(1, -1), "flt", "mono")
    frame.sample_rate = result.output_sample_rate
    resampler = av.AudioResampler("flt", "mono", rate)
    return numpy.concatenate([part.to_ndarray()[0] for part in (*resampler.resample(frame), *resampler.resample(None))])


@cache
def _kokoro() -> Any:
    import openvino_genai

    from ovms_py.engine.genai.speech.espeak import load_espeak

    load_espeak()
    return openvino_genai.Text2SpeechPipeline(pulled("speech"), "CPU", **EXACT)
