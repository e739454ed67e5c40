"""Time this server, bare openvino-genai and llama.cpp on the same model and the same prompts.

  scripts/benchmark --llama-server PATH/llama-server
  scripts/benchmark --model small --workloads chat --rounds 20     the server's own cost

All engines stay loaded and take each request in turn, so a machine that drifts slows them alike.
"""

import argparse
import json
import shlex
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

import psutil

from ovms_py.errors import SetupError
from ovms_py.settings import ModelSettings
from scripts.checkout import ROOT
from scripts.measure import MeasureError, chart, environment, servers, speed, workloads
from scripts.measure.cases import DEFAULT_CATEGORIES, sample
from scripts.measure.command import json_object, positive, run
from scripts.measure.engines import Bare, Engine, LlamaCpp, OvmsPy, Prompts
from scripts.measure.speed import BARE, LLAMA, SERVER, Measurements
from scripts.measure.workloads import Batch

WORKLOADS = ("bfcl", "agent", "chat", "resume")
CLIENTS = (1, 8)
# A slot of 2,048 tokens for each client. The weights are read in, lest they be paged out during the others' turns.
# The slots keep every conversation, so saving them to its second cache would only cost it seconds a request.
LLAMA_FLAGS = "--parallel 8 --ctx-size 16384 --no-kv-unified --load-mode none --cache-ram 0"


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser("benchmark", description=__doc__, formatter_class=formatter)
    add = parser.add_argument
    add("--model", default="default", help="a folder, a Hugging Face repository or a role in models/tested.toml")
    add("--device", default="CPU", help="for the server and the bare pipeline (%(default)s)")
    add("--plugin-config", type=json_object, default={}, metavar="JSON", help="for the server and the bare pipeline")
    add("--llama-server", type=Path, metavar="PATH", help="built for this CPU; without it, llama.cpp is left out")
    add("--gguf", type=Path, help="the same model for llama.cpp; SmolLM2 is converted to Q8_0 if this is left out")
    add("--llama-flags", default="", metavar="FLAGS", help=f"added to: {LLAMA_FLAGS}")
    add("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    add("--cases", type=positive, default=20, help="held-out BFCL cases (%(default)s)")
    add("--seed", type=int, default=0, help="of the BFCL sample (%(default)s)")
    add("--rounds", type=positive, default=3, help="of each chat workload (%(default)s)")
    add("--out", type=Path, default=ROOT / ".results" / "benchmark", help="for the report (.results/benchmark)")
    return parser.parse_args(argv)


def main(argv: Sequence[str]) -> int:
    arguments = parse_arguments(argv)
    arguments.out.mkdir(parents=True, exist_ok=True)
    folder = servers.model_folder(arguments.model)
    settings = ModelSettings(servers.MODEL_NAME, folder, device=arguments.device, plugin_config=arguments.plugin_config)
    try:
        prompts = Prompts(settings)
    except SetupError as error:
        raise MeasureError(str(error)) from error
    batches = list(_batches(arguments, prompts))
    with ExitStack() as stack:
        peer: dict[str, Engine] = {}
        if arguments.llama_server:
            flags = shlex.split(f"{LLAMA_FLAGS} {arguments.llama_flags}")
            llama = servers.llama_server(arguments.llama_server, arguments.gguf or _gguf(arguments.model), flags)
            peer[LLAMA] = LlamaCpp(stack.enter_context(llama), prompts)
        flags = ["--target_device", arguments.device, "--plugin_config", json.dumps(arguments.plugin_config)]
        server = OvmsPy(stack.enter_context(servers.ovms_py(folder, flags)))
        bare = stack.enter_context(closing(Bare(settings, prompts)))
        bare.run([])  # waits until it has loaded
        measured = measure({SERVER: server, BARE: bare, **peer}, batches)

    report = speed.report(measured)
    files = {
        "report.md": report + "\n",
        "chart.svg": chart.draw(measured),
        "timings.json": json.dumps(asdict(measured)),
    }
    for name, text in files.items():
        (arguments.out / name).write_text(text, encoding="utf-8")
    print(f"\n{report}\n\nThe report, its chart and every timing are in {arguments.out}")
    return 0


def measure(engines: Mapping[str, Engine], batches: Sequence[Batch]) -> Measurements:
    measured = Measurements(peak_bytes=dict.fromkeys(engines, 0))
    names = list(engines)
    for index, batch in enumerate(batches):
        first = index % len(names)  # no engine always goes first
        timings = {}
        for name in names[first:] + names[:first]:
            with _watch_memory(engines[name].pid, name, measured.peak_bytes):
                timings[name] = engines[name].run(batch.asks)
        lengths = {name: [timing.prompt_tokens for timing in timings[name]] for name in names}
        if any(each != lengths[names[0]] for each in lengths.values()):
            raise MeasureError(f"The engines did not read the same prompts. Their lengths were {lengths}.")
        for name in names if batch.row else ():
            measured.add(str(batch.row), name, timings[name])
        times = ", ".join(f"{name} {max(timing.last for timing in timings[name]):.2f} s" for name in names)
        print(f"[{index + 1}/{len(batches)}] {batch.row or 'Warm-up'}: {times}", file=sys.stderr)
    return measured


def _batches(arguments: argparse.Namespace, prompts: Prompts) -> Iterable[Batch]:
    if "bfcl" in arguments.workloads:
        cases = environment.load_cases(DEFAULT_CATEGORIES)
        yield from workloads.bfcl(
            sample(cases, 1, 0, "tuning") + sample(cases, arguments.cases, arguments.seed, "held-out")
        )
    if "agent" in arguments.workloads:
        yield from workloads.agent()
    if "chat" in arguments.workloads:
        for clients in CLIENTS:
            yield from workloads.chat(clients, arguments.rounds)
    if "resume" in arguments.workloads:
        yield from workloads.resume(lambda ask: len(prompts.ids(ask)))


def _gguf(model: str) -> Path:
    name = servers.TESTED.get(model, model)
    if not name.startswith("HuggingFaceTB/SmolLM2-"):
        raise MeasureError(f"Give --gguf: a file with the weights of {model}, at the same width.")
    from scripts.smollm_to_gguf import convert

    target = servers.REPOSITORY / f"{name}-Q8_0.gguf"
    return target if target.exists() else convert(name, target)


@contextmanager
def _watch_memory(pid: int, name: str, peaks: dict[str, int]) -> Iterator[None]:
    """Samples the resident memory of a process and its children, each second and at the end."""
    done = threading.Event()

    def watch() -> None:
        finished = False
        while not finished:
            finished = done.wait(1)
            with suppress(psutil.NoSuchProcess):
                peaks[name] = max(peaks[name], sum(member.memory_info().rss for member in servers.process_tree(pid)))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()


if __name__ == "__main__":
    run(main)
