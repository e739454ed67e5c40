"""Time this server and llama.cpp, or bare openvino-genai, on the same model and the same prompts.

  scripts/benchmark --llama-server PATH/llama-server
  scripts/benchmark --llama-server PATH/llama-server --bits 4 --laptop
  scripts/benchmark --llama-server PATH/llama-server --workloads start
  scripts/benchmark --workloads constraints reload --rounds 6
  scripts/benchmark --model granite --workloads first-prompt --llama-server PATH/llama-server --gguf FILE
  scripts/benchmark --model small --bare --workloads chat --rounds 20     the server's own cost
  scripts/benchmark --model vision --workloads images

All engines stay loaded and take each request in turn, so a machine that drifts slows them alike.

  scripts/benchmark speech       transcription beside faster-whisper and whisper.cpp, and a voice assistant

These two check that time and memory grow no faster than the input:

  scripts/benchmark limits       large requests
  scripts/benchmark parser       the output parser
"""

import argparse
import json
import math
import shutil
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path

import psutil

from ovms_py.errors import SetupError
from ovms_py.settings import ModelSettings
from scripts.speed import chart, kernels, llama
from scripts.speed.engines import Bare, Engine, LlamaCpp, OvmsPy, Prompts
from scripts.speed.timings import BARE, LLAMA, SERVER, Measurements, Timing, report
from scripts.speed.workloads import WORKLOADS, Batch, Load, Options
from scripts.support.checkout import ROOT
from scripts.support.command import ScriptError, argument_parser, json_object, positive, run
from scripts.support.launcher import MODEL, serve_model
from scripts.support.tested_models import model_folder


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = argument_parser("benchmark", __doc__)
    add = parser.add_argument
    add("--model", default="default", help="a folder, a Hugging Face repository or a role in models/tested.toml")
    add("--bits", type=int, choices=(8, 4), default=8, help="of the weights that are pulled, for all engines (8)")
    add("--laptop", action="store_true", help="hold all engines to a Core Ultra's instructions: AVX2 and AVX-VNNI")
    add("--bare", action="store_true", help="time the bare pipeline too")
    add("--device", default="CPU", help="for the server and the bare pipeline (%(default)s)")
    add("--plugin-config", type=json_object, default={}, metavar="JSON", help="for the server and the bare pipeline")
    add(
        "--llama-server",
        type=Path,
        metavar="PATH",
        help="built for this CPU or for --laptop; else llama.cpp is left out",
    )
    add("--gguf", type=Path, help="the same model for llama.cpp; SmolLM2 is converted if this is left out")
    add(
        "--llama-flags",
        action="append",
        metavar="FLAGS",
        help=f"added to: {llama.FLAGS}. Repeat it, and the fastest counts",
    )
    add("--workloads", nargs="+", choices=WORKLOADS, default=[name for name, it in WORKLOADS.items() if it.is_usual])
    add("--cases", type=positive, default=20, help="held-out BFCL cases (%(default)s)")
    add("--seed", type=int, default=0, help="of the BFCL sample (%(default)s)")
    add("--system", metavar="TEXT", help="a system message for the BFCL cases, such as /no_think")
    add("--rounds", type=positive, default=3, help="of the workloads that repeat (%(default)s)")
    add("--out", type=Path, default=ROOT / ".results" / "benchmark", help="for the report (.results/benchmark)")
    return parser.parse_args(argv)


