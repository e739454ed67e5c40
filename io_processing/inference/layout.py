"""The markup of a turn that is no part of its calls: what wraps an answer, and what ends the turn. In masked text."""

import re
from collections.abc import Collection
from dataclasses import replace

from io_processing.conversation import Message
from io_processing.formats import ThinkTags
from io_processing.inference import samples
from io_processing.inference.markup import Masks, solid_pieces, stands_out
from io_processing.inference.samples import ANSWER, THOUGHT
from io_processing.inference.turns import Turns
from io_processing.vocabulary import any_of


class Layout:
    """`end_tokens` are those of the model's settings. Generation stops at them, whatever the template means."""

    def __init__(self, turns: Turns, masks: Masks, think: ThinkTags | None, end_tokens: Collection[int]) -> None:
        self._turns, self._masks, self._end_tokens = turns, masks, end_tokens
        self._think_tags = think.tags if think else ()
        before, _, tail = turns.of(samples.saying()).reply.partition(ANSWER)
        after_thought = turns.of(samples.saying(reasoning=THOUGHT)).reply.partition(THOUGHT)[2].partition(ANSWER)[0]
        with_preamble = turns.of(replace(samples.calling(samples.PLAIN_CALLS[0]), content=ANSWER)).reply
        before_call = with_preamble.rpartition(samples.TEXT)[0].partition(ANSWER)[2]
        in_mid_turn = {*solid_pieces(after_thought), *solid_pieces(before_call)}

        # Some templates leave the last turn open.
        self.turn_end = self._turn_end(
            tail.strip() or turns.in_history(samples.saying()).partition(ANSWER)[2], in_mid_turn
        )
        closing, _, self._appended = tail.partition(self.turn_end) if self.turn_end else (tail, "", "")
        opening = self._without_think_tags(before)
        reopening = self._without_think_tags(after_thought).removesuffix(opening).strip()
        wrappers = dict.fromkeys([opening, reopening, *solid_pieces(closing)])
        self.hidden = tuple(tag for tag in wrappers if stands_out(tag) and tag not in self._think_tags)

    def reply(self, message: Message) -> str:
        """What the model would generate, without the token that stops it."""
        reply = self._turns.of(message).reply.removesuffix(self._appended)
        ends = [mask for mask in set(reply) if not mask.isascii() and self._masks.token(mask) in self._end_tokens]
        return re.split(any_of([self.turn_end, *ends]), reply)[0]

    def calls_alone(self, message: Message) -> str:
        reply = re.sub(rf"\A(?:{any_of([*self._think_tags, *self.hidden])}|\s)*", "", self.reply(message))
        return re.sub(rf"(?:{any_of(self.hidden)}|\s)*\Z", "", reply)

    def _turn_end(self, tail: str, in_mid_turn: Collection[str]) -> str:
        """The first end token, or special token that never occurs in mid-turn. Failing both, a plain tag like that."""
        declared = [character for character in tail if self._masks.token(character) in self._end_tokens]
        final = [piece for piece in solid_pieces(tail) if piece not in in_mid_turn]
        return min([*declared, *filter(self._masks.is_special, final)] or final, key=tail.find, default="")

    def _without_think_tags(self, text: str) -> str:
        return re.sub(any_of(self._think_tags), "", text).strip()
