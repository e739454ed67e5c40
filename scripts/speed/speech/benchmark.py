"""Time transcription beside faster-whisper and whisper.cpp, and a voice assistant's way from a command to its answer.

  scripts/benchmark speech --whisper-server PATH/whisper-server --whisper-flags="-m ggml-base-q8_0.bin"
  scripts/benchmark speech --faster-whisper VENV/bin/python --workloads talk
  scripts/benchmark speech --workloads --recordings FOLDER       your own speech alone
  scripts/benchmark speech --workloads assistant

All engines stay loaded and take each clip in turn. Kokoro speaks the clips, which takes some minutes the first time.
"""

import argparse
import json
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import fmean

from scripts.speed import kernels
from scripts.speed.speech import assistant, clips, engines
from scripts.speed.speech.clips import Clip, word_error_rate
from scripts.speed.speech.engines import Transcribe
from scripts.speed.timings import SERVER, ratio
from scripts.support.checkout import ROOT
from scripts.support.command import ScriptError, argument_parser, json_object, positive, run
from scripts.support.tables import markdown
from scripts.support.tested_models import model_folder

_CLIPS = {"commands": clips.commands, "talk": clips.talk}
_WORKLOADS = [*_CLIPS, "assistant"]
_SETTLE_SECONDS = 0.1  # an engine's idle threads spin for a while, which would slow the next one


@dataclass
class Readings:
    """One engine's, of a workload's clips."""

    seconds: list[float] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = argument_parser("benchmark speech", __doc__)
    add = parser.add_argument
    add("--model", default="openai/whisper-base", help="a folder or a Hugging Face repository (%(default)s)")
    add("--chat-model", default="granite", help="the assistant's; or a role in models/tested.toml (%(default)s)")
    add("--laptop", action="store_true", help="hold all engines to a Core Ultra's instructions: AVX2 and AVX-VNNI")
    add("--device", default="CPU", help="for the server (%(default)s)")
    add("--plugin-config", type=json_object, default={}, metavar="JSON", help="for the server's Whisper")
    add("--whisper-server", type=Path, metavar="PATH", help="whisper.cpp's, built for this CPU or for --laptop")
    add(
        "--whisper-flags",
        action="append",
        metavar="FLAGS",
        help=f"with its model in -m, added to: {engines.WHISPER_CPP_FLAGS}. Repeat it to try several",
    )
    add("--faster-whisper", type=Path, metavar="PYTHON", help="of an environment that has faster-whisper")
    add("--faster-whisper-model", default="base", metavar="MODEL", help="a name or a folder (%(default)s)")
    add(
        "--faster-whisper-options",
        action="append",
        type=json_object,
        metavar="JSON",
        help=f"added to: {json.dumps(engines.FASTER_WHISPER_OPTIONS)}. With a batch_size it batches. Repeat it too",
    )
    add("--workloads", nargs="*", choices=_WORKLOADS, default=_WORKLOADS)
    add("--recordings", type=Path, metavar="FOLDER", help="of English audio files, each with its text in a .txt")
    add("--rounds", type=positive, default=3, help="over the clips (%(default)s)")
    add("--out", type=Path, default=ROOT / ".results" / "speech", help="for the report (.results/speech)")
    return parser.parse_args(argv)


def main(argv: Sequence[str]) -> int:
    arguments = parse_arguments(argv)
    if arguments.whisper_server and not arguments.whisper_flags:
        raise ScriptError('Give whisper.cpp its model, as in --whisper-flags="-m ggml-base-q8_0.bin".')
    arguments.out.mkdir(parents=True, exist_ok=True)
    cap = kernels.hold_to_laptop() if arguments.laptop else None
    folder, tables = model_folder(arguments.model), [kernels.describe(cap, [])]
    workloads = {name: _CLIPS[name]() for name in arguments.workloads if name in _CLIPS}
    if arguments.recordings:
        workloads["recordings"] = clips.recordings(arguments.recordings)
    with ExitStack() as stack:
        launches = _launches(arguments, folder, cap) if workloads else {}
        running = {name: stack.enter_context(launch) for name, launch in launches.items()}
        for name, once in workloads.items():
            measured = measure(running, repeated := once * arguments.rounds)
            tables.append(report(name, repeated, measured))
            readings = {engine: asdict(each) for engine, each in measured.items()}
            (arguments.out / f"{name}.json").write_text(json.dumps(readings), encoding="utf-8")
    if "assistant" in arguments.workloads:
        folders = {"ear": folder, "mind": model_folder(arguments.chat_model), "voice": model_folder("speech")}
        tables.append(assistant.report(folders, {"target_device": arguments.device}))
    (arguments.out / "report.md").write_text(text := "\n\n".join(tables) + "\n", encoding="utf-8")
    print(f"\n{text}\nThe report, and every time and transcript, are in {arguments.out}")
    return 0


def measure(running: Mapping[str, Transcribe], work: Sequence[Clip]) -> dict[str, Readings]:
    measured, names = {name: Readings() for name in running}, list(running)
    for transcribe in running.values():
        transcribe(clips.warm_up())
    for index, clip in enumerate(work):
        first = index % len(names)  # no engine always goes first
        for name in names[first:] + names[:first]:
            time.sleep(_SETTLE_SECONDS)
            started = time.perf_counter()
            measured[name].texts.append(running[name](clip.file))
            measured[name].seconds.append(time.perf_counter() - started)
        times = ", ".join(f"{readings.seconds[-1]:.2f}" for readings in measured.values())
        print(f"[{index + 1}/{len(work)}] {times} s", file=sys.stderr)
    return measured


def report(workload: str, work: Sequence[Clip], measured: Mapping[str, Readings]) -> str:
    title = f"{workload}: {len(work)} of {fmean(clip.seconds for clip in work):.1f} s"
    rows = [
        [
            *(engine, f"{fmean(readings.seconds):.3f}"),
            f"{word_error_rate([clip.text for clip in work], readings.texts):.1f}",
            "" if engine == SERVER else ratio(measured[SERVER].seconds, readings.seconds),
        ]
        for engine, readings in measured.items()
    ]
    return markdown([title, "Mean time, s", "Word errors, %", f"{SERVER}'s time over it (quartiles)"], rows)


def _launches(
    arguments: argparse.Namespace, folder: Path, cap: str | None
) -> Mapping[str, AbstractContextManager[Transcribe]]:
    flags = ["--target_device", arguments.device, "--plugin_config", json.dumps(arguments.plugin_config)]
    launches = {SERVER: engines.ovms_py(folder, *flags)}
    if python := arguments.faster_whisper:
        for options in arguments.faster_whisper_options or [{}]:
            name = f"faster-whisper {json.dumps(options)}"
            launches[name] = engines.faster_whisper(python, options, arguments.faster_whisper_model)
    if program := arguments.whisper_server:
        launches |= {f"whisper.cpp {more}": engines.whisper_cpp(program, more, cap) for more in arguments.whisper_flags}
    return launches


if __name__ == "__main__":
    run(main)
