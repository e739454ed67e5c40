"""What the benchmark asks. Every engine gets the same requests, and none that is timed finds itself in the cache."""

import base64
import io
import itertools
import json
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any

import PIL.Image

from scripts.accuracy import environment
from scripts.accuracy.cases import DEFAULT_CATEGORIES, sample
from scripts.speed import agent_script, coding

Json = dict[str, Any]

CHAT_TOKENS = 64
CONVERSATION_TOKENS = 1000
FIRST_PROMPT_TOKENS = 10_000
SYSTEM_PROMPT_TOKENS = 4000
_CALL_TOKENS = 512
_SUBJECTS = ["tides", "bread", "bridges", "vaccines", "glaciers", "violins", "bees", "maps", "batteries", "railways"]


@dataclass(frozen=True)
class Ask:
    messages: Sequence[Json]
    max_tokens: int
    tools: Sequence[Json] = ()
    ignore_eos: bool = False
    conversation: int = 0  # lets llama.cpp keep each conversation in a slot of its own
    fields: Json = field(default_factory=dict)  # more of the chat request
    delay: float = 0  # seconds after the start of its batch


class Load(Enum):
    """A way to load the model anew, and the row of the report that has its time."""

    START = "From the start to ready"
    RELOAD = "A reload, until it has settled"
    PRELOAD = "A preload, until it has settled"


@dataclass(frozen=True)
class Batch:
    """Requests that are sent at once. One without a `row` of the report only prepares the engine."""

    row: str | None
    asks: Sequence[Ask]
    baseline: str | None = None  # another row, which this one is compared with
    after: Load | None = None  # the requests follow it at once


@dataclass(frozen=True)
class Options:
    count_tokens: Callable[[Ask], int]
    rounds: int = 3
    cases: int = 20
    seed: int = 0
    system: str | None = None


def bfcl(options: Options) -> Iterator[Batch]:
    """The first case is not timed: it leaves the fixed start of the tool prompt in each engine's cache."""
    pool = environment.load_cases(DEFAULT_CATEGORIES)
    cases = sample(pool, 1, 0, "tuning") + sample(pool, options.cases, options.seed, "held-out")
    opening = [{"role": "system", "content": options.system}] if options.system else []
    for index, case in enumerate(cases):
        yield Batch("BFCL request" if index else None, [Ask([*opening, *case.messages], _CALL_TOKENS, case.tools)])


def agent(options: Options) -> Iterator[Batch]:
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


def chat(options: Options) -> Iterator[Batch]:
    for clients in (1, 8):
        yield from _chats(clients, options.rounds)


def _chats(clients: int, rounds: int) -> Iterator[Batch]:
    """Replies have a fixed length, so that every engine does the same work. A short first round warms it up."""
    numbers = itertools.count(clients * 1000)
    row = f"Chat, {clients} client{'s' * (clients > 1)}"
    for index in range(rounds + 1):
        asks = [
            Ask([_essay(next(numbers))], CHAT_TOKENS if index else 2, ignore_eos=True, conversation=client)
            for client in range(clients)
        ]
        yield Batch(row if index else None, asks)


def resume(options: Options) -> Iterator[Batch]:
    """Three long conversations with nothing in common are each prefilled cold, and then each taken up again."""
    openings = [_long_opening(subject, options.count_tokens) for subject in _SUBJECTS[:3]]
    follow_up = [{"role": "assistant", "content": "Noted."}, {"role": "user", "content": "Which day was busiest?"}]
    cold = "Long conversation, cold"
    for row, more, baseline in ((cold, [], None), ("Long conversation, resumed", follow_up, cold)):
        for number, opening in enumerate(openings):
            yield Batch(row, [Ask([*opening, *more], max_tokens=1, conversation=number)], baseline)


def edit(options: Options) -> Iterator[Batch]:
    for subject in coding.SUBJECTS[: options.rounds]:
        yield Batch("File edit", [Ask([{"role": "user", "content": coding.edit_request(subject)}], _CALL_TOKENS)])


