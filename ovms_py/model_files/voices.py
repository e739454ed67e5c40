"""The voices of a text-to-speech model, OpenAI's names for them, and the language that each one speaks."""

from collections.abc import Mapping
from pathlib import Path

import numpy
import regex

from ovms_py.errors import SetupError, invalid
from ovms_py.kinds import describes_speecht5
from ovms_py.model_files.folder import ModelFolder
from ovms_py.settings import ModelSettings

_ENGLISH = "en-us"
# The name of a Kokoro voice begins with the letter of its language, and then f or m.
_LANGUAGES = {"a": _ENGLISH, "b": "en-gb", "e": "es", "f": "fr-fr", "h": "hi", "i": "it", "p": "pt-br"}
_KOKORO_NAME = regex.compile(r"([a-z])[fm]_.+")
_KOKORO_DEFAULT, _BUILT_IN = "af_heart", "default"
_OPENAI = {
    "alloy": "af_alloy", "ash": "am_michael", "ballad": "bm_george", "cedar": "am_fenrir", "coral": "af_heart",
    "echo": "am_echo", "fable": "bm_fable", "marin": "af_sarah", "nova": "af_nova", "onyx": "am_onyx",
    "sage": "af_kore", "shimmer": "af_bella", "verse": "am_puck",
}  # fmt: skip
_KOKORO_FLOATS, _SPEECHT5_FLOATS = 510 * 256, 512


class Voices:
    def __init__(self, folder: Path, named: Mapping[str, Path], *, is_kokoro: bool) -> None:
        """Reads `folder`/voices and the graph's `named` files. Blocks, and raises SetupError."""
        self._is_kokoro = is_kokoro
        self._embeddings: dict[str, bytes | None] = {} if is_kokoro else {_BUILT_IN: None}
        self.faults: dict[str, str] = {}  # of the files in the folder that are left out
        for name, file in ({file.stem: file for file in (folder / "voices").glob("[!.]*.bin")} | dict(named)).items():
            try:
                self._embeddings[name] = _embedding(file, _KOKORO_FLOATS if is_kokoro else _SPEECHT5_FLOATS)
            except ValueError as fault:
                if name in named:
                    raise SetupError(f"The voice {name} cannot be used: {file} {fault}.") from None
                self.faults[name] = str(fault)
        if not self._embeddings:
            raise SetupError(
                f"{folder} has no voice that can be used, and Kokoro needs one. "
                f"Put files such as {_KOKORO_DEFAULT}.bin in its voices folder, or name them in its graph."
            )
        self.names = sorted(self._embeddings)
        self.default = self._nearest(_KOKORO_DEFAULT, _ENGLISH)
        self.aliases = {name: self._nearest(ours) for name, ours in _OPENAI.items() if name not in self._embeddings}

    def language(self, name: str) -> str:
        """The pipeline reads no Japanese or Chinese, so those voices speak English."""
        match = _KOKORO_NAME.fullmatch(name) if self._is_kokoro else None
        return _LANGUAGES.get(match[1], _ENGLISH) if match else _ENGLISH

    def choose(self, name: str | None, language: str | None) -> tuple[bytes | None, str]:
        """The embedding and the language for a request's two fields. Each that is missing follows the other."""
        asked = self._known_language(language) if language else None
        if name in self.faults:
            raise invalid("voice", f"the file of {name} {self.faults[name]}. Replace it, or choose another voice.")
        if name not in self._embeddings:
            if name and name.lower() not in (*_OPENAI, _BUILT_IN):
                raise invalid(
                    "voice", f"this model has no such voice. It has {', '.join(self.names)}, and takes OpenAI's names."
                )
            name = self._nearest(_OPENAI.get((name or "").lower(), _KOKORO_DEFAULT), asked)
        own = self.language(name)
        return self._embeddings[name], own if not asked or own.startswith(f"{language}-".lower()) else asked

    def _nearest(self, wanted: str, language: str | None = None) -> str:
        """Of those that there are: in the language, or else in English, and then as like `wanted` as can be."""
        if not self._is_kokoro:
            return _BUILT_IN
        language = language or self.language(wanted)

        def likeness(name: str) -> tuple[bool, ...]:
            is_named = bool(_KOKORO_NAME.fullmatch(name))
            own = _LANGUAGES.get(name[0], "") if is_named else _ENGLISH
            is_same_sex = is_named and name[1] == wanted[1]
            return own[:2] == language[:2], own[:2] == "en", is_same_sex, own == language, name == wanted

        return max(self.names, key=lambda name: (*likeness(name), name == _KOKORO_DEFAULT))

    def _known_language(self, language: str) -> str:
        """SpeechT5 takes any, as it has been fine-tuned for many."""
        tag = language.lower().replace("_", "-")
        if not self._is_kokoro or tag in _LANGUAGES.values():
            return tag
        same = (known for known in _LANGUAGES.values() if known[:2] == tag.partition("-")[0])
        if known := _LANGUAGES.get(tag) or next(same, None):
            return known
        raise invalid("language", f"this model speaks only {', '.join(_LANGUAGES.values())}.")


def _embedding(file: Path, floats: int) -> bytes:
    """Raises ValueError, with what is wrong with the file."""
    try:
        if (size := file.stat().st_size) != 4 * floats:
            raise ValueError(f"has {size:,} bytes, and a voice of this model is {4 * floats:,} bytes of 32-bit floats")
        content = file.read_bytes()
    except OSError as error:
        raise ValueError(f"cannot be read ({error.strerror})") from None
    if not 0 < numpy.abs(numpy.frombuffer(content, "<f4")).max() < 1e3:  # NaN fails too
        raise ValueError("does not hold a speaker embedding of 32-bit floats")
    return content


def voices_of(folder: ModelFolder, settings: ModelSettings) -> Voices:
    return Voices(folder.path, settings.voices, is_kokoro=not describes_speecht5(folder.config))
