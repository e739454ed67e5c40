"""Runs lm-evaluation-harness on a multiple-choice task and a perplexity task, through the server's completions route
and through the harness's own transformers back end, and compares every log-likelihood.

The model is exported in fp32 and served without rounding. The tasks are too small to say anything of the model itself.
"""

import json
import subprocess
import sys
import sysconfig
import tempfile
import venv
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from scripts.support.checkout import ROOT, python_in
from scripts.support.command import ScriptError, argument_parser, run
from scripts.support.launcher import MODEL, serve
from scripts.support.processes import clean_environment
from scripts.support.tested_models import EXACT, REPOSITORY, TESTED

FOLDER = ROOT / ".venv-lm-eval"
HARNESS = "lm-eval[api]==0.4.13"
TOLERANCE = 0.01  # of a log-likelihood, which is a sum over an answer's or a text's tokens
_WINDOW = 256  # tokens; the last text is longer

# Model-labelled. The first answer is the right one.
_QUESTIONS = (
    ("The capital of France is", "Paris", "Lyon", "a kind of cheese"),
    ("Water freezes at zero degrees", "Celsius", "Fahrenheit", "north"),
    ("The opposite of hot is", "cold", "warm", "tall"),
    ("Bees make", "honey", "milk", "wool and leather"),
    ("Seven times eight is", "56", "54", "78"),
    ("The largest planet in the solar system is", "Jupiter", "Mars", "the Moon"),
    ("A triangle has", "three sides", "four sides", "no corners at all"),
    ("The day after Monday is", "Tuesday", "Sunday", "January"),
    ("In German, the word for street is", "Straße", "Brücke", "rue"),
    ("Ann is taller than Bo, and Bo is taller than Cy. The shortest is", "Cy", "Ann", "Bo"),
    ("I had five apples and ate two. The number left is", "three", "five", "two"),
    ("A spider has", "eight legs", "six legs", "two wings"),
)
_TEXTS = (
    "The ferry leaves the north pier at seven, and reaches the island before the fog has lifted.",
    "def mean(values):\n    return sum(values) / len(values)\n",
    "Nadia keeps bees behind the old mill. In June the hives are so heavy that she needs a cart to move them.",
    " ".join(
        f"On day {day} the river rose by {day * 7 % 23} centimetres, and the mill ran on." for day in range(1, 31)
    ),
)


class Outcome(NamedTuple):
    metrics: dict[str, float]
    likelihoods: list[float]
    greedy: list[str]  # for each answer, whether the model would have written just that


def main(argv: Sequence[str]) -> int:
    parser = argument_parser("check lm-eval", __doc__)
    parser.add_argument("--source_model", default=TESTED["small"], help="(default: %(default)s)")
    source = parser.parse_args(argv).source_model
    _install()
    flags = ["--source_model", source, "--model_name", MODEL, "--model_repository_path", REPOSITORY / "fp32"]
    flags += ["--weight-format", "fp32", "--target_device", "CPU", "--plugin_config", json.dumps(EXACT)]
    with tempfile.TemporaryDirectory() as scratch:
        _write_tasks(tasks := Path(scratch))
        with serve(*flags, seconds=1800) as server:
            route = f"model={MODEL},base_url={server.url}/v1/completions,tokenizer={source},num_concurrent=2"
            # This back end keeps two tokens of its length free, and the windows of both must be the same.
            ours = _evaluate(tasks, "local-completions", f"{route},max_length={_WINDOW + 2}")
        theirs = _evaluate(tasks, "hf", f"pretrained={source},dtype=float32,max_length={_WINDOW}")
    print(f"{'':30}{'server':>12}{'transformers':>14}")
    for name, value in theirs.metrics.items():
        print(f"{name:30}{ours.metrics[name]:12.5f}{value:14.5f}")
    worst = max(abs(one - other) for one, other in zip(ours.likelihoods, theirs.likelihoods, strict=True))
    print(f"{'greedy answers':30}{ours.greedy.count('True'):12}{theirs.greedy.count('True'):14}")
    print(f"The {len(ours.likelihoods)} log-likelihoods differ by up to {worst:.5f}.")
    return int(not (worst <= TOLERANCE and ours.greedy == theirs.greedy))


