"""What the benchmark asks. Every engine gets the same requests, and no request twice."""

import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from scripts.accuracy.cases import Case
from scripts.speed import agent_script, coding
from scripts.speed.timings import COLD, RESUMED

Json = dict[str, Any]

CHAT_TOKENS = 64
CONVERSATION_TOKENS = 1000
FIRST_PROMPT_TOKENS = 10_000
_CALL_TOKENS = 512
_SUBJECTS = ["tides", "bread", "bridges", "vaccines", "glaciers", "violins", "bees", "maps", "batteries", "railways"]


@dataclass(frozen=True)
class Ask:
    messages: Sequence[Json]
    max_tokens: int
    tools: Sequence[Json] = ()
    ignore_eos: bool = False
    conversation: int = 0  # lets llama.cpp keep each conversation in a slot of its own


@dataclass(frozen=True)
class Batch:
    """Requests that are sent at once. One without a `row` of the report only prepares the engine."""

    row: str | None
    asks: Sequence[Ask]


def bfcl(cases: Sequence[Case], system: str | None) -> Iterator[Batch]:
    """The first case is not timed: it leaves the fixed start of the tool prompt in each engine's cache."""
    opening = [{"role": "system", "content": system}] if system else []
    for index, case in enumerate(cases):
        yield Batch("BFCL request" if index else None, [Ask([*opening, *case.messages], _CALL_TOKENS, case.tools)])


def agent() -> Iterator[Batch]:
    """Three conversations take turns. Their histories are scripted, so that no engine's reply changes a prompt.

    The opening turns, which read the tool list, are not timed.
    """
    histories: list[list[Json]] = [[] for _ in agent_script.CONVERSATIONS]
    for turn, steps in enumerate(zip(*agent_script.CONVERSATIONS, strict=True)):
        for number, (history, (request, name, arguments, result)) in enumerate(zip(histories, steps, strict=True)):
            history.append({"role": "user", "content": request})
            ask = Ask(list(history), _CALL_TOKENS if turn else 1, agent_script.TOOLS, conversation=number)
            yield Batch("Agent turn" if turn else None, [ask])
            function = {"name": name, "arguments": json.dumps(arguments)}
            call = {"id": f"call{turn:05}", "type": "function", "function": function}
            history.append({"role": "assistant", "content": "", "tool_calls": [call]})
            history.append({"role": "tool", "tool_call_id": call["id"], "content": json.dumps(result)})


def chat(clients: int, rounds: int) -> Iterator[Batch]:
    """Replies have a fixed length, so that every engine does the same work. A short first round warms it up."""
    numbers = itertools.count(clients * 1000)
    row = f"Chat, {clients} client{'s' * (clients > 1)}"
    for index in range(rounds + 1):
        asks = [
            Ask([_essay(next(numbers))], CHAT_TOKENS if index else 2, ignore_eos=True, conversation=client)
            for client in range(clients)
        ]
        yield Batch(row if index else None, asks)


def resume(count_tokens: Callable[[Ask], int]) -> Iterator[Batch]:
    """Three long conversations with nothing in common are each read cold, and then each taken up again."""
    openings = [_long_opening(subject, count_tokens) for subject in _SUBJECTS[:3]]
    follow_up = [{"role": "assistant", "content": "Noted."}, {"role": "user", "content": "Which day was busiest?"}]
    for row, more in ((COLD, []), (RESUMED, follow_up)):
        for number, opening in enumerate(openings):
            yield Batch(row, [Ask([*opening, *more], max_tokens=1, conversation=number)])


def edit(rounds: int) -> Iterator[Batch]:
    for subject in coding.SUBJECTS[:rounds]:
        yield Batch("File edit", [Ask([{"role": "user", "content": coding.edit_request(subject)}], _CALL_TOKENS)])


def first_prompt(count_tokens: Callable[[Ask], int]) -> Iterator[Batch]:
    """To the first token. It is asked once, since a second would find it in the cache."""
    question = {"role": "user", "content": "List the files in src."}
    systems = itertools.islice(itertools.accumulate(coding.house_rules()), 0, None, 10)
    asks = (Ask([{"role": "system", "content": system}, question], 1, agent_script.TOOLS) for system in systems)
    yield Batch(
        "First prompt of a coding agent", [next(ask for ask in asks if count_tokens(ask) >= FIRST_PROMPT_TOKENS)]
    )


def _essay(number: int) -> Json:
    subject = _SUBJECTS[number % len(_SUBJECTS)]
    return {"role": "user", "content": f"Essay {number}: explain at length how {subject} work, and why they matter."}


def _long_opening(subject: str, count_tokens: Callable[[Ask], int]) -> list[Json]:
    log = ""
    for day in itertools.count(1):
        log += f"On day {day}, {day * 37 % 101} visitors asked about {subject}. "
        messages = [{"role": "system", "content": f"{subject.title()} desk."}, {"role": "user", "content": log}]
        if count_tokens(Ask(messages, 1)) >= CONVERSATION_TOKENS:
            break
    return messages
