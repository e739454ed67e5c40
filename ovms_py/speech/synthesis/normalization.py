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
_SCALES = {"k": "thousand", "K": "thousand", "M": "million", "B": "billion", "m": "million", "bn": "billion"}
_UNITS = {  # after a number; ~ is the plural's s
    "°": "degree~", "°C": "degree~ Celsius", "°F": "degree~ Fahrenheit", "¢": "cent~",
    "mm": "millimeter~", "cm": "centimeter~", "m": "meter~", "km": "kilometer~", "mi": "mile~",
    "ft": "foot", "m²": "square meter~", "mins": "minute~", "secs": "second~",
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
    **{sign: names[1] for sign, names in _CURRENCIES.items()},
}  # fmt: skip
_PARTS = {"2": "half", "4": "quarter"}  # the others are ordinals
_RANGE_AND_DOT = {"es": ("a", "punto"), "fr": ("à", "point"), "it": ("a", "punto"), "pt": ("a", "ponto")}
_COUNTED = (  # common nouns of those languages, with which a number agrees
    r"(?P<feminine>horas?|heures?|or[ae]|minutes?|secondes?|semanas?|semaines?|personas?|personnes?|pessoas?)"
    r"|(?P<masculine>grad[oi]s?|minut[oi]s?|segundos?|días?|años?|euros?|Celsius|Fahrenheit)"
)
_PUNCTUATION = str.maketrans(
    {
        "\N{RIGHT SINGLE QUOTATION MARK}": "'", "\N{LEFT SINGLE QUOTATION MARK}": "'", "\N{MINUS SIGN}": "-",
        "\N{EN DASH}": "-", "\N{HYPHEN}": "-", "\N{NON-BREAKING HYPHEN}": "-", "…": "...", "℃": "°C", "℉": "°F",
        "。": ". ", "।": ". ", "、": ", ", "—": ", ",
        **{chr(code + 0xFEE0): chr(code) for code in range(0x21, 0x7F)},  # the full-width forms
    }
)  # fmt: skip

_NUMBER = r"(?<!\d)(?:\d{1,3}(?:,\d{3}){1,4}(?!\d)|\d++)(?:\.\d++)?"
_DOTTED = r"(?<![\d.])\d++(?:\.\d++){2,}+"
_INVISIBLE = regex.compile(r"[\p{Cf}\p{Variation_Selector}\N{COMBINING ENCLOSING KEYCAP}]")
_PILED_MARKS = regex.compile(r"\p{M}{30}\K\p{M}++")  # NFC takes quadratic time to sort them
_EMOJI = regex.compile(r"[\p{Extended_Pictographic}\p{Emoji_Modifier}\p{Regional_Indicator}\p{C}]")
_ASIDE = regex.compile(r"[()\[\]{}|]| -+ |--+")  # a reader pauses at these
_SILENT = regex.compile(r"[^\p{L}\p{M}\p{N}\p{Sc}.,;:!?'%&+=@/°-]|(?<!\w)['-]+|['-]++(?!\w)")
_MARKS = regex.compile(r" ?([.,;:!?][.,;:!? ]*)")


def normalized(text: str, language: str) -> str:
    """Words and plain punctuation. It is empty if there is nothing to say."""
    text = unicodedata.normalize("NFC", _PILED_MARKS.sub("", _INVISIBLE.sub("", text))).translate(_PUNCTUATION)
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
    # Last, as a character such as ⑤ or ↉ brings new digits and symbols.
    text = anyascii(regex.sub(r"[^\p{L}\p{N}\p{ASCII}]", " ", _SYMBOL.sub(_symbol, text)))
    text = _SYMBOL.sub(_symbol, text)
    return str(regex.sub(_NUMBER, lambda number: f" {_quantity(number[0])} ", text))


