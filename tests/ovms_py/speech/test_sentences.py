"""What is said for a text, and in which phrases. The expected words are model-labelled."""

import pytest
import regex
from hypothesis import given
from hypothesis import strategies as st

from ovms_py.speech.synthesis.sentences import CLAUSE_PAUSE, PARAGRAPH_PAUSE, SENTENCE_PAUSE, phrases


def said(text, language="en-us"):
    return [phrase.text for phrase in phrases(text, language)]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("21.5°C or -5 °F", "twenty-one point five degrees Celsius or minus five degrees Fahrenheit"),
        ("10\N{EN DASH}20 km/h, 1 kg, 50%", "ten to twenty kilometers per hour, one kilogram, fifty percent"),
        ("7:05 a.m., 9:00 PM, 3pm", "seven oh five A M, nine P M, three P M"),
        ("6:00, 14:30", "six o'clock, fourteen thirty"),
        ("$3.50, €1.2M, £0.01", "three dollars and fifty cents, one point two million euros, one penny"),
        ("2026-10-05, Jan. 2, the 1990s", "October fifth, twenty twenty-six, January second, the nineteen nineties"),
        ("21st, 1,200, 007", "twenty-first, one thousand two hundred, zero zero seven"),
        (".5, 1/2", "zero point five, one half"),
        ("555-0123 or 500-1000", "five five five, zero one two three or five hundred to one thousand"),
        ("9" * 19, " ".join(["nine"] * 19)),
        ("+44 20 7946 0958", "plus four four, two zero, seven nine four six, zero nine five eight"),
        ("555.010.0123", "five five five, zero one zero, zero one two three"),
        ("123-45-6789, code 4829", "one two three, four five, six seven eight nine, code four eight two nine"),
        ("-5\N{EN DASH}-2°, $-5, $5m", "minus five to minus two degrees, minus five dollars, five million dollars"),
        ("10-4=6, 1e-5", "ten minus four equals six, one times ten to the power of minus five"),
        ("Llama-3.1-8B", "Llama three point one eight B"),
        ("Oct 3-5 in 1492, 1,000th", "October third to fifth in fourteen ninety-two, one thousandth"),
        ("1 1/2 tsp, 2½, 3/4 mi", "one and one half teaspoons, two and one half, three quarters mile"),
        ("⅝, 3/8, 24/7, ↉", "five eighths, three eighths, twenty-four slash seven, zero slash three"),
        ("Timer set for 5m, wait 1m, 20m ago", "Timer set for five minutes, wait one minute, twenty minutes ago"),
        ("Turn left in 50m, it took $5m", "Turn left in fifty meters, it took five million dollars"),
        ("for 30s, 1h30m, the low 70s", "for thirty seconds, one hour thirty minutes, the low seventies"),
        ("1 ft, 6 ft, $5/month", "one foot, six feet, five dollars per month"),
        ("10.0.0.1", "ten dot zero dot zero dot one"),
        ("5 - 3 = 2*1, 1 < 2", "five minus three equals two times one, one less than two"),
        ("Dr. Lee, e.g. at 1 Elm St. in St. Louis", "Doctor Lee, for example at one Elm Street in Saint Louis"),
        ("José in Zürich, Москва & the U.S. too", "Jose in Zurich, Moskva and the U S too"),
        ("`light.kitchen_2` is **on** 💡👍🏽 (at last)", "light dot kitchen two is on, at last"),
        ("See [the docs](https://example.com/a_(b))<br>now", "See the docs now"),
        ("Wait—it\N{RIGHT SINGLE QUOTATION MARK}s “fi\N{SOFT HYPHEN}ne”\x01\ud800", "Wait, it's fine"),
        (r"[one](two) \u0041", "one, two, backslash u zero zero four one"),
    ],
)  # fmt: skip
def test_english_is_written_out(text, words):
    assert " ".join(said(text)) == f"{words}."


