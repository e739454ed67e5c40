"""The speech and the phonemes on which a conversion is compared with its source, and what the source makes of them."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy

from ovms_py.model_files.text import read_json
from ovms_py.repository.export.checks.samples import StoredReference, Values
from ovms_py.repository.export.speech import kokoro

RATE = 16_000
# These words have only voiced sounds, which a few resonances can imitate.
SENTENCES = "Where are you? We were away a year. Why were you away? We are all here."
_SOUNDS = ("wweeraaryuuu", "wiiwrrəwweeiiəyyiirr", "wwaaiwrryuuəwweeii", "wiiaaroollyiirr")
# Three formants in Hz, and the loudness.
_FORMANTS = {
    "a": (730, 1150, 2500, 1.0),
    "e": (500, 1850, 2550, 1.0),
    "ə": (520, 1300, 2450, 0.8),
    "i": (300, 2200, 2950, 0.8),
    "o": (560, 880, 2500, 1.0),
    "u": (330, 950, 2250, 0.7),
    "l": (330, 1050, 2880, 0.5),
    "r": (330, 1060, 1380, 0.6),
    "w": (300, 610, 2200, 0.4),
    "y": (260, 2070, 3020, 0.4),
}
_UPPER_FORMANTS, _BANDWIDTHS = (3500, 4500), (70, 100, 150, 200, 250)
_SOUND, _FADE, _PAUSE = 1100, 600, 5000  # in samples

TEXT = "She sells fresh bread."
_PHONEMES = "ʃi sˈɛlz fɹˈɛʃ bɹˈɛd."  # of TEXT
FRAMES = 16  # the steps of SpeechT5's decoder


def utterance() -> Values:
    """SENTENCES in a robot's voice. Whisper understands it, whereas a tone or noise leaves most of the model idle."""
    return numpy.concatenate([numpy.pad(_phrase(sounds), (0, _PAUSE)) for sounds in _SOUNDS], dtype=numpy.float32)


def _phrase(sounds: str) -> Values:
    """The harmonics of a falling pitch, through resonances that glide from each sound to the next."""
    time = numpy.arange(len(sounds) * _SOUND)
    targets = numpy.array([_FORMANTS[sound] for sound in sounds]).T
    *formants, loudness = (numpy.interp(time, numpy.linspace(0, time[-1], len(sounds)), row) for row in targets)
    orders = numpy.arange(1, 36)[:, None]
    harmonics, gain = orders * numpy.linspace(135, 95, len(time)), 1 / orders
    for formant, width in zip((*formants, *_UPPER_FORMANTS), _BANDWIDTHS, strict=True):
        gain = gain * formant**2 / numpy.hypot(formant**2 - harmonics**2, width * harmonics)
    wave = (gain * numpy.sin(2 * numpy.pi * harmonics.cumsum(1) / RATE)).sum(0)
    wave *= loudness * numpy.minimum(numpy.minimum(time, time[::-1]) / _FADE, 1)
    return numpy.asarray(wave / abs(wave).max() / 2)


def kokoro_inputs(model: Path) -> tuple[Values, Values, Values]:
    """The ids, the style and the speed."""
    vocabulary = read_json(model / "config.json")["vocab"]
    ids = [vocabulary[phoneme] for phoneme in _PHONEMES if phoneme in vocabulary]
    voice = numpy.fromfile(min((model / kokoro.VOICES).glob("*.bin")), "<f4").reshape(kokoro.VOICE_SHAPE)
    return numpy.array([[0, *ids, 0]], numpy.int64), voice[len(ids)], numpy.ones(1, numpy.float32)


def speaker(size: int) -> Values:
    """For SpeechT5."""
    return numpy.sin(numpy.arange(size, dtype=numpy.float32) ** 2)[None]


@dataclass(frozen=True)
class Reference(StoredReference):
    values: dict[str, Values] = field(default_factory=dict)  # what went into the source's parts, and what came out
    missing: list[str] = field(default_factory=list)  # weights that the source lacks
    error: str = ""  # why the source could not be run
