"""What is made of Whisper's text: segments, languages, and the text of a window that loops."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ovms_py.errors import InvalidRequest
from ovms_py.speech.transcription.languages import Languages
from ovms_py.speech.transcription.repetition import Draft
from ovms_py.speech.transcription.transcript import Segment, Word, phrases

MULTILINGUAL = {"lang_to_id": {f"<|{code}|>": 0 for code in ("en", "de", "he", "no", "zh")}}


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (" Ask| Mr.| Li.| Is| it| 3.|14?| Yes", [" Ask Mr. Li. Is it 3.14?", " Yes"]),
        ("你好|。|再见|。", ["你好。", "再见。"]),
        (" one|" * 13 + " two,|" + " three|" * 9, [" one" * 13 + " two,", " three" * 9]),
    ],
)
def test_a_segment_is_a_sentence_or_a_clause_of_a_long_one(words, expected):
    timed = [Word(text, at / 2, (at + 1) / 2) for at, text in enumerate(words.strip("|").split("|"))]
    assert [Segment(phrase).text for phrase in phrases(timed)] == expected


@pytest.mark.parametrize(
    ("asked", "code"),
    [
        *[("en", "en"), ("en-US", "en"), ("de_DE.UTF-8", "de"), ("German", "de"), ("<|de|>", "de")],
        *[("zh-Hant-TW", "zh"), ("nb-NO", "no"), ("iw", "he"), ("auto", None), ("", None), (None, None)],
    ],
)
def test_a_language_is_known_as_clients_spell_it(asked, code):
    assert Languages(MULTILINGUAL).choose(asked) == code


def test_a_model_for_one_language_needs_to_be_told_none():
    assert Languages(MULTILINGUAL | {"language": "german"}).choose(None) == "de"
    english = Languages({"is_multilingual": False})
    assert english.choose(None) == english.choose("en-GB") == "en"
    with pytest.raises(InvalidRequest, match="only English"):
        english.choose("de")
    with pytest.raises(InvalidRequest, match="one of de, en, he, no, zh"):
        Languages(MULTILINGUAL).choose("klingon")


@pytest.mark.parametrize("unit", [" ha", " Turn on the light.", "私の人は、", " " + " ".join(map(str, range(40)))])
def test_a_loop_is_seen_and_only_its_first_round_is_settled(unit):
    draft = Draft(" So it begins." + unit * 30 + " And then something else entirely.")
    assert draft.loops
    assert draft.settled.startswith(" So it") and len(draft.settled) <= len(" So it begins." + unit)


def test_a_sentence_that_is_said_twice_is_no_loop():
    assert not Draft(" Please enter the number of your conference, followed by the pound key, or hang up." * 2).loops


@given(st.lists(st.sampled_from([" a", " the light", "ha" * 20, "。", "日本", "  ", " Turn it on, now."]), max_size=40))
def test_what_is_settled_is_never_taken_back(pieces):
    draft, before = Draft(), ""
    for piece in pieces:
        draft.add(piece)
        assert draft.settled.startswith(before)
        before = draft.settled
    assert before == Draft("".join(pieces)).settled