def _with_numbers_spelled(text: str, language: str) -> str:
    """espeak-ng reads symbols and ordinals, but gets the text in parts that end at each mark, also within a number."""

    def words(number: _Match) -> str:
        whole = ("-" if number["minus"] else "") + regex.sub(r"[., ]", "", number["whole"])
        gender = "feminine" if number["feminine"] else "masculine" if number["masculine"] else None
        form = f"cardinal-{gender}" if gender and language in _RANGE_AND_DOT and not number["fraction"] else "cardinal"
        return f" {_spelled(whole, language, form, number['fraction'])} "

    to, dot = _RANGE_AND_DOT.get(language, (",", ","))
    text = regex.sub(r"° ?([CF])\b", lambda scale: "° Celsius" if scale[1] == "C" else "° Fahrenheit", text)
    text = regex.sub(r"(?<=\d)\.(?=[ºª])", "", text)
    text = regex.sub(_DOTTED, lambda match: _dotted(match, dot), text)
    text = regex.sub(r"(?<![\w.,-])(\d[\d.,:]{0,15}+)-(?=\d++(?!-))", rf"\1 {to} ", text)
    if language == "fr":
        text = regex.sub(r"(?<![\d:])(\d\d?)(?: ?h(?![\p{L}/])|:(?=\d\d))(?: ?00|0)?", _french_hour, text)
    text = regex.sub(r"(?<=\d):(?:00(?!\d)|(?=\d))", " ", text)
    grouped = r"(?:,\d{2,3}){0,4},\d{3}" if language == "hi" else r"(?:[. ]\d{3}){1,4}|(?:,\d{3}){2,4}|,\d{3}(?=\.\d)"
    number = (
        rf"(?P<minus>(?<![\w.,-])-)?(?<!\d)(?P<whole>[1-9]\d{{0,2}}(?:{grouped})(?!\d)|\d++)"
        rf"(?:[.,](?P<fraction>\d++))?(?=[ °]{{1,3}}(?:{_COUNTED})\b|)"
    )
    ordinal = r"(?<!\d)\d{1,3}(?:[ºª]|(?:er|re|e|ème)\b)(*SKIP)(*FAIL)"
    return str(regex.sub(f"{ordinal}|{number}", words, text))


def _french_hour(match: _Match) -> str:
    return f"{int(match[1])} {'heures' if int(match[1]) > 1 else 'heure'} "


def _dotted(match: _Match, dot: str) -> str:
    """A version or an address, unless the dots mark thousands."""
    is_address = regex.fullmatch(r"(?:[12]\d\d\.){3}[12]\d\d", match[0])
    is_quantity = not is_address and regex.fullmatch(r"\d{1,3}(?:\.\d{3})++", match[0])
    return match[0] if is_quantity else match[0].replace(".", f" {dot} ")


@lru_cache(maxsize=32)
def _speller(language: str) -> Callable[[int | str, str], str]:
    """Its second argument is one of CLDR's forms: cardinal, cardinal-feminine, ordinal, year..."""
    from unicode_rbnf import FormatPurpose, RbnfEngine

    is_known = language in RbnfEngine.get_supported_languages() and language != "zu"  # Zulu's rules lack a minus
    engine = RbnfEngine.for_language(language if is_known else "en")

    @lru_cache(maxsize=256)
    def spell(number: int | str, form: str) -> str:
        result = engine.format_number(number, FormatPurpose[form.partition("-")[0].upper()])
        return result.text_by_ruleset.get(f"spellout-{form}", result.text) if "-" in form else result.text

    return spell


def _spelled(whole: str, language: str = "en", form: str = "cardinal", fraction: str | None = None) -> str:
    spell, digits = _speller(language), whole.removeprefix("-")
    is_code = len(digits) > _MOST_DIGITS or digits.startswith("0")
    words = _digit_by_digit(digits, language) if is_code else spell(int(digits), form)
    five = spell(5, "cardinal")  # a number without gender, from which to learn the words for a sign and a point
    if digits != whole:
        words = f"{spell(-5, 'cardinal').removesuffix(five)} {words}"
    if fraction:
        point = spell("5.5", "cardinal").removeprefix(five).removesuffix(five)
        as_a_number = language in _RANGE_AND_DOT and len(fraction) == 2
        words = (
            f"{words} {point} {_spelled(fraction, language) if as_a_number else _digit_by_digit(fraction, language)}"
        )
    return words


