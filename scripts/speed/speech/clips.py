"""What is transcribed, and how a transcript is scored. The two texts beside this file are model-written."""

import asyncio
import io
import itertools
import re
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import jiwer
import numpy

from ovms_py.engine.protocol import SAMPLE_RATE, Samples
from ovms_py.speech.audio.decoding import Decoder
from scripts.support.command import ScriptError
from scripts.support.speech import spoken, wav

_VOICES = ("af_heart", "am_michael", "bf_emma", "bm_george", "af_bella", "am_fenrir")


@dataclass(frozen=True)
class Clip:
    text: str
    file: bytes  # a wav at Whisper's rate, which every engine reads
    seconds: float

    @classmethod
    def of(cls, text: str, samples: Samples) -> "Clip":
        return cls(text, wav(samples), len(samples) / SAMPLE_RATE)


def warm_up() -> bytes:
    return wav(spoken("This sentence is not timed."))


def commands() -> list[Clip]:
    return [Clip.of(text, spoken(text, voice)) for text, voice in _lines("commands.txt")]


def talk() -> list[Clip]:
    """One recording of five minutes, with another voice for each paragraph."""
    parts = [(each, voice) for text, voice in _lines("talk.txt") for each in re.split(r"(?<=[.?]) ", text)]
    return [Clip.of(" ".join(text for text, _ in parts), numpy.concatenate([spoken(*part) for part in parts]))]


def recordings(folder: Path) -> list[Clip]:
    """Each audio file that has its transcript beside it, in a .txt of the same name."""
    files = [file for file in sorted(folder.glob("*")) if file.suffix != ".txt" and file.with_suffix(".txt").exists()]
    if not files:
        raise ScriptError(f"{folder} holds no recording with a transcript, such as one.wav with one.txt.")
    texts = (file.with_suffix(".txt").read_text(encoding="utf-8") for file in files)
    return list(map(Clip.of, texts, asyncio.run(_decoded(files))))


async def _decoded(files: Sequence[Path]) -> list[Samples]:
    async with aclosing(Decoder()) as decoder:
        return [await decoder.decode(io.BytesIO(file.read_bytes()), lambda _: None) for file in files]


def word_error_rate(said: Sequence[str], heard: Sequence[str]) -> float:
    """In percent of all words, after Whisper's own normalizer, which evens out case, punctuation and numbers."""
    from transformers.models.whisper.english_normalizer import EnglishTextNormalizer  # slow to import

    normalized = partial(map, EnglishTextNormalizer({}))
    return 100 * jiwer.wer(list(normalized(said)), list(normalized(heard)))


def _lines(name: str) -> list[tuple[str, str]]:
    """Each with its voice."""
    return list(zip(Path(__file__).with_name(name).read_text(encoding="utf-8").splitlines(), itertools.cycle(_VOICES)))
