"""Check that the server computes what transformers computes, on a tiny random model of each real architecture.

    scripts/check miniatures [--work FOLDER] [NAME ...]

Each miniature is saved as its family is published, converted by `--pull --source_model FOLDER`, and served. It must
pass every check of the pull. Its greedy replies must equal transformers' for prompts that are sent together, that are
sent again, and that go on from a shorter one, and the prefix cache must have been used.

One whose name ends in -resaved is then loaded and saved by a newer transformers, as a fine-tune is, and must still give
the published model's replies. `eagle3` is a random draft for SmolLM2, whose replies it must leave as they are.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers

from ovms_py.errors import SetupError
from ovms_py.kinds import TEXT
from ovms_py.model_files.provenance import read_provenance
from ovms_py.repository.export import plan, stages
from ovms_py.repository.export.conversion import Bounds, Stage
from ovms_py.repository.export.environment import releases
from scripts.support import miniature_eagle3, miniature_lora, miniature_mistral, miniature_resaved, miniature_source
from scripts.support.checkout import ROOT
from scripts.support.command import ScriptError, argument_parser, run
from scripts.support.launcher import MODEL, Server, serve_model
from scripts.support.miniature_configs import CONFIGS
from scripts.support.processes import clean_environment
from scripts.support.tested_models import COMMAND, EXACT, pulled

_LORA, _EAGLE3 = "lora", "eagle3"
_INSTALLED, _NEWEST = Bounds(), Bounds("5.27.1", "5.27.1")
_RESAVED = {  # the release of transformers that saves each
    "qwen3-next-resaved": _INSTALLED,
    "qwen3.5-text-resaved": _INSTALLED,
    "lfm2-resaved": _INSTALLED,
    "nemotron-3-resaved": _INSTALLED,
    "nemotron-nano-v2-resaved": _NEWEST,
    "granite-4-resaved": _NEWEST,
    "granite-4-h-resaved": _NEWEST,
}
NAMES = (*CONFIGS, *_RESAVED, *miniature_mistral.REPOSITORIES, _LORA, _EAGLE3)


@dataclass(frozen=True)
class Outcome:
    equal: int
    replies: int
    cached_tokens: int | None  # None if the model has no prefix cache

    @property
    def agrees(self) -> bool:
        return self.equal == self.replies and self.cached_tokens != 0


def build(name: str, source: Path) -> None:
    """With the release of transformers that a pull takes for the reference."""
    if name in miniature_mistral.REPOSITORIES:
        miniature_mistral.build(name, source)
    elif name in _RESAVED:
        build(name.removesuffix("-resaved"), source)
        command = [sys.executable, "-m", miniature_resaved.__name__, str(source)]
        _run(command, stages.environment_with(releases.provide(name, _RESAVED[name])))
    elif name == _LORA:
        miniature_lora.build(source)
    elif library := releases.provide(name, plan.transformers_bounds(name, TEXT, CONFIGS[name])[Stage.REFERENCE]):
        command = [sys.executable, "-m", miniature_source.__name__, name, str(pulled("small")), str(source)]
        _run(command, stages.environment_with(library))
    else:
        miniature_source.build(name, pulled("small"), source)


def pull(source: Path, repository: Path) -> Path:
    _run([*COMMAND, "--pull", "--source_model", source, "--model_repository_path", repository, "--weight-format=fp32"])
    folder = next(repository.rglob("graph.pbtxt")).parent
    if not (provenance := read_provenance(folder)) or not provenance.checks:
        raise ScriptError("The pull recorded no checks.")
    for check in provenance.checks:
        if check.outcome != "passed":
            raise ScriptError(f'Check "{check.name}" {check.outcome}: {check.detail}')
    return folder


def _run(command: Sequence[str | Path], environment: Mapping[str, str] | None = None) -> None:
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=environment or clean_environment())
    if done.returncode:
        raise ScriptError(done.stderr.strip()[-600:])


def saved_cases(source: Path) -> list[dict[str, Any]]:
    """Prompts, each with the text and the length of transformers' reply."""
    return list(json.loads((source / "replies.json").read_bytes()))


def compare(cases: list[dict[str, Any]], folder: Path) -> Outcome:
    with serve_model(folder, "--plugin_config", json.dumps(EXACT)) as server, ThreadPoolExecutor(len(cases)) as pool:

        def ask(case: dict[str, Any]) -> Any:
            return _complete(server, case["prompt"], case["tokens"])

        def resume(case: dict[str, Any]) -> Any:
            _complete(server, case["prompt"][:-5], 1)  # a recurrent state resumes only from where a sequence ended
            return ask(case)

        replies = [*pool.map(ask, cases), *map(ask, cases), *map(resume, cases)]
    equal = sum(reply["choices"][0]["text"] == case["text"] for reply, case in zip(replies, cases * 3, strict=True))
    cached = sum(reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies)
    return Outcome(equal, len(replies), cached)


def _complete(server: Server, prompt: list[int], tokens: int) -> Any:
    body = {"model": MODEL, "prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    response = server.http.post("/v1/completions", json=body)
    if response.is_error:
        raise ScriptError(response.text)
    return response.json()


def compare_with_eagle3(source: Path, repository: Path) -> Outcome:
    main = pulled("small")
    miniature_eagle3.build(main, source)
    flags = ["--source_model", main, "--draft_source_model", source, "--model_repository_path", repository]
    _run([*COMMAND, "--pull", *map(str, flags), "--weight-format=int4"])
    replies = []
    for folder in (main, repository / main.name):
        with serve_model(folder, "--plugin_config", json.dumps(EXACT)) as server, ThreadPoolExecutor() as pool:
            answers = pool.map(lambda prompt: _complete(server, prompt, 24), miniature_eagle3.prompts(main))
            replies.append([answer["choices"][0]["text"] for answer in answers])
            log = server.log
    if "not safe with an EAGLE3 draft" not in log:
        raise ScriptError(f"The draft was not used:\n{log}")
    return Outcome(sum(alone == drafted for alone, drafted in zip(*replies, strict=True)), len(replies[0]), None)


def _check(name: str, work: Path) -> bool:
    source, repository = work / "source", work / "repository"
    for earlier in (source, work / "source-base", repository):  # the second is an adapter's
        shutil.rmtree(earlier, ignore_errors=True)
    try:
        if name == _EAGLE3:
            outcome = compare_with_eagle3(source, repository)
        else:
            build(name, source)
            outcome = compare(saved_cases(source), pull(source, repository))
    except (ScriptError, SetupError) as error:
        print(f"FAIL {name}: {error}", flush=True)
        return False
    figures = f"{outcome.equal} of {outcome.replies} replies equal, {outcome.cached_tokens or 0} tokens from the cache"
    print(f"{'ok  ' if outcome.agrees else 'FAIL'} {name}: {figures}", flush=True)
    return outcome.agrees


def main(argv: Sequence[str]) -> int:
    parser = argument_parser("check miniatures", __doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(NAMES)}; all by default")
    parser.add_argument("--work", type=Path, metavar="FOLDER", help="keep each in FOLDER/NAME, replacing the last")
    arguments = parser.parse_args(argv)
    names = arguments.names or NAMES
    if unknown := [name for name in names if name not in NAMES]:
        parser.error(f"there is no miniature {unknown[0]}. Choose from {', '.join(NAMES)}")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        failed = [name for name in names if not _check(name, (arguments.work or Path(scratch)).absolute() / name)]
    print(f"{len(names) - len(failed)} of {len(names)} agree with transformers", *failed, sep="; ")
    return 1 if failed else 0


if __name__ == "__main__":
    run(main)
