"""Cutting a template's markup into the pieces that tags are made of.

Inference works on masked text, in which a control token is one character. So no token is ever cut or stripped.
"""

import re
from itertools import pairwise
from os.path import commonprefix

from io_processing.vocabulary import Vocabulary

_FIRST_MASK = 0xD800  # half of a surrogate pair, which no rendered text holds
TOKEN = "[\ud800-\udfff]"
TAG = rf"(?:<[^<>\s]+>|\[\[?/?[A-Za-z_][\w /]*\]\]?|{TOKEN})"


class Masks:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._masks: dict[str, str] = {}

    def put_on(self, text: str) -> str:
        parts = self._vocabulary.split(text)
        parts[1::2] = [self._masks.setdefault(token, chr(_FIRST_MASK + len(self._masks))) for token in parts[1::2]]
        return "".join(parts)

    def take_off(self, text: str) -> str:
        return text.translate({ord(mask): token for token, mask in self._masks.items()})

    def token(self, piece: str) -> int | None:
        """The id of a piece that is one control token."""
        return self._vocabulary.control_tokens.get(self.take_off(piece))

    def is_special(self, piece: str) -> bool:
        return self.token(piece) in self._vocabulary.special


def pieces(text: str) -> list[str]:
    """Runs of blanks, and what stands between them, cut where a tag ends. `<|open|>call<|sep|>` is one piece."""
    atoms = re.findall(rf"{TAG}|\s+|\w+|.", text)
    found = atoms[:1]
    for last, atom in pairwise(atoms):
        ends_tag = not re.match(r"\w", atom) if re.fullmatch(TAG, last) else last == ">" and re.match(f"<|{TAG}", atom)
        if ends_tag or last.isspace() or atom.isspace():
            found.append(atom)
        else:
            found[-1] += atom
    return found


def solid_pieces(text: str) -> list[str]:
    return [piece for piece in pieces(text) if not piece.isspace()]


def shared_start(one: str, other: str) -> str:
    return "".join(commonprefix([pieces(one), pieces(other)]))  # noqa: RUF071 (not paths)


def shared_end(one: str, other: str) -> str:
    return "".join(commonprefix([pieces(one)[::-1], pieces(other)[::-1]])[::-1])  # noqa: RUF071


def leading_blanks(text: str) -> str:
    return text.removesuffix(text.lstrip())


def stands_out(tag: str) -> bool:
    """Whether prose is unlikely to hold it by chance, as it would `Action:`, `->` or a code fence."""
    return bool(re.search(TOKEN, tag) or (re.search(r"[^\W\d]", tag) and re.search(r"""[^\w\s.,:;!?'"()*#-]""", tag)))
