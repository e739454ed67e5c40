"""Text normalization: numbers, symbols and abbreviations become the words that a reader would say.

The models drop what they cannot read, and give no error. SpeechT5 has no digits. Kokoro's English phonemizer has only
ASCII, reads "10-20" as "ten minus twenty", and crashes on a number of sixteen digits.
"""

import datetime
import re
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache

import regex

_Match = re.Match[str]  # `regex` has no types, and its matches have the same interface

_MOST_DIGITS = 12  # of a quantity; more are a code
_MONTHS = "January February March April May June July August September October November December".split()  # noqa: SIM905
_CURRENCIES = {
    "$": ("dollar", "dollars", "cent", "cents"),
    "€": ("euro", "euros", "cent", "cents"),
    "£": ("pound", "pounds", "penny", "pence"),
    "¥": ("yen", "yen", "sen", "sen"),
    "₹": ("rupee", "rupees", "paisa", "paise"),
}
_SCALES = {"k": "thousand", "K": "thousand", "M": "million", "B": "billion", "bn": "billion"}
_UNITS = {  # after a number; ~ is the plural's s
    "°": "degree~", "°C": "degree~ Celsius", "°F": "degree~ Fahrenheit", "¢": "cent~",
    "mm": "millimeter~", "cm": "centimeter~", "m": "meter~", "km": "kilometer~", "mi": "mile~",
    "km/h": "kilometer~ per hour", "m/s": "meter~ per second", "mph": "mile~ per hour",
    "mg": "milligram~", "g": "gram~", "kg": "kilogram~", "oz": "ounce~", "lb": "pound~", "lbs": "pound~",
    "ml": "milliliter~", "mL": "milliliter~", "tsp": "teaspoon~", "tbsp": "tablespoon~",
    "ms": "millisecond~", "sec": "second~", "min": "minute~", "h": "hour~", "hr": "hour~", "hrs": "hour~",
    "V": "volt~", "W": "watt~", "kW": "kilowatt~", "kWh": "kilowatt hour~", "hPa": "hectopascal~", "dB": "decibel~",
    "Hz": "hertz", "kHz": "kilohertz", "MHz": "megahertz", "GHz": "gigahertz",
    "kB": "kilobyte~", "KB": "kilobyte~", "MB": "megabyte~", "GB": "gigabyte~", "TB": "terabyte~",
}  # fmt: skip
_ABBREVIATIONS = {
    "e.g.": "for example", "i.e.": "that is", "etc.": "et cetera", "vs.": "versus", "approx.": "approximately",
    "Mr.": "Mister", "Mrs.": "Missus", "Prof.": "Professor", "Mt.": "Mount", "Jr.": "Junior", "Sr.": "Senior",
    "Ave.": "Avenue", "Rd.": "Road", "Blvd.": "Boulevard", "US": "U S",
    **{f"{month[:3]}.": month for month in _MONTHS if month != "May"}, "Sept.": "September",
}  # fmt: skip
_SYMBOLS = {
    "%": "percent", "&": "and", "+": "plus", "=": "equals", "@": "at", "/": "slash", "\\": "backslash",
    "\N{MULTIPLICATION SIGN}": "times", "÷": "divided by", "±": "plus or minus", "≈": "about", "≠": "does not equal",
    "<": "less than", ">": "greater than", "≤": "at most", "≥": "at least", "→": "to", "°": "degrees", "§": "section",
    "²": "squared", "³": "cubed", "√": "the square root of", "∞": "infinity", "π": "pi", "µ": "micro",
    "½": "one half", "⅓": "one third", "⅔": "two thirds", "¼": "one quarter", "¾": "three quarters",
    **{sign: names[1] for sign, names in _CURRENCIES.items()},
}  # fmt: skip
_FRACTIONS = {"1/2": "½", "1/3": "⅓", "2/3": "⅔", "1/4": "¼", "3/4": "¾"}
_PUNCTUATION = str.maketrans(
    {
        "\N{RIGHT SINGLE QUOTATION MARK}": "'", "\N{LEFT SINGLE QUOTATION MARK}": "'", "\N{MINUS SIGN}": "-",
        "\N{EN DASH}": "-", "\N{HYPHEN}": "-", "\N{NON-BREAKING HYPHEN}": "-", "…": "...", "℃": "°C", "℉": "°F",
        "。": ". ", "।": ". ", "、": ", ", "—": ", ",
        **{chr(code + 0xFEE0): chr(code) for code in range(0x21, 0x7F)},  # the full-width forms
    }
)  # fmt: skip

_NUMBER = r"(?<!\d)(?:\d{1,3}(?:,\d{3}){1,4}(?!\d)|\d++)(?:\.\d++)?"
_INVISIBLE = regex.compile(r"[\p{Cf}\p{Variation_Selector}\N{COMBINING ENCLOSING KEYCAP}]")
_EMOJI = regex.compile(r"[\p{Extended_Pictographic}\p{Emoji_Modifier}\p{Regional_Indicator}\p{C}]")
_ASIDE = regex.compile(r"[()\[\]{}|]| -+ |--+")  # a reader pauses at these
_SILENT = regex.compile(r"[^\p{L}\p{M}\p{N}\p{Sc}.,;:!?'%&+=@/°-]|(?<!\w)['-]+|['-]++(?!\w)")
_MARKS = regex.compile(r" ?([.,;:!?][.,;:!? ]*)")


