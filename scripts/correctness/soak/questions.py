"""The requests of the load check, each with the one reply that is right."""

import asyncio
import json
import random
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import httpx

from scripts.correctness.vision_cases import REPLY_TOKENS, Case, Reply
from scripts.support import playback
from scripts.support.launcher import MODEL

SEEING = "seeing"  # the name of the vision-language model
TEXTS = {f"text {number}": f"Reply {number}: " + "ok " * number + "done." for number in range(8)}
CALLS = {f"call {number}": f'⟦[TOOL_CALLS]⟧note⟦[ARGS]⟧{{"number": {number}}}' for number in range(8)}
MIX = {"chat": 28, "stream": 18, "call": 15, "responses": 5, "messages": 5, "ollama": 8, "schema": 5, "image": 1}
MIX |= {"leave": 5, "bad": 10}

_NUMBER = {"type": "object", "properties": {"number": {"type": "integer"}}}
_BAD_SCHEMAS: list[dict[str, Any]] = [
    {"type": "dict"},
    {"$ref": "#/nowhere"},
    {"enum": []},
    {"type": "string", "pattern": "(?<=a)b"},
]


class Interrupted(Exception):
    """The server said, as it should, that the worker is down."""


@dataclass(frozen=True)
class Questions:
    model: playback.Playback
    pictures: Mapping[str, Case]
    seen: Mapping[str, Reply]  # by transformers, in each of the pictures

    async def ask(self, http: httpx.AsyncClient, chance: random.Random) -> None:
        """Raises AssertionError for a wrong reply."""
        (kind,) = chance.choices(list(MIX), list(MIX.values()))
        name = chance.choice(list({"call": CALLS, "image": self.pictures}.get(kind, TEXTS)))
        body: dict[str, Any] = {"model": MODEL, "temperature": 0}
        if kind != "image":
            text = f"{chance.random()} " + "word " * chance.randrange(200) + self.model.cue(name)
            body["messages"] = [{"role": "user", "content": text}]

        async def post(route: str, status: int = 200, **fields: Any) -> httpx.Response:
            response = await http.post(route, json=body | fields)
            if response.status_code == 503 or "cannot answer" in response.text:
                raise Interrupted
            assert response.status_code == status, f"{kind}: {response.status_code} {response.text}"
            return response

        async def message(**fields: Any) -> Any:
            return (await post("/v1/chat/completions", **fields)).json()["choices"][0]["message"]

        got = wanted = TEXTS.get(name)
        if kind == "chat":
            got = (await message())["content"]
        elif kind == "stream":
            got = _joined_events((await post("/v1/chat/completions", stream=True)).text)
        elif kind == "responses":
            got = (await post("/v1/responses", input=text, store=False)).json()["output"][0]["content"][0]["text"]
        elif kind == "messages":
            got = (await post("/v1/messages", max_tokens=100)).json()["content"][0]["text"]
        elif kind == "ollama":
            route, is_streamed = chance.choice(("/api/chat", "/api/generate")), chance.random() < 0.5
            got = _joined_lines((await post(route, prompt=text, stream=is_streamed, options={"temperature": 0})).text)
        elif kind == "image":
            reply = await message(model=SEEING, messages=self.pictures[name].messages(), max_tokens=REPLY_TOKENS)
            got, wanted = reply["content"].strip(), self.seen[name].text.strip()
        elif kind == "call":
            tools = [{"type": "function", "function": {"name": "note", "parameters": _NUMBER}}]
            got = (await message(tools=tools))["tool_calls"][0]["function"]["arguments"]
            got, wanted = json.loads(got), json.loads(CALLS[name].partition("⟦[ARGS]⟧")[2])
        elif kind == "schema":
            got, wanted = json.loads((await message(response_format=_format({"const": name})))["content"]), name
        elif kind == "bad":
            await post("/v1/chat/completions", 400, response_format=_format(chance.choice(_BAD_SCHEMAS)))
        else:
            streams = chance.random() < 0.5
            with suppress(TimeoutError):
                abandoned = http.post("/v1/chat/completions", json=body | {"ignore_eos": True, "stream": streams})
                await asyncio.wait_for(abandoned, chance.random())
        assert got == wanted, f"{kind}: {got!r}, not {wanted!r}"


def _format(schema: dict[str, Any]) -> dict[str, Any]:
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def _joined_events(stream: str) -> str:
    assert stream.endswith("data: [DONE]\n\n"), stream
    chunks = [json.loads(line[5:]) for line in stream.splitlines() if line.startswith("data: {")]
    return "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)


def _joined_lines(stream: str) -> str:
    lines = [json.loads(line) for line in stream.splitlines()]
    assert lines[-1]["done"], stream
    return "".join(line["message"]["content"] if "message" in line else line["response"] for line in lines)
