"""What large requests cost the server and its other clients.

Every server is a child process on loopback. Inference is measured only in the prefill: the other prompts go to
messages/count_tokens, which reads, renders and encodes them as a reply would.
"""

import gc
import json
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import psutil

from ovms_py.api import limits
from scripts.support import playback
from scripts.support.command import ScriptError, argument_parser, run
from scripts.support.launcher import MODEL, Server, serve_model
from scripts.support.tables import markdown
from scripts.support.tested_models import pulled

CHAT, COUNT = "/v1/chat/completions", "/v1/messages/count_tokens"
SENTENCE = "The ferry leaves the harbour at noon. "
PREFILL_BYTES = 8000
USUAL = {"text_bytes": 200_000, "messages": 500, "tools": 100}
LARGE = {"text_bytes": 2_000_000, "messages": 5000, "tools": 500}
CPU_SECONDS = 0.5  # to spend on each size, since a process's CPU time is counted in coarse ticks


def main(argv: Sequence[str]) -> int:
    argument_parser("benchmark limits", __doc__).parse_args(argv)
    gc.disable()  # a collection here takes 100 ms, which would count against the server
    with serve_model(pulled("small")) as server:
        post(server, CHAT, body(max_tokens=1))
        prefill = body(text_bytes=PREFILL_BYTES, max_tokens=1)
        tokens = post(server, COUNT, prefill)["input_tokens"]
        health = [health_row(server, f"SmolLM2-135M prefills {tokens:,} tokens", CHAT, prefill)]
        refusals = [refusal_row(server, *case) for case in past_limits()]
    with long_context_server() as server:
        large = body(**LARGE)
        label = f"{len(large) / 1e6:.1f} MB with {LARGE['messages']:,} messages and {LARGE['tools']} tools is read"
        health.append(health_row(server, label, COUNT, large))
        thought = [{"role": "user", "content": "Go."}, {"role": "assistant", "content": "<think>" + SENTENCE * 2500}]
        choices = {"model": MODEL, "n": limits.CHOICES, "max_tokens": 1, "continue_final_message": True}
        label = f"{limits.CHOICES} choices continue {len(thought[1]['content']) / 1e3:.0f} kB of reasoning"
        health.append(health_row(server, label, CHAT, json.dumps(choices | {"messages": thought}).encode()))
        text = (SENTENCE * limits.TOKENIZED_LENGTH)[: limits.TOKENIZED_LENGTH]
        content = json.dumps({"model": MODEL, "text": text}).encode()
        health.append(health_row(server, "The longest text is tokenized", "/v1/tokenize", content))
    growth = [growth_row(dimension, size) for dimension, size in USUAL.items()]
    print(markdown(("While", "Lasts", "Slowest health answer", "When idle", "Ratio"), health), end="\n\n")
    print(markdown(("Tenfold", "CPU time", "Ratio", "Peak memory growth", "Ratio"), growth), end="\n\n")
    print(markdown(("Past the limit on", "Body", "Status", "Refused in (median of 3)"), refusals))
    return 0


def long_context_server() -> AbstractContextManager[Server]:
    model = playback.build({"done": "Done."}, "hermes3", context=2**22)
    return serve_model(model.folder, "--tool_parser", "hermes3", "--reasoning_parser", "qwen3", "--cache_size", 1)


