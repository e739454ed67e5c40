"""Whisper's loops, in which it writes a phrase over and over. Text that is streamed cannot be taken back."""

import regex

# A space, or a letter of a script that is written without spaces.
_WORD_START = regex.compile(r"\s|(?=\p{L})[\p{Han}\p{Hira}\p{Kana}\p{Thai}\p{Laoo}\p{Khmr}\p{Mymr}\p{Tibt}]")
_LAST_WORD_START = regex.compile(_WORD_START.pattern, regex.REVERSE)

# In characters.
_PHRASE = 12  # text is new unless so much of it has occurred before
_PASSAGE = 60  # it loops once so much occurs for the third time


class Draft:
    """The text of one window. What it settles depends on that text alone, and not on the pieces that it came in."""

    def __init__(self, text: str = "") -> None:
        self.text, self.loops = "", False
        self._new = self._read = 0  # the end of what is known to be new, and of what has been looked at
        self.add(text)

    def add(self, text: str) -> None:
        self.text += text if self.text else as_new_word(text)
        while not self.loops and self._read + _PHRASE <= len(self.text):
            at, self._read = self._read, self._read + 1
            if self.text.find(self.text[at : at + _PHRASE]) == at:
                self._new = self._read
            elif (start := at + _PHRASE - _PASSAGE) >= self._new:
                passage = self.text[start : start + _PASSAGE]
                self.loops = 0 <= self.text.find(passage, self.text.find(passage) + 1) < start

    @property
    def repeats(self) -> bool:
        """Whether it ends in a phrase that it had before. Whisper loses count of those."""
        return self._read - self._new > _PHRASE

    @property
    def settled(self) -> str:
        """In whole words, the start that is no part of a loop, whatever follows."""
        cut = _LAST_WORD_START.search(self.text, endpos=self._new + 1)
        return self.text[: cut.start()].rstrip() if cut else ""

    @property
    def until_loop(self) -> str:
        """With the loop's first round."""
        cut = _WORD_START.search(self.text, self._new)
        return self.text[: cut.start() if cut else self._new].rstrip()


def as_new_word(text: str) -> str:
    """So that it does not run into the text before it."""
    return text if not text or _WORD_START.match(text) else f" {text}"