def normalized(text: str, language: str) -> str:
    """Words and plain punctuation. It is empty if there is nothing to say."""
    text = _INVISIBLE.sub("", unicodedata.normalize("NFC", text)).translate(_PUNCTUATION)
    text = regex.sub(r"\d", lambda digit: str(unicodedata.decimal(digit[0], 0)), _EMOJI.sub(" ", text))
    text = " ".join(text.split())
    text = _english(text) if language.startswith("en") else _with_numbers_spelled(text, language.partition("-")[0])
    text = " ".join(_SILENT.sub(" ", _ASIDE.sub(", ", text)).split())
    text = _MARKS.sub(lambda marks: min(marks[1], key="?!.:;, ".index) + " ", text)  # the strongest of a run
    return text.lstrip(".,;:!? ").rstrip()


def _english(text: str) -> str:
    from anyascii import anyascii

    for pattern, words in _ENGLISH:
        text = pattern.sub(words, text)
    # Last, as a character such as ⑤ or ⅝ brings new digits.
    text = regex.sub(r"[^\p{L}\p{N}\p{ASCII}]", " ", text)
    return str(regex.sub(_NUMBER, lambda number: f" {_quantity(number[0])} ", anyascii(text)))


def _with_numbers_spelled(text: str, language: str) -> str:
    """espeak-ng reads symbols and ordinals, but gets the text in parts that end at each mark, also within a number."""

    def words(number: _Match) -> str:
        plain = regex.sub(r"[., ]", "", number["whole"])
        sign = "-" if number["minus"] else ""
        return f" {_spelled(sign + plain, language, fraction=number['fraction'])} "

    text = regex.sub(r"° ?([CF])\b", lambda scale: "° Celsius" if scale[1] == "C" else "° Fahrenheit", text)
    grouped = r"[1-9]\d{0,2}(?:,\d{2,3}){0,4},\d{3}" if language == "hi" else r"[1-9]\d{0,2}(?:[. ]\d{3}){1,4}"
    number = rf"(?P<minus>(?<!\S)-)?(?<!\d)(?P<whole>{grouped}(?!\d)|\d++)(?:[.,](?P<fraction>\d++))?"
    ordinal = r"(?<!\d)\d{1,3}\.?(?:[ºª]|(?:er|re|e|ème)\b)(*SKIP)(*FAIL)"
    return str(regex.sub(f"{ordinal}|{number}", words, regex.sub(r"(?<=\d):(?=\d)", " ", text)))


@lru_cache(maxsize=32)
def _speller(language: str) -> Callable[[int | str, str], str]:
    from unicode_rbnf import FormatPurpose, RbnfEngine

    engine = RbnfEngine.for_language(language if language in RbnfEngine.get_supported_languages() else "en")
    return lambda number, purpose: engine.format_number(number, FormatPurpose[purpose]).text


def _spelled(whole: str, language: str = "en", purpose: str = "CARDINAL", fraction: str | None = None) -> str:
    spell, digits = _speller(language), whole.removeprefix("-")
    is_code = len(digits) > _MOST_DIGITS or digits.startswith("0")
    words = _digit_by_digit(digits, language) if is_code else spell(int(digits), purpose)
    if digits != whole:
        words = f"{spell(-1, 'CARDINAL').split()[0]} {words}"
    if fraction:
        point = " ".join(spell("1.1", "CARDINAL").split()[1:-1])
        words = f"{words} {point} {_digit_by_digit(fraction, language)}"
    return words


def _digit_by_digit(digits: str, language: str = "en") -> str:
    names = {digit: _speller(language)(int(digit), "CARDINAL") for digit in set(digits) if digit.isdigit()}
    return " ".join(names.get(digit, ",") for digit in digits)


def _quantity(number: str) -> str:
    whole, _, fraction = number.replace(",", "").partition(".")
    return _spelled(whole, fraction=fraction)


def _date(match: _Match) -> str:
    with suppress(ValueError):
        day = datetime.date.fromisoformat(match[1])
        return f"{_MONTHS[day.month - 1]} {day.day}th, {day.year} "
    return match[0]


def _time(match: _Match) -> str:
    hour, minute, second = int(match[1]), int(match[2]), int(match[3] or 0)
    on_the_hour = "" if match["half"] else "o'clock" if 0 < hour <= 12 else "hundred"
    minutes = on_the_hour if not minute else f"oh {minute}" if minute < 10 else minute
    return f"{hour} {minutes}{f' and {second} sec' if second else ''} {match['half'] or ''}"


