"""The time from the end of a spoken command to the first sound of its answer, stage by stage."""

import itertools
import json
import re
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from scripts.speed.speech.engines import post
from scripts.support.command import ScriptError
from scripts.support.launcher import Server, serve
from scripts.support.speech import spoken, wav
from scripts.support.tables import markdown

_STAGES = ("Transcription", "The tool call", "The answer's first sentence", "Its first sound")
_TOOLS = {
    "switch_light": ("Turn the light of a room on or off.", {"room": "string", "on": "boolean"}),
    "get_weather": ("Get the weather in a city.", {"city": "string"}),
    "set_timer": ("Start a timer.", {"minutes": "integer"}),
}
# Each command, and its tool's result. None comes twice, so that the prefix cache holds only what it would in use.
_WARM_UP = "Turn on the light in the hall.", {"on": True}
_COMMANDS = (
    ("Turn on the light in the living room, please.", {"on": True}),
    ("What is the weather like in Paris today?", {"sky": "cloudy", "celsius": 14}),
    ("Set a timer for twelve minutes, please.", {"started": True}),
    ("Switch off the light in the kitchen.", {"on": False}),
    ("Tell me what the weather is like in London.", {"sky": "sunny", "celsius": 21}),
    ("Start a timer for five minutes.", {"started": True}),
)
_SYSTEM = "You are a voice assistant. Answer in one short sentence."
_SENTENCE_END = re.compile(r"(?<=[.!?])\s")


def report(folders: Mapping[str, Path], settings: Mapping[str, object]) -> str:
    """`folders` has the models `ear`, `mind` and `voice`."""
    turns = [(wav(spoken(text)), result) for text, result in (_WARM_UP, *_COMMANDS)]
    entries = [{"config": {"name": name, "base_path": str(path), **settings}} for name, path in folders.items()]
    with tempfile.TemporaryDirectory() as scratch:
        (config := Path(scratch, "config.json")).write_text(json.dumps({"model_config_list": entries}))
        with serve("--config_path", config) as server:
            _, *timings = (_durations(_answer(server, *turn)) for turn in turns)
    stages = {**dict(zip(_STAGES, zip(*timings, strict=True), strict=True)), "In all": tuple(map(sum, timings))}
    rows = [[name, f"{fmean(times):.2f}", f"{min(times):.2f} to {max(times):.2f}"] for name, times in stages.items()]
    return markdown([f"From a command to its answer, {len(timings)} commands", "Mean, s", "Range"], rows)


def _durations(stages: Iterator[None]) -> Sequence[float]:
    times = [time.perf_counter(), *(time.perf_counter() for _ in stages)]
    return [later - earlier for earlier, later in itertools.pairwise(times)]


def _answer(server: Server, command: bytes, result: object) -> Iterator[None]:
    """Yields at the end of each stage."""
    text = post(server, command, model="ear")
    yield
    messages: list[Any] = [{"role": "system", "content": _SYSTEM}, {"role": "user", "content": text}]
    request: dict[str, Any] = {"model": "mind", "tools": list(map(_tool, _TOOLS)), "temperature": 0}
    reply = server.openai.chat.completions.create(messages=messages, **request).choices[0].message
    if not reply.tool_calls:
        raise ScriptError(f"The model called no tool for {text!r}, and said {reply.content!r}.")
    yield
    messages += [
        reply,
        *({"role": "tool", "tool_call_id": c.id, "content": json.dumps(result)} for c in reply.tool_calls),
    ]
    answer = ""
    with server.openai.chat.completions.create(messages=messages, stream=True, **request) as chunks:
        for chunk in chunks:
            answer += chunk.choices[0].delta.content or ""
            if _SENTENCE_END.search(answer):
                break
    yield
    sentence = _SENTENCE_END.split(answer)[0]
    speech = server.openai.audio.speech.with_streaming_response
    with speech.create(model="voice", voice="af_heart", input=sentence, response_format="pcm") as response:
        next(sound := response.iter_bytes())
        yield
        list(sound)  # so that the next command finds the server idle
    print(f"{text} -> {sentence}", file=sys.stderr)


def _tool(name: str) -> dict[str, Any]:
    description, types = _TOOLS[name]
    properties = {argument: {"type": kind} for argument, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}
