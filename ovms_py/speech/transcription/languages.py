"""Whisper's languages, and the ways in which clients name them."""

import re
from collections.abc import Mapping
from typing import Any

from ovms_py.errors import invalid

_TABLE = """
af afrikaans, am amharic, ar arabic, as assamese, az azerbaijani, ba bashkir, be belarusian, bg bulgarian, bn bengali,
bo tibetan, br breton, bs bosnian, ca catalan, cs czech, cy welsh, da danish, de german, el greek, en english,
es spanish, et estonian, eu basque, fa persian, fi finnish, fo faroese, fr french, gl galician, gu gujarati, ha hausa,
haw hawaiian, he hebrew, hi hindi, hr croatian, ht haitian creole, hu hungarian, hy armenian, id indonesian,
is icelandic, it italian, ja japanese, jw javanese, ka georgian, kk kazakh, km khmer, kn kannada, ko korean, la latin,
lb luxembourgish, ln lingala, lo lao, lt lithuanian, lv latvian, mg malagasy, mi maori, mk macedonian, ml malayalam,
mn mongolian, mr marathi, ms malay, mt maltese, my myanmar, ne nepali, nl dutch, nn nynorsk, no norwegian, oc occitan,
pa punjabi, pl polish, ps pashto, pt portuguese, ro romanian, ru russian, sa sanskrit, sd sindhi, si sinhala,
sk slovak, sl slovenian, sn shona, so somali, sq albanian, sr serbian, su sundanese, sv swedish, sw swahili, ta tamil,
te telugu, tg tajik, th thai, tk turkmen, tl tagalog, tr turkish, tt tatar, uk ukrainian, ur urdu, uz uzbek,
vi vietnamese, yi yiddish, yo yoruba, yue cantonese, zh chinese
"""
NAMES = dict(entry.strip().split(" ", 1) for entry in _TABLE.split(","))  # by code, as OpenAI's replies spell them

_OTHER_CODES = {"cmn": "zh", "fil": "tl", "in": "id", "iw": "he", "jv": "jw", "nb": "no"}
_CODES = {name: code for code, name in NAMES.items()} | _OTHER_CODES | {"burmese": "my", "mandarin": "zh"}
_TO_DETECT = ("", "auto", "und")


class Languages:
    """Those of one model."""

    def __init__(self, generation_config: Mapping[str, Any]) -> None:
        is_multilingual = generation_config.get("is_multilingual", True)
        self.codes = sorted(map(_code, generation_config.get("lang_to_id") or ())) if is_multilingual else ["en"]
        tuned_for = _code(generation_config.get("language") or "") if is_multilingual else "en"
        self._default = tuned_for if tuned_for in self.codes else None

    def choose(self, asked: str | None) -> str | None:
        """The code for such as "en", "en-US" or "English". None leaves it to be detected. Raises InvalidRequest."""
        if (code := _code(asked or "")) in _TO_DETECT:
            return self._default
        if code in self.codes:
            return code
        if self.codes == ["en"]:
            raise invalid("language", "this model knows only English. Leave it out, or use a multilingual model.")
        known = ", ".join(self.codes)
        raise invalid(
            "language", f"this model knows no such language. Leave it out to detect it, or give one of {known}."
        )


def _code(spelling: str) -> str:
    name = re.split("[-_]", spelling.strip("<|> ").lower(), maxsplit=1)[0]
    return _CODES.get(name, name)
