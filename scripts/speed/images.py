"""What images cost, as ratios within one run, and whether memory stays flat while they keep coming."""

import base64
import io
import itertools
import random
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from typing import Any

import PIL.Image
import psutil

from scripts.support.command import ScriptError, argument_parser, run
from scripts.support.launcher import MODEL, Server, serve_model
from scripts.support.tested_models import model_folder

Message = dict[str, Any]

_WORDS = ("harbour", "lantern", "meadow", "copper", "window", "river", "pepper", "signal")
_chance = random.Random(0)


def _text(words: int) -> Message:
    return {"role": "user", "content": f"{_chance.random()} " + " ".join(_chance.choices(_WORDS, k=words))}


def _picture() -> Message:
    """A new one each time."""
    file = io.BytesIO()
    PIL.Image.frombytes("RGB", (8, 6), _chance.randbytes(144)).resize((640, 480)).save(file, "JPEG")
    image = {"url": f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"}
    parts = [{"type": "image_url", "image_url": image}, {"type": "text", "text": "What is in this picture?"}]
    return {"role": "user", "content": parts}


def _body(messages: Sequence[Message], tokens: int) -> dict[str, Any]:
    return {"model": MODEL, "messages": messages, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}


def _ask(server: Server, messages: Sequence[Message], tokens: int) -> tuple[float, Message]:
    started = time.perf_counter()
    response = server.http.post("/v1/chat/completions", json=_body(messages, tokens))
    if response.is_error:
        raise ScriptError(response.text)
    return time.perf_counter() - started, response.json()["choices"][0]["message"]


def _summary(ratios: Sequence[float]) -> str:
    return f"{median(ratios):.3f} (median of {len(ratios)}, from {min(ratios):.2f} to {max(ratios):.2f})"


def report_text(seeing: Server, text_only: Server, rounds: int) -> None:
    ratios = []
    for number in range(rounds + 1):
        messages = [_text(200)]
        order = (seeing, text_only) if number % 2 else (text_only, seeing)
        seconds = {server: _ask(server, messages, 32)[0] for server in order}
        ratios.append(seconds[seeing] / seconds[text_only])
    print(f"A text request, over the same with --text_only: {_summary(ratios[1:])}")


def report_second_turn(server: Server, rounds: int) -> None:
    ratios = []
    for _ in range(rounds + 1):
        question = _picture()
        first, answer = _ask(server, [question], 1)
        ratios.append(_ask(server, [question, answer, _text(5)], 1)[0] / first)
    print(f"Time to the first token of a second turn, over that of the first: {_summary(ratios[1:])}")


def report_stall(server: Server) -> None:
    """The stream lasts for as long as the request with the image does."""
    alone, _ = _ask(server, [_picture()], 1)
    arrivals = []
    body = _body([_text(5)], 2000) | {"stream": True, "logprobs": True}
    with server.http.stream("POST", "/v1/chat/completions", json=body) as stream, ThreadPoolExecutor(1) as pool:
        lines = stream.iter_lines()
        next(lines)
        seeing = pool.submit(_ask, server, [_picture()], 1)
        for _ in lines:
            arrivals.append(time.perf_counter())
            if seeing.done():
                break
    longest = max(later - earlier for earlier, later in itertools.pairwise(arrivals))
    print(
        f"Longest stall of another stream: {longest:.2f} s, {longest / alone:.2f} of an image request's {alone:.2f} s"
    )


def report_memory(server: Server, requests: int) -> None:
    processes = {"server": server.process.pid, "worker": server.workers()[-1]}
    sizes: dict[str, list[str]] = {name: [] for name in processes}
    for _ in range(10):
        for _ in range(requests // 10):
            _ask(server, [_picture()], 1)
        for name, pid in processes.items():
            sizes[name].append(f"{psutil.Process(pid).memory_info().rss / 2**20:.0f}")
    for name, each in sizes.items():
        print(f"The {name}'s memory after each tenth of {requests} new images, MB: {' '.join(each)}")


def main(argv: Sequence[str]) -> int:
    parser = argument_parser("benchmark images", __doc__)
    parser.add_argument("--model", default="vision", help="a folder or a repository")
    parser.add_argument("--rounds", type=int, default=9, help="of each ratio; 0 skips them")
    parser.add_argument("--requests", type=int, default=1000, help="for the memory; 0 skips it")
    flags = parser.parse_args(argv)
    folder = model_folder(flags.model)
    with serve_model(folder, "--max_context", 4096) as server:
        if flags.rounds:
            with serve_model(folder, "--max_context", 4096, "--text_only") as text_only:
                report_text(server, text_only, flags.rounds)
            report_second_turn(server, flags.rounds)
            report_stall(server)
        if flags.requests:
            report_memory(server, flags.requests)
    return 0


if __name__ == "__main__":
    run(main)
