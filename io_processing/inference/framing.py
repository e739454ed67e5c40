"""Tell the markup of a block of calls from that of each call in it, in masked text."""

import re
from dataclasses import dataclass, replace
from typing import Any

from io_processing.inference.markup import TAG, leading_blanks, pieces, shared_end, shared_start, solid_pieces
from io_processing.inference.samples import ID


@dataclass(frozen=True)
class Framing:
    """`start padding [ head CALL foot joint head CALL foot ] padding end`"""

    head: str
    foot: str
    joint: str | None  # None: the template takes one call a turn
    start: str = ""
    end: str = ""
    padding: str = ""
    array: bool = False
    repeats_block: bool = False

    def fields(self) -> dict[str, Any]:
        """As a `Syntax` has them."""
        block = {"start": self.start, "end": self.end, "padding": self.padding, "array": self.array}
        if self.array:
            return block | {"separator": ", "}
        if self.repeats_block or (not self.start and self.head):
            return block | {"separator": None, "gap": self.joint or ""}
        return block | {"separator": self.joint}

    def with_block(self) -> "Framing":
        """If there is no block, the head and the foot make one for each call."""
        if self.start or not self.head.strip():
            return self
        padding = self.head.removeprefix(self.head.rstrip())
        return Framing("", "", self.joint, self.head.strip(), self.foot.strip(), padding, repeats_block=True)

    def with_outer_tags_as_block(self) -> "Framing":
        """If there is no block and the head has two tags, the outer one makes a block for each call."""
        heads, feet = solid_pieces(self.head), solid_pieces(self.foot)
        if self.start or len(heads) < 2 or len(feet) < 2 or not re.match(f"<|{TAG}", heads[1]):
            return self
        head, foot = self.head.removeprefix(heads[0]), self.foot.removesuffix(feet[-1]).rstrip()
        return Framing(head.lstrip(), foot, self.joint, heads[0], feet[-1], leading_blanks(head), repeats_block=True)


def frame(before: str, between: str | None, after: str, *, may_be_array: bool = False) -> Framing:
    """From the text around two calls, or around the only one."""
    opening, closing = before.rstrip(), after.lstrip()
    if may_be_array and opening.endswith("[") and closing.startswith("]") and (between or ",").strip() == ",":
        return replace(_block(opening[:-1], closing[1:], Framing("", "", between)), array=True)
    if between is None:
        return Framing(before, after, None)
    if between.startswith(after) and between.removeprefix(after).endswith(before):
        return Framing(before, after, between.removeprefix(after).removesuffix(before))
    head = shared_end(before, between).lstrip()
    foot = shared_start(between.removesuffix(head), after).rstrip()
    call = Framing(head, foot, between.removesuffix(head).removeprefix(foot))
    return _block(before.removesuffix(head), after.removeprefix(foot), call)


def split_head(head: str) -> tuple[str, str]:
    """The tag in what precedes a name or a key, and the rest: `<invoke name="` is `<invoke` and ` name="`."""
    first = "".join(pieces(head)[:1])
    whole_tag = re.match(rf"{TAG}((?!{ID})\w+{TAG})*", head) if first == head else None
    tag = whole_tag[0] if whole_tag else first.rstrip("\"'")
    return tag, head.removeprefix(tag)


def split_foot(foot: str) -> tuple[str, str]:
    """The punctuation after a call's arguments, such as the end of a code fence, and the tag after that."""
    rest = foot.lstrip(" \n`})]")
    return foot.removesuffix(rest), rest.rstrip()


def _block(start: str, end: str, calls: Framing) -> Framing:
    return replace(calls, start=start.strip(), end=end.strip(), padding=start.removeprefix(start.rstrip()))
