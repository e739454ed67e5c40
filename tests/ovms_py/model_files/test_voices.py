import numpy
import pytest

from ovms_py.errors import InvalidRequest, SetupError
from ovms_py.model_files.voices import Voices

KOKORO, SPEECHT5 = 510 * 256, 512


def write(file, value=1, floats=KOKORO):
    file.parent.mkdir(exist_ok=True)
    numpy.full(floats, value, "<f4").tofile(file)
    return file


def kokoro(folder, *names):
    for number, name in enumerate(names, 1):
        write(folder / "voices" / f"{name}.bin", number)
    return Voices(folder, {}, is_kokoro=True)


@pytest.mark.parametrize(
    ("voice", "language", "chosen", "spoken"),
    [
        (None, None, "af_heart", "en-us"),
        ("alloy", None, "af_alloy", "en-us"),
        ("Onyx", None, "am_adam", "en-us"),  # the folder lacks am_onyx
        ("fable", "", "bm_lewis", "en-gb"),
        ("bm_lewis", "en", "bm_lewis", "en-gb"),
        ("bm_lewis", "en_US", "bm_lewis", "en-us"),
        ("ef_dora", None, "ef_dora", "es"),
        (None, "es-MX", "ef_dora", "es"),
        ("echo", "es", "em_alex", "es"),
        ("af_heart", "f", "af_heart", "fr-fr"),
        ("nova", "it", "af_heart", "it"),
        ("jf_alpha", None, "jf_alpha", "en-us"),
    ],
)
def test_voice_and_language_follow_each_other(tmp_path, voice, language, chosen, spoken):
    names = ["af_alloy", "af_heart", "am_adam", "bm_lewis", "ef_dora", "em_alex", "jf_alpha"]
    embedding, language = kokoro(tmp_path, *names).choose(voice, language)
    assert (embedding, language) == ((tmp_path / "voices" / f"{chosen}.bin").read_bytes(), spoken)


def test_one_voice_stands_for_all_of_openais(tmp_path):
    voices = kokoro(tmp_path, "mine")
    assert voices.default == "mine"
    assert set(voices.aliases.values()) == {"mine"}


def test_speecht5_has_a_voice_of_its_own_and_the_graph_overrides_the_folder(tmp_path):
    write(tmp_path / "voices" / "alloy.bin", 1, SPEECHT5)
    named = write(tmp_path / "other.bin", 2, SPEECHT5)
    voices = Voices(tmp_path, {"alloy": named}, is_kokoro=False)
    assert voices.names == ["alloy", "default"]
    assert voices.choose("alloy", None) == (named.read_bytes(), "en-us")
    assert voices.choose("nova", "de") == (None, "de")


def test_an_unknown_voice_or_language_is_told_what_there_is(tmp_path):
    voices = kokoro(tmp_path, "af_heart", "am_adam")
    with pytest.raises(InvalidRequest, match=r"voice: .* af_heart, am_adam"):
        voices.choose("../voices/af_heart", None)
    with pytest.raises(InvalidRequest, match=r"language: .* en-us, en-gb, es"):
        voices.choose(None, "ja")


@pytest.mark.parametrize(
    ("value", "floats", "fault"),
    [(1, SPEECHT5, "has 2,048 bytes"), (numpy.nan, KOKORO, "does not hold"), (0, KOKORO, "does not hold")],
)
def test_a_damaged_voice_is_left_out_unless_the_graph_names_it(tmp_path, value, floats, fault):
    damaged = write(tmp_path / "voices" / "af_heart.bin", value, floats)
    with pytest.raises(SetupError, match="has no voice"):
        kokoro(tmp_path)
    voices = kokoro(tmp_path, "af_sky")
    assert (voices.names, voices.default) == (["af_sky"], "af_sky")
    with pytest.raises(InvalidRequest, match=fault):
        voices.choose("af_heart", None)
    with pytest.raises(SetupError, match=fault):
        Voices(tmp_path, {"mine": damaged}, is_kokoro=True)