def body(text_bytes: int = 0, messages: int = 1, tools: int = 0, **fields: Any) -> bytes:
    """Without tools, both the Messages API and chat take it."""
    roles = ("user", "assistant")
    turns = [{"role": roles[turn % 2], "content": f"{turn}. {SENTENCE * 3}"} for turn in range(messages - 1)]
    turns.append({"role": "user", "content": SENTENCE * (text_bytes // len(SENTENCE) + 1)})
    properties = {name: {"type": "string", "description": SENTENCE} for name in ("origin", "destination", "day")}
    schema = {"type": "object", "properties": properties}
    listed = [{"name": f"tool_{number}", "description": SENTENCE, "input_schema": schema} for number in range(tools)]
    return json.dumps({"model": MODEL, "messages": turns, "tools": listed} | fields).encode()


def post(server: Server, route: str, content: bytes, status: int = 200) -> Any:
    response = server.http.post(route, content=content)
    if response.status_code != status:
        raise ScriptError(f"{route} answered {response.status_code}, not {status}: {response.text[:300]}")
    return response.json()


def timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def highest_during(work: Callable[[], object], sample: Callable[[], float]) -> float:
    with ThreadPoolExecutor(1) as pool:
        working, highest = pool.submit(work), sample()
        while not working.done():
            time.sleep(0.002)
            highest = max(highest, sample())
        working.result()
    return highest


def health_row(server: Server, label: str, route: str, content: bytes) -> tuple[str, ...]:
    """The idle server is watched for as long as the busy one, or its slowest answer would be of fewer."""
    probe = partial(timed, lambda: server.http.get("/v2/health/ready").raise_for_status())
    started = time.perf_counter()
    busy = highest_during(lambda: post(server, route, content), probe)
    seconds = time.perf_counter() - started
    idle = highest_during(lambda: time.sleep(seconds), probe)
    return label, f"{seconds:.1f} s", milliseconds(busy), milliseconds(idle), f"{busy / idle:.1f}"


def growth_row(dimension: str, usual: int) -> tuple[str, ...]:
    """On a fresh server, since a process keeps memory that an earlier request freed."""
    cpu, memory = [], []
    with long_context_server() as server:
        process = psutil.Process(server.process.pid)
        post(server, COUNT, body(messages=3, tools=1))
        resting = process.memory_info().rss
        sends = [partial(post, server, COUNT, body(**{dimension: size})) for size in (usual, 10 * usual)]
        for send in sends:
            memory.append(highest_during(send, lambda: process.memory_info().rss) - resting)
        for send in sends:
            cpu.append(cpu_time(process, send))
    return (
        f"{dimension.replace('_', ' ')}, from {usual:,}",
        " to ".join(map(milliseconds, cpu)),
        f"{cpu[1] / cpu[0]:.1f}",
        " to ".join(f"{size / 1e6:.1f} MB" for size in memory),
        f"{memory[1] / memory[0]:.1f}" if memory[0] > 0 else "-",
    )


def cpu_time(process: psutil.Process, work: Callable[[], object]) -> float:
    """The process's user and system time for one round of `work`."""
    before, rounds = sum(process.cpu_times()[:2]), 0
    while (spent := sum(process.cpu_times()[:2]) - before) < CPU_SECONDS:
        work()
        rounds += 1
    return spent / rounds


def past_limits() -> Iterator[tuple[str, bytes, int, str]]:
    """Each limit, a chat request just past it, and the status and words that show which limit refused it."""
    nested = json.loads("[" * (limits.JSON_DEPTH + 1) + "]" * (limits.JSON_DEPTH + 1))
    tools = [{"function": {"name": f"tool_{number}"}} for number in range(limits.TOOLS + 1)]
    yield "Body size", body(text_bytes=limits.BODY_BYTES), 413, "body_too_large"
    yield "JSON depth", body(extra=nested), 400, "levels deep"
    yield "JSON values", body(extra=[0] * limits.JSON_VALUES), 400, "values"
    yield "Digits", body(extra=10**limits.NUMBER_LENGTH), 400, "digits"
    yield "Messages", body(messages=limits.MESSAGES + 1), 400, "messages"
    yield "Tools", json.dumps(json.loads(body()) | {"tools": tools}).encode(), 400, "tools"
    yield "Name length", body(model="m" * (limits.NAME_LENGTH + 1)), 400, "model"
    yield "Stop strings", body(stop=["."] * (limits.STOP_STRINGS + 1)), 400, "stop"
    yield "Stop string length", body(stop="." * (limits.STOP_LENGTH + 1)), 400, "stop"
    yield "Stop token ids", body(stop_token_ids=[0] * (limits.STOP_TOKENS + 1)), 400, "stop_token_ids"
    yield "Choices", body(n=limits.CHOICES + 1), 400, "n: "
    yield "Context", body(text_bytes=limits.BODY_BYTES - 1000), 400, "context_length_exceeded"


def refusal_row(server: Server, label: str, content: bytes, status: int, words: str) -> tuple[str, ...]:
    def send() -> None:
        error = post(server, CHAT, content, status)["error"]
        if words not in f"{error['code']} {error['message']}":
            raise ScriptError(f"{label}: refused for another reason: {error['message']}")

    seconds = statistics.median(timed(send) for _ in range(3))
    return label, f"{len(content) / 1e3:,.1f} kB", str(status), milliseconds(seconds)


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.1f} ms"


if __name__ == "__main__":
    run(main)