def _digit_by_digit(digits: str, language: str = "en") -> str:
    return " ".join(_speller(language)(int(digit), "cardinal") if digit.isdigit() else "," for digit in digits)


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


def _unit(symbol: str, *, is_one: bool) -> str:
    name = _UNITS[symbol.replace(" ", "")]
    return name.replace("~", "") if is_one else name.replace("~", "s").replace("foot", "feet")


def _measure(match: _Match) -> str:
    return f" {_quantity(match[1])} {_unit(match[2], is_one=match[1] == '1')} "


def _fraction(match: _Match) -> str:
    above, below = regex.findall(r"\d+", unicodedata.normalize("NFKD", match["parts"]))
    part = _PARTS.get(below) or _spelled(below, form="ordinal")
    words = f"{above} {part}{'' if above == '1' else 's'}"
    unit = _unit(match["unit"], is_one=not match["whole"]) if match["unit"] else ""
    return f" {match['whole']} and {words} {unit} " if match["whole"] else f" {words} {unit} "


def _days(match: _Match) -> str:
    month = next(month for month in _MONTHS if month.startswith(match[1]))
    return f"{month} {match[2]}th" + (f" to {match[3]}th" if match[3] else "")


def _symbol(match: _Match) -> str:
    return f" {_SYMBOLS[match[0]]} "


def _year(match: _Match) -> str:
    words = _spelled(match[1], form="year")
    return regex.sub("ys$", "ies", f"{words}s") if match[2] else words


def _any_of(words: dict[str, str]) -> str:
    return "|".join(map(regex.escape, sorted(words, key=len, reverse=True)))