def _money(match: _Match) -> str:
    one, many, cent, cents = _CURRENCIES[match["sign"]]
    whole, _, fraction = match["amount"].partition(".")
    if scale := match["scale"]:
        return f" {_quantity(match['amount'])} {_SCALES.get(scale, scale.strip())} {many} "
    if len(fraction) != 2:
        return f" {_quantity(match['amount'])} {one if match['amount'] == '1' else many} "
    large = f"{_quantity(whole)} {one if whole == '1' else many}"
    small = f"{int(fraction)} {cent if fraction == '01' else cents}"
    return f" {large} " if fraction == "00" else f" {small} " if whole == "0" else f" {large} and {small} "


def _measure(match: _Match) -> str:
    return f" {_quantity(match[1])} {_UNITS[match[2].replace(' ', '')].replace('~', '' if match[1] == '1' else 's')} "


def _year(match: _Match) -> str:
    words = _spelled(match[1], purpose="YEAR")
    return regex.sub("ys$", "ies", f"{words}s") if match[2] else words


def _any_of(words: dict[str, str]) -> str:
    return "|".join(map(regex.escape, sorted(words, key=len, reverse=True)))


_RULES: list[tuple[str, str | Callable[[_Match], str]]] = [  # in this order
    (r"\bhttps?://", ""),
    (rf"(?<![\w.])({_any_of(_ABBREVIATIONS)})(?!\w)", lambda match: _ABBREVIATIONS[match[1]]),
    (r"(?<!\d \p{Lu}\w{1,20} )\bDr\.(?= \p{Lu})", "Doctor"),
    (r"(?<!\d \w{1,20} |\d(?:st|nd|rd|th) )\bSt\.(?= \p{Lu})", "Saint"),
    (r"\bDr\.", "Drive"),
    (r"\bSt\.", "Street"),
    (r"\bNo\. ?(?=\d)|#(?=\d)", "number "),
    (r"(?<![\w-])(\d{4}-\d\d-\d\d)(?:T|(?![\w-]))", _date),
    (rf"\b({'|'.join(_MONTHS)}) ([12]?\d|3[01])(?![\w:]|[.,]\d)", r"\1 \2th"),
    (r"(?<![\w-])(?:\(\d{3}\) ?|(?:\d{1,4}-){1,3}(?=\d{3}-))?\d{3}-(?!\d\d00)\d{4}(?![\w-])",
     lambda match: _digit_by_digit(match[0])),
    (r"(?<=\d|\d ?(?:%|°[CF]?|[AaPp][Mm]))-(?=\p{Sc}?\d)|(?<=\d) - (?=\d[\d:.]{0,9}+(?! =))", " to "),
    (r"(?<![\w.])-(?=\p{Sc}?\.?\d)|(?<=\d) - (?=\d)", " minus "),
    (r"(?<![\d:])([01]?\d|2[0-4]):([0-5]\d)(?::([0-5]\d))?(?!\d)(?: ?(?P<half>(?i:[ap]\.?m\b)))?", _time),
    (r"(?i)(?<=\d|\d:\d\d) {0,2}([ap])\.?m\b(?:\.(?!$))?", lambda match: f" {match[1].upper()} M"),
    (r"(?<![\w.])(?:\p{L}\.){2,}+(?!\w)", lambda match: match[0].upper().replace(".", " ")),
    (r"(?<![\d.])\d++(?:\.\d++){2,}+", lambda match: match[0].replace(".", " dot ")),
    (r"(?<![\w.])\.(?=\d)", "0."),
    (r"(?<=\w)\.(?=\p{Ll})", " dot "),
    (rf"(?P<sign>\p{{Sc}})(?<=[{''.join(_CURRENCIES)}]) ?(?P<amount>{_NUMBER})"
     rf"(?P<scale>(?:{_any_of(_SCALES)}| (?:thousand|[mb]illion|trillion))\b)?", _money),
    (rf"({_NUMBER}) ?(° [CF]|{_any_of(_UNITS)})(?![\w'])", _measure),
    (r"(?<![\d,.])(\d{1,9})(?:st|nd|rd|th)\b", lambda match: _spelled(str(int(match[1])), purpose="ORDINAL")),
    (r"(?<!\w|\d[.,])((?:1[5-9]|20)\d\d|[2-9]0(?='?s))('?s)?(?![\w%]|[.,]\d)", _year),
    (r"(?<![\d/])[123]/[234](?![\d/])", lambda match: _FRACTIONS.get(match[0], match[0])),
    (r"(?<=\d)(?: ?[x*] ?)(?=\d)", " times "),
    (r"(?<=\d)\^(?=\d)", " to the power of "),
    (r"~(?=\d)", " about "),
    (r"(?<=\b[A-G])#", " sharp "),
    (r"[-=]>", "→"),
    (_any_of(_SYMBOLS), lambda match: f" {_SYMBOLS[match[0]]} "),
]  # fmt: skip
_ENGLISH = [(regex.compile(pattern), words) for pattern, words in _RULES]