def first_prompt(options: Options) -> Iterator[Batch]:
    """To the first token. It is asked once, since a second would find it in the cache."""
    question = {"role": "user", "content": "List the files in src."}
    systems = itertools.islice(itertools.accumulate(coding.house_rules()), 0, None, 10)
    asks = (Ask([{"role": "system", "content": system}, question], 1, agent_script.TOOLS) for system in systems)
    ask = next(ask for ask in asks if options.count_tokens(ask) >= FIRST_PROMPT_TOKENS)
    yield Batch("First prompt of a coding agent", [ask])


def guidance(options: Options) -> Iterator[Batch]:
    """Each guided request follows a free one of the same length. The first round compiles the grammars."""
    city = {"type": "object", "properties": {"name": {"type": "string"}, "population": {"type": "integer"}}}
    guided = {  # neither schema can end within a reply
        "A list of objects": _formatted({"type": "array", "items": city, "minItems": 50}),
        "A string of bounded length": _formatted({"type": "string", "minLength": 640, "maxLength": 1000}),
    }
    numbers, free = itertools.count(500), "Free text"
    for index in range(options.rounds + 1):
        yield Batch(free if index else None, [Ask([_essay(next(numbers))], CHAT_TOKENS, ignore_eos=True)])
        for row, fields in guided.items():
            yield Batch(row if index else None, [Ask([_essay(next(numbers))], CHAT_TOKENS, fields=fields)], free)


def constraints(options: Options) -> Iterator[Batch]:
    """The same calls, plain and with each field that restricts or changes the choice of a token.

    Each row has a salt of its own, so that it finds no other's question in the cache, and drafts from no other's reply.
    The penalty, which cannot have a salt, is alone in having none. Before each call, an untimed greeting leaves the
    tools in the cache and the grammar compiled.
    """
    names, plain = {name for name, _ in agent_script.REQUESTS}, "Plain call"
    tools = [tool for tool in agent_script.TOOLS if tool["function"]["name"] in names]
    strict = [tool | {"function": tool["function"] | {"strict": True}} for tool in tools]
    for index, (name, request) in enumerate(agent_script.REQUESTS[: options.rounds]):
        rows: list[tuple[str, Sequence[Json], Json]] = [
            (plain, tools, {}),
            ("Call with strict", strict, {}),
            ("Call with required", tools, {"tool_choice": "required"}),
            ("Call to a named tool", tools, {"tool_choice": {"type": "function", "function": {"name": name}}}),
            ("Call with a repetition penalty", tools, {"repetition_penalty": 1.05, "cache_salt": None}),
            ("Call at temperature 0.7, with a seed", tools, {"temperature": 0.7, "seed": index}),
        ]
        first = index % len(rows)  # no row always goes first
        for row, listed, own in rows[first:] + rows[:first]:
            fields = {"cache_salt": row, "repetition_penalty": 1} | own
            yield Batch(None, [Ask([_user("Hello.")], 1, listed, fields=fields)])
            yield Batch(
                row, [Ask([_user(request)], 2 * CHAT_TOKENS, listed, fields=fields)], None if row == plain else plain
            )


def start(options: Options) -> Iterator[Batch]:
    """The model has loaded once before. A short chat follows each start, to show any work that was put off."""
    for index in range(options.rounds):
        ask = Ask([_essay(200 + index)], 8, ignore_eos=True)
        yield Batch("The first request after a start", [ask], after=Load.START)


def reload(options: Options) -> Iterator[Batch]:
    """Calls of one length to the same tools. They are cold only once, since the server then knows them."""
    requests = (f"Book {2 + number % 7} seats on train T{4100 + 37 * number}." for number in itertools.count())
    asks, warm = (Ask([_user(request)], CHAT_TOKENS, agent_script.TOOLS) for request in requests), "Known tools, warm"
    yield Batch(None, [Ask([_essay(300)], 2)])
    yield Batch("New tools, cold", [next(asks)], warm)
    for _ in range(options.rounds):
        yield Batch(warm, [next(asks)])
        yield Batch("Known tools, after a reload", [next(asks)], warm, after=Load.RELOAD)
        yield Batch("Known tools, after a preload", [next(asks)], warm, after=Load.PRELOAD)


