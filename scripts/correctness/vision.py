"""Pull and serve miniatures of vision-language models, and compare their replies with transformers'.

Each is asked with no image, one and two: all at once, and then again from the cache. Exits 1 if a reply differs.
"""

import json
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ovms_py.model_files.layout import language_graph
from scripts.correctness.vision_cases import REPLY_TOKENS, Case, Reply, cases, replies_of_transformers
from scripts.support.command import ScriptError, argument_parser, run
from scripts.support.launcher import MODEL, Server, serve_model
from scripts.support.tables import markdown
from scripts.support.tested_models import COMMAND, EXACT
from scripts.support.vision_miniatures import MINIATURES, build

TOLERANCE = 0.005
SETUPS = {
    "batching": [],
    "small-steps": ["--max_num_batched_tokens", "24", "--max_num_seqs", "8"],  # so that steps would end inside images
    "stateful": ["--pipeline_type", "VLM"],
    "text-only": ["--text_only"],
}


@dataclass
class Report:
    replies: int = 0
    cached_tokens: int = 0
    largest_error: float = 0.0
    mismatches: list[str] = field(default_factory=list)


def prepared(name: str, folder: Path) -> tuple[Path, dict[str, Reply]]:
    """The pulled miniature, and what it should reply. Whatever `folder` already has is used again."""
    source, expected, repository = folder / name, folder / f"{name}.json", folder / "pulled"
    if not expected.exists():
        build(MINIATURES[name], source)
        replies = replies_of_transformers(source, cases(MINIATURES[name].sizes))
        expected.write_text(json.dumps({case: asdict(reply) for case, reply in replies.items()}), encoding="utf-8")
    if not language_graph(repository / name):
        flags = ["--source_model", str(source), "--model_repository_path", str(repository), "--weight-format", "fp32"]
        if subprocess.run([*COMMAND, "--pull", *flags]).returncode:
            raise ScriptError(f"{name} could not be pulled.")
    stored = json.loads(expected.read_text(encoding="utf-8"))
    return repository / name, {case: Reply(**reply) for case, reply in stored.items()}


def compare(model: Path, setup: str, asked: Mapping[str, Case], expected: Mapping[str, Reply]) -> Report:
    asked = {name: case for name, case in asked.items() if setup != "text-only" or not case.images}
    report = Report()
    with serve_model(model, "--plugin_config", json.dumps(EXACT), *SETUPS[setup]) as server:
        for manner, clients in (("together", len(asked)), ("again", 1)):
            with ThreadPoolExecutor(clients) as pool:
                answers = pool.map(lambda case: _ask(server, case, logprobs=setup != "stateful"), asked.values())
            for name, answer in zip(asked, answers, strict=True):
                faults = _faults(answer, expected[name], report)
                report.mismatches += [f"{name}, {manner}: {fault}" for fault in faults]
    return report


def _ask(server: Server, case: Case, logprobs: bool) -> Any:
    body = {"model": MODEL, "messages": case.messages(), "max_tokens": REPLY_TOKENS, "temperature": 0}
    return server.http.post("/v1/chat/completions", json=body | {"logprobs": logprobs}).json()


def _faults(answer: Any, expected: Reply, report: Report) -> Iterator[str]:
    report.replies += 1
    if "error" in answer:
        yield str(answer["error"])
        return
    usage, choice = answer["usage"], answer["choices"][0]
    report.cached_tokens += usage.get("prompt_tokens_details", {}).get("cached_tokens", 0)
    if usage["prompt_tokens"] != expected.prompt_tokens:
        yield f"{usage['prompt_tokens']} prompt tokens, not {expected.prompt_tokens}"
    elif (text := choice["message"]["content"] or "").strip() != expected.text.strip():
        yield f"{text!a}, not {expected.text!a}"
    elif choice.get("logprobs"):
        pairs = zip(choice["logprobs"]["content"], expected.logprobs, strict=False)  # an end token is not listed
        error = max(abs(token["logprob"] - logprob) for token, logprob in pairs)
        report.largest_error = max(report.largest_error, error)
        if not error <= TOLERANCE:
            yield f"a log-probability differs by {error:.4f}"


def main(argv: Sequence[str]) -> int:
    parser = argument_parser("check vision", __doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(MINIATURES)}; by default all")
    parser.add_argument("--setup", action="append", choices=SETUPS, help="how to serve them; by default in every way")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep models and expected replies, and reuse them")
    flags = parser.parse_args(argv)
    if unknown := [name for name in flags.names if name not in MINIATURES]:
        parser.error(f"there is no miniature {unknown[0]}; choose from {', '.join(MINIATURES)}")
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for name in flags.names or MINIATURES:
            model, expected = prepared(name, (flags.keep or Path(scratch)).resolve())
            for setup in flags.setup or SETUPS:
                report = compare(model, setup, cases(MINIATURES[name].sizes), expected)
                for mismatch in report.mismatches:
                    print(f"{name}, {setup}, {mismatch}", flush=True)
                error = f"{report.largest_error:.5f}" if report.largest_error else ""
                rows.append((name, setup, report.replies, report.cached_tokens, error, len(report.mismatches)))
    print(markdown(("Miniature", "Setup", "Replies", "Cached tokens", "Largest logprob error", "Mismatches"), rows))
    return 1 if any(row[-1] for row in rows) else 0


if __name__ == "__main__":
    run(main)