@pytest.mark.parametrize(
    ("language", "text", "words"),
    [
        ("es", "¿Son 1.200,5 € el 1º?", ["Son mil doscientos coma cinco € el 1º?"]),
        ("fr-fr", "« Il fait -3 °C. » L'été !", ["Il fait moins trois ° Celsius.", "L'été!"]),
        ("es", "21 °C, 1 hora, el 21", ["veintiún ° Celsius, una hora, el veintiuno."]),
        ("es", "10-20 (-5) el 1.º", ["diez a veinte, menos cinco, el 1º."]),
        ("es", "1,000.25 o 10.0.0.1", ["mil coma veinticinco o diez punto cero punto cero punto uno."]),
        ("fr-fr", "1h05, 9:00, 14 h 30", ["une heure cinq, neuf heures,", "quatorze heures trente."]),
        ("fr-fr", "3,14", ["trois virgule quatorze."]),
        ("pt-br", "-3,5", ["menos três vírgula cinco."]),
        ("zh", "-3.5", ["负 三 点 五."]),
        ("zu", "-3", ["minus three."]),
        ("hi", "नमस्ते। 1,00,000", ["नमस्ते.", "एक लाख."]),
    ],
)
def test_other_languages_keep_their_letters_and_get_their_own_numbers(language, text, words):
    assert said(text, language) == words


@pytest.mark.parametrize(
    ("text", "sentences"),
    [
        ('Ms. Lee said "Hi!" Really?! No. 5 won.', ["Ms. Lee said Hi!", "Really?", "number five won."]),
        ("Ask J. K. Lee. No. Go at 5 p.m. Now.", ["Ask J. K. Lee.", "No.", "Go at five P M.", "Now."]),
        ("Yes。No\N{FULLWIDTH EXCLAMATION MARK}Why", ["Yes.", "No!", "Why."]),
        ("It was wrapped\r\nby an editor.", ["It was wrapped by an editor."]),
        ("# Plan\n\n1. Eat\n- [x] rest\n---\n> Go", ["Plan.", "one. Eat.", "rest.", "Go."]),
        ("| a | b |\n|:-|-|\n| 1 | 2 |\n```sh\nls\n```", ["a, b.", "one, two.", "ls."]),
    ],
)
def test_sentences_end_where_a_reader_stops(text, sentences):
    assert said(text) == sentences


@pytest.mark.parametrize("text", [" ", "...", "👨‍👩‍👧", "---\n```", "** **"])
def test_some_texts_have_nothing_to_say(text):
    assert said(text) == []


def test_only_an_early_sentence_is_cut_at_its_first_clause():
    sentence = "I turned on the light, and then closed the blinds in the hall."
    assert [(phrase.text, phrase.pause) for phrase in phrases(f"{sentence}\n\n{sentence}", "en-us")] == [
        ("I turned on the light,", CLAUSE_PAUSE),
        ("and then closed the blinds in the hall.", PARAGRAPH_PAUSE),
        (sentence, SENTENCE_PAUSE),
    ]


@pytest.mark.parametrize("text", ["on and on " * 300, "round " * 300, "a" * 1000])
def test_an_endless_sentence_is_cut_and_loses_nothing(text):
    assert max(map(len, said(text))) <= 200
    assert "".join(said(text)).replace(" ", "") == text.replace(" ", "") + "."


def test_a_pile_of_accents_is_cut_before_it_is_sorted():
    assert len("".join(said("x" + "\N{COMBINING ACUTE ACCENT}\N{COMBINING DOT BELOW}" * 500, "es"))) == 32


@given(st.text(st.sampled_from("0123456789 .,:-/$%°[]\\aAmpé\n") | st.characters(), max_size=40))
def test_english_leaves_nothing_that_a_model_would_drop(text):
    assert all(regex.fullmatch(r"[A-Za-z][A-Za-z .,;:!?'-]*", each) for each in said(text))