def main(argv: Sequence[str]) -> int:
    arguments = parse_arguments(argv)
    arguments.out.mkdir(parents=True, exist_ok=True)
    program = arguments.llama_server
    peer_features = llama.features(program) if program else []
    cap = kernels.hold_to_laptop() if arguments.laptop else None
    if cap and program:
        kernels.check_peer(peer_features, cap)
    folder = model_folder(arguments.model, arguments.bits)
    settings = ModelSettings(MODEL, folder, device=arguments.device, plugin_config=arguments.plugin_config)
    try:
        prompts = Prompts(settings)
    except SetupError as error:
        raise ScriptError(str(error)) from error
    batches = list(_batches(arguments, prompts))
    with ExitStack() as stack:
        flags = ["--target_device", arguments.device, "--plugin_config", json.dumps(arguments.plugin_config)]
        template = None
        if any(batch.after is Load.RELOAD for batch in batches):
            template = stack.enter_context(_copy_of_template(folder))
            flags += ["--chat_template", str(template), "--metrics_enable"]
        server = OvmsPy(partial(serve_model, folder, *flags), template)
        engines: dict[str, Engine] = {SERVER: stack.enter_context(closing(server))}
        if arguments.bare:
            engines[BARE] = stack.enter_context(closing(Bare(settings, prompts)))
            engines[BARE].run([])  # waits until it has loaded
        if program:
            gguf = arguments.gguf or llama.gguf(arguments.model, arguments.bits, program)
            for more in arguments.llama_flags or [""]:
                peer = LlamaCpp(llama.launch(program, gguf, more, batches, prompts), prompts)
                engines[f"{LLAMA} {more}".strip()] = stack.enter_context(closing(peer))
        measured = measure(engines, batches)

    tables = f"{kernels.describe(cap, peer_features)}\n\n{report(measured)}"
    files = {
        "report.md": tables + "\n",
        "chart.svg": chart.draw(measured.with_fastest_peer()),
        "timings.json": json.dumps(asdict(measured)),
    }
    for name, text in files.items():
        (arguments.out / name).write_text(text, encoding="utf-8")
    print(f"\n{tables}\n\nThe report, its chart and every timing are in {arguments.out}")
    return 0


def measure(engines: Mapping[str, Engine], batches: Sequence[Batch]) -> Measurements:
    measured = Measurements(peak_bytes=dict.fromkeys(engines, 0))
    names = list(engines)
    for index, batch in enumerate(batches):
        first = index % len(names)  # no engine always goes first
        timings = {}
        for name in names[first:] + names[:first]:
            if batch.after:
                seconds = engines[name].load(batch.after)
                measured.add(batch.after.value, name, [Timing(seconds, seconds, 0, 0)])
            with _watch_memory(engines[name].pid, name, measured.peak_bytes):
                timings[name] = engines[name].run(batch.asks)
        lengths = {name: [timing.prompt_tokens for timing in timings[name]] for name in names}
        if any(each != lengths[names[0]] for each in lengths.values()):
            raise ScriptError(f"The engines did not read the same prompts. Their lengths were {lengths}.")
        for name in names if batch.row else ():
            measured.add(str(batch.row), name, timings[name])
        if batch.row and batch.baseline:
            measured.baselines[batch.row] = batch.baseline
        times = ", ".join(f"{name} {max(timing.last for timing in timings[name]):.2f} s" for name in names)
        print(f"[{index + 1}/{len(batches)}] {batch.row or 'Warm-up'}: {times}", file=sys.stderr)
    return measured


def _batches(arguments: argparse.Namespace, prompts: Prompts) -> Iterable[Batch]:
    options = Options(prompts.length, arguments.rounds, arguments.cases, arguments.seed, arguments.system)
    for name in arguments.workloads:
        workload = WORKLOADS[name]
        if (prompts.processor.context_length or math.inf) <= workload.context:
            raise ScriptError(f"{name} needs a model with a longer context, such as granite.")
        if not workload.suits_peers and (arguments.bare or arguments.llama_server):
            raise ScriptError(f"{name} times this server alone: leave out --bare and --llama-server.")
        yield from workload.batches(options)


@contextmanager
def _copy_of_template(folder: Path) -> Iterator[Path]:
    """An edit to it reloads the model, and leaves the model's own files alone."""
    if not (template := folder / "chat_template.jinja").is_file():
        raise ScriptError(f"To be reloaded, the model needs a {template.name}, which {folder} lacks.")
    with tempfile.TemporaryDirectory() as scratch:
        yield Path(shutil.copyfile(template, Path(scratch, template.name)))


@contextmanager
def _watch_memory(pid: int, name: str, peaks: dict[str, int]) -> Iterator[None]:
    """Samples the resident memory of a process and its children, each second and at the end."""
    done = threading.Event()

    def watch() -> None:
        finished = False
        while not finished:
            finished = done.wait(1)
            with suppress(psutil.NoSuchProcess):
                family = [root := psutil.Process(pid), *root.children(recursive=True)]
                peaks[name] = max(peaks[name], sum(member.memory_info().rss for member in family))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()


if __name__ == "__main__":
    run(main)
