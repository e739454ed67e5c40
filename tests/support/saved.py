"""Text files as editors and shells save them, and as accidents leave them."""

import codecs

from hypothesis import strategies as st

ENCODINGS = {
    "utf-8": str.encode,
    "notepad": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "cr": lambda text: text.replace("\n", "\r").encode(),
}

_PIECES = [
    *"{}[]<>:,;#\"'\\/.-\n\0é",
    "null",
    "true",
    "0",
    "-1",
    "1e999",
    "9" * 5000,
    "\\ud800",
    "\\u0000",
    "\\x",
    '""',
]


@st.composite
def damaged(draw, text):
    data = text.encode()
    pieces = st.sampled_from(_PIECES).map(str.encode) | st.sampled_from(data.split()) | st.binary(max_size=2)
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.sampled_from(range(len(data))))
        data = data[:start] + draw(pieces) + data[start + draw(st.integers(0, 12)) :]
    return data
