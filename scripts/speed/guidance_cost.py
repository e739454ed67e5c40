"""What guided generation costs: each guided request alternates with the same request unguided, on one server."""

import time
from collections.abc import Callable, Sequence
from statistics import median
from typing import Any

import httpx

from scripts.support.command import ScriptError, argument_parser, run
from scripts.support.launcher import MODEL, serve_model
from scripts.support.tested_models import model_folder

Fields = dict[str, Any]

DECODED_TOKENS = 48
STRING = {"type": "string"}


def record(**properties: object) -> Fields:
    return {"type": "object", "properties": properties, "required": list(properties)}


def formatted(schema: Fields) -> Fields:
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}}


def tools(count: int) -> Fields:
    parameters = (record(**{f"query_{index}": STRING, "limit": {"type": "integer"}}) for index in range(count))
    functions = ({"name": f"search_{index}", "parameters": schema} for index, schema in enumerate(parameters))
    return {"tools": [{"type": "function", "function": function} for function in functions]}


CITY = record(name=STRING, country=STRING, population={"type": "integer", "minimum": 0}, coastal={"type": "boolean"})
# What both requests have, and what only the guided one has.
REPEATED = {
    "a schema of 4 fields": ({}, formatted(CITY)),
    "a required call of 4 tools": (tools(4), {"tool_choice": "required"}),
    "a required call of 40 tools": (tools(40), {"tool_choice": "required"}),
}
# Neither can end within DECODED_TOKENS.
DECODED = {
    "a list of objects": formatted({"type": "array", "items": CITY, "minItems": 50}),
    "a string of bounded length": formatted({"type": "string", "minLength": 640, "maxLength": 1000}),
}


def seconds(client: httpx.Client, fields: Fields, tokens: int) -> float:
    messages = [{"role": "user", "content": "Describe the largest cities of Europe."}]
    body = {"model": MODEL, "messages": messages, "temperature": 0, "max_tokens": tokens} | fields
    start = time.perf_counter()
    response = client.post("/v1/chat/completions", json=body)
    elapsed = time.perf_counter() - start
    if response.is_error or response.json()["usage"]["completion_tokens"] != tokens:
        raise ScriptError(f"Expected a reply of {tokens} tokens, but got {response.text}")
    return elapsed


def alternate(guided: Callable[[], float], plain: Callable[[], float], duration: float) -> list[tuple[float, float]]:
    """At least three pairs, after one that warms the caches. Each side goes first in turn."""
    plain(), guided()
    pairs: list[tuple[float, float]] = []
    end = time.monotonic() + duration
    while len(pairs) < 3 or time.monotonic() < end:
        pairs.append((guided(), plain()) if len(pairs) % 2 else (plain(), guided())[::-1])
    return pairs


def report_repeated(client: httpx.Client, name: str, duration: float) -> None:
    common, guide = REPEATED[name]
    pairs = alternate(lambda: seconds(client, common | guide, 1), lambda: seconds(client, common, 1), duration)
    added = median(guided - plain for guided, plain in pairs)
    print(f"Repeating {name} adds {added * 1000:.1f} ms (median of {len(pairs)} pairs)")


def report_decoded(client: httpx.Client, name: str, duration: float) -> None:
    def speed(fields: Fields) -> float:
        return (DECODED_TOKENS - 1) / (seconds(client, fields, DECODED_TOKENS) - seconds(client, fields, 1))

    pairs = alternate(lambda: speed(DECODED[name]), lambda: speed({"ignore_eos": True}), duration)
    ratio, unguided = median(guided / plain for guided, plain in pairs), median(plain for _, plain in pairs)
    print(f"Decoding {name} runs at {ratio:.2f} of the unguided {unguided:.0f} tokens/s (median of {len(pairs)} pairs)")


def main(argv: Sequence[str]) -> int:
    parser = argument_parser("benchmark guidance", __doc__)
    parser.add_argument("--model", default="small", help="a folder or a repository")
    parser.add_argument("--seconds", type=float, default=45, help="to measure for, in all")
    flags = parser.parse_args(argv)
    server_flags = ["--tool_parser", "hermes3", "--enable_tool_guided_generation", "false"]
    with serve_model(model_folder(flags.model), *server_flags) as server:
        for name in REPEATED:
            report_repeated(server.http, name, flags.seconds / 3 / len(REPEATED))
        for name in DECODED:
            report_decoded(server.http, name, flags.seconds * 2 / 3 / len(DECODED))
    return 0


if __name__ == "__main__":
    run(main)
