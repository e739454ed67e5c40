"""Running the stages of a conversion, each in a process of its own. This is the pull's side, and `__main__` theirs."""

import errno
import logging
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import repeat
from pathlib import Path
from typing import Any

from ovms_py.errors import SetupError
from ovms_py.kinds import describes_eagle3, describes_kokoro
from ovms_py.model_files.filesystem import discard, move
from ovms_py.model_files.layout import LANGUAGE_GRAPHS, TEXT_GRAPH, TOKENIZER_GRAPH, language_graph
from ovms_py.model_files.provenance import Check
from ovms_py.progress import Phase, Progress, wait_for
from ovms_py.repository import export as package
from ovms_py.repository.export.conversion import CALIBRATION, Conversion, Exporters, Stage
from ovms_py.repository.export.environment import exporter

logger = logging.getLogger(__name__)

# Pickles in the scratch folder. A stage's result is what it returned, or the SetupError that it raised.
INPUT_FILE, RESULT_FILE = "input.pickle", "result.pickle"

_ACTIVITIES = {
    Stage.LIST_EXPORTERS: Progress(Phase.PREPARE, "asking optimum-intel what it exports"),
    Stage.MERGE: Progress(Phase.CONVERT, "merging the adapter"),
    Stage.CONVERT: Progress(Phase.CONVERT, "reading and tracing the model"),
    Stage.CALIBRATE: Progress(Phase.CONVERT, "calibrating the 4-bit weights"),
    Stage.REFERENCE: Progress(Phase.CHECK, "running the source model"),
    Stage.COMPARE: Progress(Phase.CHECK, "comparing the result with its source"),
}
_COMPRESSING = Progress(Phase.CONVERT, "compressing the weights")


class NeedsTrust(SetupError):
    def __init__(self, name: str) -> None:
        super().__init__(f"{name} runs code of its own to load. If you trust its authors, add --trust_remote_code.")


@cache
def exporters() -> Exporters:
    """Importing optimum takes seconds and 800 MB, so a process of its own asks it. Empty if that fails."""
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            table: Exporters = _run_process("a model", Stage.LIST_EXPORTERS, None, Path(scratch))
    except (SetupError, OSError) as error:
        logger.warning("optimum-intel does not say what it exports, so any model is tried as it is. %s", error)
        return {}
    return table


def export(name: str, conversion: Conversion) -> list[Check]:
    """Writes the model to `conversion.output`. Raises SetupError if that fails, or any check of the result does."""
    conversion.scratch.mkdir()
    if conversion.is_from_onnx:
        logger.info("Converting %s from ONNX to %s weights.", name, conversion.weight_format)
    else:
        logger.info("Converting %s (%s). This takes a few minutes, once.", name, " ".join(conversion.arguments))
    if conversion.adapter:
        _run(name, Stage.MERGE, conversion)
        conversion = replace(conversion, source=conversion.merged, base=conversion.source)
    _run(name, Stage.CONVERT, conversion)
    is_draft = describes_eagle3(conversion.source_config)
    graphs = [language_graph(conversion.output) or conversion.output / TEXT_GRAPH]
    graphs += [] if is_draft or describes_kokoro(conversion.source_config) else [conversion.output / TOKENIZER_GRAPH]
    if missing := [file.name for graph in graphs for file in (graph, graph.with_suffix(".bin")) if not file.exists()]:
        raise SetupError(f"Converting {name} gave no {missing[0]}. --log_level DEBUG shows optimum's output.")
    if is_draft:  # it cannot run alone, and the main model verifies each of its tokens
        return [Check("weights", "passed", "the source has all those of an EAGLE3 draft")]
    checks = [_calibrate(name, conversion)] if conversion.calibrates else []
    _run(name, Stage.REFERENCE, conversion)
    checks += _run(name, Stage.COMPARE, conversion)
    for rewritten in conversion.output.glob(".*"):  # the engine's caches, which the stage had open until it ended
        discard(rewritten)
    judge(name, checks)
    return checks


