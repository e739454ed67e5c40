"""Two long checks. The exit status is 1 if a reply was wrong or hung, or if memory grew after the warm-up.

First many clients send mixed requests, disconnects and bad schemas to a server on loopback, whose worker is killed now
and then. Its model plays known replies. Then a real model gets random traffic, and is compared with its plain graph.
"""

import argparse
import asyncio
import json
import math
import random
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx
import psutil

from scripts.correctness import differential
from scripts.support import playback
from scripts.support.command import argument_parser, run
from scripts.support.launcher import MODEL, Server, serve_model
from scripts.support.tested_models import pulled

TEXTS = {f"text {number}": f"Reply {number}: " + "ok " * number + "done." for number in range(8)}
CALLS = {f"call {number}": f'⟦[TOOL_CALLS]⟧note⟦[ARGS]⟧{{"number": {number}}}' for number in range(8)}
NUMBER = {"type": "object", "properties": {"number": {"type": "integer"}}}
BAD_SCHEMAS: list[dict[str, Any]] = [
    {"type": "dict"},
    {"$ref": "#/nowhere"},
    {"enum": []},
    {"type": "string", "pattern": "(?<=a)b"},
]
MIX = {"chat": 30, "stream": 20, "call": 15, "responses": 5, "messages": 5, "schema": 5, "leave": 10, "bad": 10}
HANG_SECONDS = 120
ALLOWED_GROWTH = 1.1
MEGABYTE = 2**20


class Interrupted(Exception):
    """The server said, as it should, that the worker is down."""


