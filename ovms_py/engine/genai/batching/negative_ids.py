"""Prompts that the model reads as usual, and that the engine's prefix cache takes for other ones.

A negative token id counts from the end of the embedding table, so `id - vocabulary_size` computes what `id` does. The
prefix cache hashes the ids as they are given. A repetition penalty looks up each id of the prompt, and a negative one
makes the whole step fail.
"""

import hmac
import secrets
from collections.abc import Sequence

SALTED_TOKENS = 32  # two salts give the same signs to all of these once in 2**30


class NegativeIds:
    def __init__(self, vocabulary_size: int) -> None:
        self.vocabulary_size = vocabulary_size
        self._key = secrets.token_bytes()  # so that nobody can search for a salt that has another's signs

    def salted(self, prompt: Sequence[int], salt: str) -> list[int]:
        """The salt chooses the signs of the first tokens. The first two are negative, as in no other prompt."""
        return self._signed(prompt, int.from_bytes(hmac.digest(self._key, salt.encode(), "sha256")) | 0b11)

    def uncached(self, prompt: Sequence[int]) -> list[int]:
        """With signs that no other prompt has had, and padded to have room for them. The cache holds its first token
        at most.

        If the second token that a step echoes is negative, the engine reads from before the start of its logits. So the
        second and third are not, and a step that reads the first must read all that have signs.
        """
        padded = [*prompt, *[0] * (SALTED_TOKENS - len(prompt))]
        return self._signed(padded, secrets.randbits(SALTED_TOKENS) & ~0b110 | 1)

    def ending_negative(self, prompt: Sequence[int]) -> list[int]:
        """No longer prompt begins with this one, so none is handed the blocks of its reply."""
        return [*prompt[:-1], prompt[-1] - self.vocabulary_size]

    def _signed(self, prompt: Sequence[int], signs: int) -> list[int]:
        start = [token - self.vocabulary_size * (signs >> at & 1) for at, token in enumerate(prompt[:SALTED_TOKENS])]
        return [*start, *prompt[SALTED_TOKENS:]]
