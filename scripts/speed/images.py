"""What images cost, as ratios within one run, and whether memory stays flat while they keep coming."""

import base64
import io
import random
from collections.abc import Sequence
from statistics import median

import PIL.Image
import psutil

from scripts.speed.stall import Message, ask, beside_a_stream, text
from scripts.support.command import argument_parser, run
from scripts.support.launcher import Server, serve_model
from scripts.support.tested_models import model_folder

_chance = random.Random(0)


def _picture() -> Message:
    """A new one each time."""
    file = io.BytesIO()
    PIL.Image.frombytes("RGB", (8, 6), _chance.randbytes(144)).resize((640, 480)).save(file, "JPEG")
    image = {"url": f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"}
    parts = [{"type": "image_url", "image_url": image}, {"type": "text", "text": "What is in this picture?"}]
    return {"role": "user", "content": parts}


def _summary(ratios: Sequence[float]) -> str:
    return f"{median(ratios):.3f} (median of {len(ratios)}, from {min(ratios):.2f} to {max(ratios):.2f})"


def report_text(seeing: Server, text_only: Server, rounds: int) -> None:
    ratios = []
    for number in range(rounds + 1):
        messages = [text(200)]
        order = (seeing, text_only) if number % 2 else (text_only, seeing)
        seconds = {server: ask(server, messages, 32)[0] for server in order}
        ratios.append(seconds[seeing] / seconds[text_only])
    print(f"A text request, over the same with --text_only: {_summary(ratios[1:])}")


def report_second_turn(server: Server, rounds: int) -> None:
    ratios = []
    for _ in range(rounds + 1):
        question = _picture()
        first, answer = ask(server, [question], 1)
        ratios.append(ask(server, [question, answer, text(5)], 1)[0] / first)
    print(f"Time to the first token of a second turn, over that of the first: {_summary(ratios[1:])}")


def report_stall(server: Server) -> None:
    alone, _ = ask(server, [_picture()], 1)
    longest, _ = beside_a_stream(server, _picture())
    print(
        f"Longest stall of another stream: {longest:.2f} s, {longest / alone:.2f} of an image request's {alone:.2f} s"
    )


def report_memory(server: Server, requests: int) -> None:
    processes = {"server": server.process.pid, "worker": server.workers()[-1]}
    sizes: dict[str, list[str]] = {name: [] for name in processes}
    for _ in range(10):
        for _ in range(requests // 10):
            ask(server, [_picture()], 1)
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