def shared_prompt(options: Options) -> Iterator[Batch]:
    """To the first token of four conversations that share only a long system prompt. Each round has another."""
    rows = [f"{place} conversation with a system prompt" for place in ("First", "Second", "Third", "Fourth")]
    for index in range(options.rounds + 1):
        system = _long_system_prompt(f"Project {index}.\n", SYSTEM_PROMPT_TOKENS, options.count_tokens)
        for row, (_, request) in zip(rows, agent_script.REQUESTS, strict=False):
            yield Batch(row if index else None, [Ask([system, _user(request)], 1)], None if row == rows[0] else rows[0])


def images(options: Options) -> Iterator[Batch]:
    """To the first token. A second turn is quick only where the image is not encoded again."""
    follow_up = [{"role": "assistant", "content": "Colours."}, {"role": "user", "content": "Which ones?"}]
    for index in range(options.rounds + 1):
        question, first = _picture(index), "Turn with an image"
        yield Batch(first if index else None, [Ask([question], 1)])
        yield Batch("The turn after it" if index else None, [Ask([question, *follow_up], 1)], first)


def stall(options: Options) -> Iterator[Batch]:
    """A long prompt arrives while another reply streams. The report's longest gap is what that stream waits."""
    for index in range(options.rounds):
        stream = Ask([_essay(100 + index)], 4 * CHAT_TOKENS, ignore_eos=True)
        prompt = Ask(_long_opening(f"topic {index}", options.count_tokens), 1, conversation=1)
        yield Batch("A stream beside a long prompt", [stream, replace(prompt, delay=2)])


@dataclass(frozen=True)
class Workload:
    batches: Callable[[Options], Iterator[Batch]]
    is_usual: bool = False  # it runs unless others are named
    suits_peers: bool = True  # they take only token ids, all at once
    context: int = 0  # the tokens that its model's context must exceed


WORKLOADS = {
    "bfcl": Workload(bfcl, is_usual=True),
    "agent": Workload(agent, is_usual=True),
    "chat": Workload(chat, is_usual=True),
    "edit": Workload(edit, is_usual=True),
    "resume": Workload(resume, is_usual=True),
    "first-prompt": Workload(first_prompt, context=FIRST_PROMPT_TOKENS),
    "guidance": Workload(guidance, suits_peers=False),
    "constraints": Workload(constraints, suits_peers=False),
    "start": Workload(start),
    "reload": Workload(reload, suits_peers=False),
    "shared-prompt": Workload(shared_prompt, context=SYSTEM_PROMPT_TOKENS),
    "images": Workload(images, suits_peers=False),
    "stall": Workload(stall, suits_peers=False),
}


def _user(text: str) -> Json:
    return {"role": "user", "content": text}


def _long_system_prompt(opening: str, tokens: int, count_tokens: Callable[[Ask], int]) -> Json:
    texts = itertools.islice(itertools.accumulate(coding.house_rules(), initial=opening), 0, None, 5)
    systems = ({"role": "system", "content": text} for text in texts)
    return next(system for system in systems if count_tokens(Ask([system, _user("Hello.")], 1)) >= tokens)


def _formatted(schema: Json) -> Json:
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}}


def _picture(seed: int) -> Json:
    file = io.BytesIO()
    PIL.Image.frombytes("RGB", (8, 6), random.Random(seed).randbytes(144)).resize((640, 480)).save(file, "JPEG")
    image = {"url": f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"}
    parts = [{"type": "image_url", "image_url": image}, {"type": "text", "text": "What is in this picture?"}]
    return {"role": "user", "content": parts}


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