_SYMBOL = regex.compile(_any_of(_SYMBOLS))
_DAY = r"([12]?\d|3[01])"
_CODES = (  # said digit by digit
    r"(?:\(\d{3}\) ?|(?:\d{1,4}-){1,3}(?=\d{3}-))?\d{3}-(?!\d\d00)\d{4}",  # American phone numbers
    r"\d{3}(?:\.\d{3}\.| \d{3} )\d{4}",
    r"(?<=\+)(?=(?:[ ().-]{0,2}\d){8})\d(?:[ ().-]{0,2}\d){7,14}",  # international ones
    r"(?=[\d-]{9})\d++(?:-\d++){2,}+|\d{5}-(?!\d000)\d{4}|\d{4}(?: \d{4}){3}|\d{10,}+(?<!000)",
    r"(?<=\b(?i:code|pin|zip)(?: is|:)? )\d{4,}+",
)
_RULES: list[tuple[str, str | Callable[[_Match], str]]] = [  # in this order
    (r"\bhttps?://|\\(?=[()\[\]])", ""),  # the latter is around a formula in LaTeX
    (rf"(?<![\w.])({_any_of(_ABBREVIATIONS)})(?!\w)", lambda match: _ABBREVIATIONS[match[1]]),
    (r"(?<!\d \p{Lu}\w{1,20} )\bDr\.(?= \p{Lu})", "Doctor"),
    (r"(?<!\d \w{1,20} |\d(?:st|nd|rd|th) )\bSt\.(?= \p{Lu})", "Saint"),
    (r"\bDr\.", "Drive"),
    (r"\bSt\.", "Street"),
    (r"\bNo\. ?(?=\d)|#(?=\d)", "number "),
    (r"(?<![\w-])(\d{4}-\d\d-\d\d)(?:T|(?![\w-]))", _date),
    (rf"\b({'|'.join(f'{month}|{month[:3]}' for month in _MONTHS)}) {_DAY}(?:-{_DAY})?(?![\w:]|[.,]\d)", _days),
    (rf"(?<![\w\p{{Sc}}-]|\d[.,])(?:{'|'.join(_CODES)})(?![\w-]|\.\d)", lambda match: _digit_by_digit(match[0])),
    (r"(?<![\w.])(\d(?:\.\d++)?)[eE](?:\+|(-))?0?(\d{1,3})\b", r"\1 times 10^\2\3"),
    (r"(\p{Sc})-(?=\d)", r"-\1"),
    (r"(?<=\d)-(?=\d[\d.]{0,9}+ ?=)", " minus "),
    (r"(?<=\p{L}-[\d.]{1,9})-(?=\d)", " "),  # in a name, such as Llama-3.1-8B
    (r"(?<=\d|\d ?(?:%|°[CF]?|[AaPp][Mm]))-(?=-?\p{Sc}?\d)|(?<=\d) - (?=\d[\d:.]{0,9}+(?! =))", " to "),
    (r"(?<=[\w)])\^(?=-?\w)", " to the power of "),
    (r"(?<![\w.])-(?=\p{Sc}?\.?\d)|(?<=\d) - (?=\d)", " minus "),
    (r"(?<![\d:])([01]?\d|2[0-4]):([0-5]\d)(?::([0-5]\d))?(?!\d)(?: ?(?P<half>(?i:[ap]\.?m\b)))?", _time),
    (r"(?i)(?<=\d|\d:\d\d) {0,2}([ap])\.?m\b(?:\.(?!$))?", lambda match: f" {match[1].upper()} M"),
    (r"(?<![\w.])(?:\p{L}\.){2,}+(?!\w)", lambda match: match[0].upper().replace(".", " ")),
    (_DOTTED, lambda match: match[0].replace(".", " dot ")),
    (r"(?<![\w.])\.(?=\d)", "0."),
    (r"(?<=\w)\.(?=\p{Ll})", " dot "),
    (r"(?<=\d|\d ?\p{L}{1,3})/(?=(?:hour|day|night|week|month|year|person)\b)", " per "),
    (rf"(?P<sign>\p{{Sc}})(?<=[{''.join(_CURRENCIES)}]) ?(?P<amount>{_NUMBER})"
     rf"(?P<scale>(?:{_any_of(_SCALES)}| (?:thousand|[mb]illion|trillion))\b)?", _money),
    (r"(?<![\d/.,])(?:(?P<whole>\d++) ?)?(?P<parts>[¼-¾⅐-⅞]|(?<!\d)(?:1/[234]|2/3|3/4|[1357]/8|1?[13579]/16)(?![\d/]))"
     rf"(?: ?(?P<unit>{_any_of(_UNITS)})(?![\w']))?", _fraction),
    (r"(?<=\dh ?\d\d?)m(?!\p{L})|(?<=\d)m(?= ?\d\d?s\b)", " min "),  # 1h30m, 5m 30s
    (r"(?<=\b(?i:wait(?: for)?|takes?|took|(?:timer|alarm)(?: is)?(?: set)? (?:for|to|in)) \d{1,3})m\b(?!/)"
     r"|(?<=(?<!\p{L})\d{1,3})m(?= (?:ago|later|timer)\b)", " min"),  # elsewhere it is meters
    (r"(?<=\d)h(?=\d)", " h "),
    (r"(?<=(?:\b(?i:for|in|within|after|every|wait|takes|took)|min) {1,2}\d{1,3}|\d\.\d{1,3})s\b", " sec"),
    (rf"({_NUMBER}) ?(° [CF]|{_any_of(_UNITS)})(?![\w'])", _measure),
    (r"(?<!\d|\d[,.])(\d{1,3}(?:,\d{3}){1,2}|\d{1,9})(?i:st|nd|rd|th)\b",
     lambda match: _spelled(str(int(match[1].replace(",", ""))), form="ordinal")),
    (r"(?<!\w|\d[.,])((?:1[5-9]|20|(?<=\b(?i:in|year|since) )1[0-4])\d\d|[2-9]0(?='?s))('?s)?(?![\w%]|[.,]\d)", _year),
    (r"(?<=\d)(?: ?[x*] ?)(?=\d)", " times "),
    (r"~(?=\d)", " about "),
    (r"(?<=\b[A-G])#", " sharp "),
    (r"[-=]>", "→"),
]  # fmt: skip
_ENGLISH = [(regex.compile(pattern), words) for pattern, words in _RULES]