def _install() -> None:
    """In an environment of its own, which borrows PyTorch and transformers from this one."""
    stamp = FOLDER / "installed.txt"
    if stamp.exists() and stamp.read_text(encoding="utf-8") == HARNESS:
        return
    print(f"Installing {HARNESS} in {FOLDER}", file=sys.stderr)
    venv.create(FOLDER, with_pip=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": str(FOLDER)}))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"), encoding="utf-8")
    if subprocess.run(
        [python_in(FOLDER), "-m", "pip", "install", "--quiet", "--no-warn-conflicts", HARNESS]
    ).returncode:
        raise ScriptError(f"pip could not install {HARNESS} in {FOLDER}.")
    stamp.write_text(HARNESS, encoding="utf-8")


def _write_tasks(folder: Path) -> None:
    def write(name: str, documents: list[dict[str, Any]], metrics: Sequence[str], **fields: Any) -> None:
        data = folder / f"{name}.jsonl"
        data.write_text("".join(json.dumps(document) + "\n" for document in documents), encoding="utf-8")
        fields |= {"task": name, "dataset_path": "json", "test_split": "test"}
        fields["dataset_kwargs"] = {"data_files": {"test": str(data)}, "cache_dir": str(folder / "cache")}
        fields["metric_list"] = [{"metric": metric} for metric in metrics]
        (folder / f"{name}.yaml").write_text(json.dumps(fields), encoding="utf-8")  # JSON is YAML

    questions = [{"text": text, "answers": answers, "right": 0} for text, *answers in _QUESTIONS]
    fields = {"doc_to_text": "text", "doc_to_choice": "answers", "doc_to_target": "right"}
    write("choices", questions, ("acc", "acc_norm"), output_type="multiple_choice", **fields)
    fields = {"doc_to_text": "", "doc_to_target": "text", "output_type": "loglikelihood_rolling"}
    write("texts", [{"text": text} for text in _TEXTS], ("word_perplexity", "bits_per_byte"), **fields)


def _evaluate(tasks: Path, backend: str, arguments: str) -> Outcome:
    output = tasks / backend
    command = [str(python_in(FOLDER)), "-m", "lm_eval", "--model", backend, "--model_args", arguments]
    command += ["--tasks", "choices,texts", "--include_path", str(tasks), "--batch_size", "4", "--device", "cpu"]
    command += ["--log_samples", "--output_path", str(output)]
    done = subprocess.run(command, capture_output=True, text=True, env=clean_environment(), cwd=tasks)
    if done.returncode:
        raise ScriptError(f"The harness stopped on its {backend} back end:\n{done.stderr[-4000:]}")
    results = json.loads(next(output.rglob("results_*.json")).read_bytes())["results"]
    metrics = {
        f"{task} {name.removesuffix(',none')}": value
        for task, values in results.items()
        for name, value in values.items()
        if name.endswith(",none") and "stderr" not in name
    }
    answers, texts = (_responses(output, task) for task in ("choices", "texts"))
    likelihoods = [*(float(likelihood) for likelihood, _ in answers), *map(float, texts)]
    return Outcome(metrics, likelihoods, [str(is_greedy) for _, is_greedy in answers])


def _responses(output: Path, task: str) -> list[Any]:
    lines = next(output.rglob(f"samples_{task}_*.jsonl")).read_text(encoding="utf-8").splitlines()
    samples = sorted(map(json.loads, lines), key=lambda sample: sample["doc_id"])
    return [response for sample in samples for response in sample["filtered_resps"]]


if __name__ == "__main__":
    run(main)
