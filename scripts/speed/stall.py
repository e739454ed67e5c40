"""How long a stream waits for a token while another request's long prompt is read, and what that costs the prompt."""

import itertools
import random
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from scripts.support.command import ScriptError, argument_parser, positive, run
from scripts.support.launcher import MODEL, Server, serve_model
from scripts.support.tested_models import model_folder

Message = dict[str, Any]

_WORDS = ("harbour", "lantern", "meadow", "copper", "window", "river", "pepper", "signal")
_chance = random.Random(0)


def text(words: int) -> Message:
    """A new one each time."""
    return {"role": "user", "content": f"{_chance.random()} " + " ".join(_chance.choices(_WORDS, k=words))}


def ask(server: Server, messages: Sequence[Message], tokens: int) -> tuple[float, Message]:
    started = time.perf_counter()
    response = server.http.post("/v1/chat/completions", json=_body(messages, tokens))
    if response.is_error:
        raise ScriptError(response.text)
    return time.perf_counter() - started, response.json()["choices"][0]["message"]


def beside_a_stream(server: Server, message: Message) -> tuple[float, float]:
    """The stream's longest wait, and the time to the first token of the reply to `message`."""
    arrivals = []
    body = _body([text(5)], 2000) | {"stream": True, "logprobs": True}
    with server.http.stream("POST", "/v1/chat/completions", json=body) as stream, ThreadPoolExecutor(1) as pool:
        lines = stream.iter_lines()
        next(line for line in lines if '"logprob"' in line)
        asking = pool.submit(ask, server, [message], 1)
        for _ in itertools.chain([""], lines):
            arrivals.append(time.perf_counter())
            if asking.done():
                break
    return max(later - earlier for earlier, later in itertools.pairwise(arrivals)), asking.result()[0]


def _body(messages: Sequence[Message], tokens: int) -> dict[str, Any]:
    return {"model": MODEL, "messages": messages, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}


def main(argv: Sequence[str]) -> int:
    parser = argument_parser("benchmark stall", __doc__)
    parser.add_argument("--model", default="default", help="a folder or a repository")
    parser.add_argument("--words", type=positive, default=1000, help="of the long prompt (%(default)s)")
    parser.add_argument("--rounds", type=positive, default=3)
    flags = parser.parse_args(argv)
    with serve_model(model_folder(flags.model)) as server:
        for _ in range(flags.rounds):
            alone, _ = ask(server, [text(flags.words)], 1)
            stall, beside = beside_a_stream(server, text(flags.words))
            print(
                f"Longest stall {stall:.2f} s. The prompt took {beside:.1f} s, {beside / alone:.2f} of its time alone."
            )
    return 0


if __name__ == "__main__":
    run(main)
