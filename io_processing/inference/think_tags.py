"""Find the tags around a template's reasoning, in masked text."""

import re

from io_processing.formats import ThinkTags
from io_processing.inference import samples
from io_processing.inference.markup import Masks, solid_pieces, stands_out
from io_processing.inference.samples import ANSWER, THOUGHT
from io_processing.inference.turns import Turn, Turns


def written_tags(turns: Turns) -> ThinkTags | None:
    """Those that the template puts around past reasoning, if only beside a call or when told to think."""
    messages = samples.saying(reasoning=THOUGHT), samples.calling(samples.PLAIN_CALLS[0], reasoning=THOUGHT)
    switches: list[dict[str, bool]] = [{}, {"enable_thinking": True, "thinking": True}]
    shown = (turns.of(message, **variables) for variables in switches for message in messages)
    if not (turn := next((turn for turn in shown if THOUGHT in turn.reply), None)) or not (tags := _around(turn)):
        return None
    # What opens every answer, and is never closed there, is the turn's header.
    plain = turns.of(samples.saying())
    opening = plain.header + plain.reply.partition(ANSWER)[0]
    return None if tags.open in opening and tags.close not in opening else tags


def stripped_tags(turns: Turns, masks: Masks) -> ThinkTags | None:
    """Those whose contents the template deletes from a past answer."""
    for close in dict.fromkeys(re.findall(r"""(?<=["'])[<\[]\|?/[^\s<>\[\]"'\\]+[>\]]""", turns.template.source)):
        tags = ThinkTags(close.replace("/", "", 1), close)
        kept = turns.in_history(samples.saying(tags.open + THOUGHT + close + ANSWER))
        if ANSWER in kept and THOUGHT not in kept:
            return ThinkTags(*map(masks.put_on, tags.tags))
    return None


def _around(turn: Turn) -> ThinkTags | None:
    before, _, after = turn.reply.partition(THOUGHT)
    close = "".join(solid_pieces(after.partition(samples.MARK)[0])[:1])
    if not stands_out(close):
        return None
    # Plain words count as an opening tag only if the generation prompt writes them.
    if not before.strip() and turn.cue.strip() and close not in turn.cue:
        return ThinkTags(turn.cue.strip(), close)
    opening = before.strip() or "".join(solid_pieces(turn.header)[-1:])
    return ThinkTags(opening, close) if stands_out(opening) and opening != close else None