class Soak:
    def __init__(self, server: Server, model: playback.Playback, options: argparse.Namespace) -> None:
        self.outcomes: Counter[str] = Counter()
        self.memory: list[tuple[float, float]] = []  # of the server and the worker, once the kills are over
        self._server, self._model, self._options = server, model, options
        self._deadline = time.monotonic() + options.seconds
        self._last_kill = -float("inf")
        self._kills_at = {options.requests * (k + 1) // (2 * options.kills + 2) for k in range(options.kills)}

    async def run(self) -> None:
        numbers = iter(range(self._options.requests))
        await asyncio.gather(*(self._client(numbers) for _ in range(self._options.clients)))

    async def _client(self, numbers: Iterator[int]) -> None:
        async with httpx.AsyncClient(base_url=self._server.url, trust_env=False, timeout=None) as http:
            for number in numbers:
                if time.monotonic() > self._deadline:
                    return
                self._look_after(number)
                try:
                    await asyncio.wait_for(self._ask_until_answered(http, number), HANG_SECONDS)
                    self.outcomes["right"] += 1
                except (TimeoutError, AssertionError, httpx.HTTPError, LookupError, ValueError) as fault:
                    self.outcomes["hung" if isinstance(fault, TimeoutError) else "wrong"] += 1
                    print(f"request {number}: {fault!r}", file=sys.stderr)

    def _look_after(self, number: int) -> None:
        if number in self._kills_at:
            with suppress(psutil.NoSuchProcess):
                psutil.Process(self._server.workers()[-1]).kill()
                self._last_kill = time.monotonic()
                self.outcomes["worker kills"] += 1
        if number % max(1, self._options.requests // 20) == 0:
            print(f"{number} of {self._options.requests}", file=sys.stderr)
            if number >= 0.6 * self._options.requests:
                server, worker = map(psutil.Process, (self._server.process.pid, self._server.workers()[-1]))
                self.memory.append((server.memory_info().rss / MEGABYTE, worker.memory_info().rss / MEGABYTE))

    async def _ask_until_answered(self, http: httpx.AsyncClient, number: int) -> None:
        while True:
            try:
                return await self._ask(http, random.Random(number))
            except Interrupted:
                assert time.monotonic() - self._last_kill < HANG_SECONDS, "the worker went down by itself"
                self.outcomes["told to retry"] += 1
                await asyncio.sleep(1)

    async def _ask(self, http: httpx.AsyncClient, chance: random.Random) -> None:
        (kind,) = chance.choices(list(MIX), list(MIX.values()))
        name = chance.choice(list(CALLS if kind == "call" else TEXTS))
        text = f"{chance.random()} " + "word " * chance.randrange(200) + self._model.cue(name)
        body: dict[str, Any] = {"model": MODEL, "temperature": 0, "messages": [{"role": "user", "content": text}]}

        async def post(route: str, status: int = 200, **fields: Any) -> Any:
            response = await http.post(f"/v1/{route}", json=body | fields)
            if response.status_code == 503:
                raise Interrupted
            assert response.status_code == status, f"{kind}: {response.status_code} {response.text}"
            return response.json()

        async def message(**fields: Any) -> Any:
            return (await post("chat/completions", **fields))["choices"][0]["message"]

        got = wanted = TEXTS.get(name)
        if kind == "chat":
            got = (await message())["content"]
        elif kind == "stream":
            got = await _streamed(http, body)
        elif kind == "responses":
            got = (await post("responses", input=text, store=False))["output"][0]["content"][0]["text"]
        elif kind == "messages":
            got = (await post("messages", max_tokens=100))["content"][0]["text"]
        elif kind == "call":
            tools = [{"type": "function", "function": {"name": "note", "parameters": NUMBER}}]
            got = (await message(tools=tools))["tool_calls"][0]["function"]["arguments"]
            got, wanted = json.loads(got), json.loads(CALLS[name].partition("⟦[ARGS]⟧")[2])
        elif kind == "schema":
            got, wanted = json.loads((await message(response_format=_format({"const": name})))["content"]), name
        elif kind == "bad":
            await post("chat/completions", 400, response_format=_format(chance.choice(BAD_SCHEMAS)))
        else:
            streams = chance.random() < 0.5
            with suppress(TimeoutError):
                abandoned = http.post("/v1/chat/completions", json=body | {"ignore_eos": True, "stream": streams})
                await asyncio.wait_for(abandoned, chance.random())
        assert got == wanted, f"{kind}: {got!r}, not {wanted!r}"


def _format(schema: dict[str, Any]) -> dict[str, Any]:
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


async def _streamed(http: httpx.AsyncClient, body: dict[str, Any]) -> str:
    response = await http.post("/v1/chat/completions", json=body | {"stream": True})
    if response.status_code == 503 or '"model_unavailable"' in response.text:
        raise Interrupted
    assert response.text.endswith("data: [DONE]\n\n"), response.text
    chunks = [json.loads(line[5:]) for line in response.text.splitlines() if line.startswith("data: {")]
    return "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)


def main(argv: Sequence[str]) -> int:
    parser = argument_parser("soak", __doc__)
    for flag, default, meaning in (
        ("clients", 64, "at once"),
        ("requests", 10_000, "to the playback model; 0 skips that check"),
        ("kills", 4, "of the worker"),
        ("seconds", 900, "after which the playback check gives up"),
        ("compared", 1000, "requests to the real model; 0 skips that check"),
        ("seed", 0, "of the real model's traffic"),
    ):
        parser.add_argument(f"--{flag}", type=int, default=default, help=f"{meaning} (default {default})")
    parser.add_argument("--model", type=Path, help="the real model's folder (default SmolLM2-135M)")
    options = parser.parse_args(argv)
    passed = _play_back(options) if options.requests else True
    passed &= _compare(options) if options.compared else True
    print("Passed" if passed else "FAILED")
    return int(not passed)


def _play_back(options: argparse.Namespace) -> bool:
    # A short context gives a cache too small for all the clients at once.
    model = playback.build(TEXTS | CALLS, "devstral", context=2048)
    with serve_model(model.folder, "--tool_parser", "devstral", "--reasoning_parser", "none") as server:
        soak, started = Soak(server, model, options), time.monotonic()
        asyncio.run(soak.run())
        restarts = len(server.workers()) - 1
    print(f"{time.monotonic() - started:.0f} s, {restarts} restarts, {dict(soak.outcomes)}")
    passed = soak.outcomes["right"] == options.requests and restarts == soak.outcomes["worker kills"]
    for process, sizes in zip(("server", "worker"), zip(*soak.memory, strict=True), strict=False):
        print(f"{process} memory over the last 40% of requests, MB: {' '.join(f'{size:.0f}' for size in sizes)}")
        passed &= sizes[-1] <= ALLOWED_GROWTH * sizes[0]
    return passed


def _compare(options: argparse.Namespace) -> bool:
    passed = True
    for setup, share in differential.SHARES.items():
        started, requests = time.monotonic(), math.ceil(share * options.compared)
        report = differential.compare(options.model or pulled("small"), setup, requests, options.seed)
        print(*report.mismatches, sep="\n", end="", file=sys.stderr)
        print(
            f"{setup}: {len(report.mismatches)} mismatches, largest error {report.largest_error:.5f}, "
            f"{time.monotonic() - started:.0f} s, {dict(report.counts)}",
            flush=True,
        )
        passed &= not report.mismatches
    return passed


if __name__ == "__main__":
    run(main)
