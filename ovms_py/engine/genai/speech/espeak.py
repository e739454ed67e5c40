"""espeak-ng, without which Kokoro skips each word that its lexicon lacks, and speaks only English."""

import ctypes
import os
from functools import cache
from pathlib import Path

from ovms_py.errors import SetupError
from ovms_py.model_files.code_page import short_path

_SYNCHRONOUS, _DO_NOT_EXIT, _UTF8, _IPA = 2, 0x8000, 1, 2  # from its speak_lib.h
# GenAI initialises the library again, which frees its phoneme tables. The one that is selected stays selected, in freed
# memory, until a language with another is chosen. So we always leave it on a language that Kokoro does not speak.
_UNSPOKEN = b"eo"


@cache
def load_espeak() -> ctypes.CDLL:
    """GenAI opens the library by its bare name, and so finds the one that this loads."""
    import espeakng_loader

    # On Windows it lists its files in the code page and opens them in UTF-8, which agree only on ASCII.
    os.environ["ESPEAK_DATA_PATH"] = data = str(short_path(Path(espeakng_loader.get_data_path())))
    library = ctypes.CDLL(espeakng_loader.get_library_path())
    library.espeak_TextToPhonemes.restype = ctypes.c_char_p
    if library.espeak_Initialize(_SYNCHRONOUS, 0, None, _DO_NOT_EXIT) <= 0 or library.espeak_SetVoiceByName(_UNSPOKEN):
        raise SetupError(
            f"espeak-ng cannot read its data in {data}. "
            "Install ovms-py again, in a folder whose path is short and in ASCII."
        )
    return library


def count_phonemes(text: str, language: str) -> int:
    """With stress marks and spaces, as Kokoro counts them."""
    library = load_espeak()
    library.espeak_SetVoiceByName(language.partition("-")[0].encode())
    encoded, count = text.encode(), 0
    rest = ctypes.c_char_p(encoded)
    while rest.value:  # each call reads a clause
        clause = library.espeak_TextToPhonemes(ctypes.byref(rest), _UTF8, _IPA) or b""
        count += len(clause.decode(errors="replace")) + len(", ")
    library.espeak_SetVoiceByName(_UNSPOKEN)
    return count