def _calibrate(name: str, conversion: Conversion) -> Check:
    """The weights work without GPTQ, so its failure does not fail the conversion."""
    try:
        check: Check = _run(name, Stage.CALIBRATE, conversion)
    except SetupError as error:
        return Check(CALIBRATION, "not run", str(error).splitlines()[0].replace(f"Converting {name}", "it"))
    for file in conversion.calibrated.glob("*"):
        move(file, conversion.output / file.name)
    return check


def judge(name: str, checks: Sequence[Check]) -> None:
    """Raises SetupError if a check failed, and otherwise logs them all."""
    if failed := [f'The check "{check.name}" failed: {check.detail}.' for check in checks if check.outcome == "failed"]:
        raise SetupError(
            f"{name} is not installed, because its conversion differs from its source. {' '.join(failed)}\n"
            "Try a wider --weight-format or another --task, or a ready model from https://huggingface.co/OpenVINO."
        )
    for check in checks:
        level = logging.INFO if check.outcome == "passed" else logging.WARNING
        logger.log(level, 'Check "%s" %s: %s', check.name, check.outcome, check.detail)


def environment_with(library: Path | None) -> dict[str, str]:
    """For a process that imports the exporter's packages, but transformers from `library` if there is one."""
    folders = [str(folder) for folder in (library, exporter.cached_packages()) if folder]
    path = os.pathsep.join(filter(None, (*folders, os.environ.get("PYTHONPATH"))))
    return os.environ | ({"PYTHONPATH": path} if folders else {})


def _run(name: str, stage: Stage, conversion: Conversion) -> Any:
    return _run_process(name, stage, conversion, conversion.scratch)


def _run_process(name: str, stage: Stage, conversion: Conversion | None, scratch: Path) -> Any:
    log, result_file = scratch / "export.log", scratch / RESULT_FILE
    (scratch / INPUT_FILE).write_bytes(pickle.dumps(conversion))
    result_file.write_bytes(b"")  # a file that is in use can be emptied, but not deleted
    command = [sys.executable, "-P", "-m", package.__name__, str(os.getpid()), stage, str(scratch)]
    library = conversion.libraries.get(stage) if conversion else None
    # The result is tried with the packages that will serve it.
    environment = dict(os.environ) if stage is Stage.COMPARE else environment_with(library)
    environment |= {"TMPDIR": str(scratch), "PYTHONUNBUFFERED": "1", "PYTHONUTF8": "1"}
    with log.open("wb") as sink:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=sink, stderr=sink, env=environment)
    wait_for(process, _progress_of(stage, scratch))
    output = log.read_text(encoding="utf-8", errors="replace")
    logger.debug("The exporter said:\n%s", output)
    try:
        result = pickle.loads(result_file.read_bytes())
    except (FileNotFoundError, EOFError, pickle.UnpicklingError):  # the stage died, or the disk is full
        raise explain_failure(name, process.returncode, output) from None
    if isinstance(result, SetupError):
        raise result
    if process.returncode:
        raise explain_failure(name, process.returncode, output)
    return result


def _progress_of(stage: Stage, scratch: Path) -> Iterator[Progress]:
    while stage is not Stage.CONVERT or not _is_traced(scratch):
        yield _ACTIVITIES[stage]
    yield from repeat(_COMPRESSING)


def _is_traced(scratch: Path) -> bool:
    """optimum writes the uncompressed graph into a temporary folder."""
    return any(set(LANGUAGE_GRAPHS) & set(files) for _, _, files in os.walk(scratch))


def explain_failure(name: str, status: int, output: str) -> Exception:
    if "No space left on device" in output or "iostream error" in output:  # the second is OpenVINO's wording
        return OSError(errno.ENOSPC, "the conversion filled the disk")
    lines = [line for line in output.splitlines() if line.strip()] or [f"exit status {status}"]
    start = next((i for i in reversed(range(len(lines))) if lines[i].partition(":")[0].endswith("Error")), -1)
    if any("trust_remote_code=True" in line for line in lines[start:]):
        return NeedsTrust(name)
    if status < 0:
        return SetupError(
            f"Converting {name} was stopped by signal {-status}, which usually means too little memory.\n"
            "Free some, or choose a ready model from https://huggingface.co/OpenVINO."
        )
    return SetupError(f"Converting {name} failed: {lines[start][:400]}\n--log_level DEBUG shows optimum's output.")
