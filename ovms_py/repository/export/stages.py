"""Converting PyTorch weights with optimum-intel, which runs in a process of its own."""

import errno
import importlib.util
import logging
import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ovms_py.errors import SetupError
from ovms_py.kinds import Kind, describes_vision
from ovms_py.model_files.layout import LANGUAGE_GRAPHS, TEXT_GRAPH, language_graph
from ovms_py.model_files.provenance import Check
from ovms_py.repository.export.conversion import CALIBRATION, Conversion

logger = logging.getLogger(__name__)

_TOKENIZER = "openvino_tokenizer.xml"
_NPU_FORMATS = ("int4", "nf4")
_PROGRESS_SECONDS = 15
_DOING = {
    "merge": "merging the adapter",
    "convert": "reading and tracing the model",
    "calibrate": "calibrating the 4-bit weights",
}


class NoExporter(SetupError):
    """The export extra is not installed."""


@dataclass(frozen=True)
class ExportSettings:
    weight_format: str | None = None
    extra_arguments: Sequence[str] = ()
    for_npu: bool = False
    trust_remote_code: bool = False

    def format_for(self, kind: Kind) -> str:
        return self.weight_format or ("int4" if self.for_npu and kind.writes_text else "int8")

    def calibrates(self, kind: Kind, config: Mapping[str, Any]) -> bool:
        """Extra arguments are a recipe of the user's own. Rounding that is fitted to text reads images worse."""
        reads_only_text = kind.writes_text and not describes_vision(config)
        return reads_only_text and self.format_for(kind) == "int4" and not self.extra_arguments


def require_exporter(name: str) -> None:
    if not (importlib.util.find_spec("optimum") and importlib.util.find_spec("optimum.intel")):
        raise NoExporter(
            f"{name} must be converted to OpenVINO's format, which needs the export extra.\n"
            'Run `pip install "ovms-py[export]"`, or choose a ready model from https://huggingface.co/OpenVINO.'
        )


def optimum_arguments(kind: Kind, settings: ExportSettings, config: Mapping[str, Any] | None = None) -> list[str]:
    """`config` is the one that optimum is shown."""
    extra = list(settings.extra_arguments)
    for_npu = settings.for_npu and kind.writes_text
    weight_format = settings.format_for(kind)
    if for_npu and weight_format not in _NPU_FORMATS:
        raise SetupError(f"An NPU takes int4 or nf4 weights, not {weight_format}. Leave out --weight-format.")
    arguments = ["--task", kind.task_for(config or {}), "--library", "transformers"]
    if settings.weight_format or not any(argument.startswith("--quant-mode") for argument in extra):
        arguments += ["--weight-format", weight_format]
    if for_npu:
        arguments += ["--sym", "--ratio", "1.0", "--group-size", "-1"]
    elif weight_format == "int8" and not extra:
        arguments.append("--sym")  # faster than the asymmetric default
    elif weight_format == "int4" and not extra and kind.writes_text:
        arguments += ["--group-size", "64", "--group-size-fallback", "adjust"]  # 128 loses more, and is little faster
    if settings.trust_remote_code:
        arguments.append("--trust-remote-code")
    return arguments + extra


def export(name: str, conversion: Conversion) -> list[Check]:
    """Each stage's process has ended before the next starts, so that only one copy of the weights is in memory."""
    conversion.scratch.mkdir()
    logger.info("Converting %s (%s). This takes a few minutes, once.", name, " ".join(conversion.arguments))
    if conversion.adapter:
        _run(name, "merge", conversion)
        conversion = replace(conversion, source=conversion.merged, base=conversion.source)
    _run(name, "convert", conversion)
    graphs = (language_graph(conversion.output) or conversion.output / TEXT_GRAPH, conversion.output / _TOKENIZER)
    if missing := [file.name for graph in graphs for file in (graph, graph.with_suffix(".bin")) if not file.exists()]:
        raise SetupError(f"Converting {name} gave no {missing[0]}. --log_level DEBUG shows optimum's output.")
    checks = [_calibrate(name, conversion)] if conversion.calibrates else []
    _run(name, "reference", conversion)
    _run(name, "proof", conversion)
    checks += conversion.take("checks")
    judge(name, checks)
    return checks


def _calibrate(name: str, conversion: Conversion) -> Check:
    """The weights serve without it, so its failure does not cost the conversion."""
    try:
        _run(name, "calibrate", conversion)
    except SetupError as error:
        (conversion.scratch / "refusal").unlink(missing_ok=True)
        return Check(CALIBRATION, "not run", str(error).splitlines()[0].replace(f"Converting {name}", "it"))
    for file in conversion.calibrated.glob("*"):
        file.replace(conversion.output / file.name)
    check: Check = conversion.take(CALIBRATION)
    return check


def judge(name: str, checks: Sequence[Check]) -> None:
    if failed := [f'The check "{check.name}" failed: {check.detail}.' for check in checks if check.outcome == "failed"]:
        raise SetupError(
            f"{name} is not installed, because its conversion does not compute what it does. {' '.join(failed)}\n"
            "Try a wider --weight-format or another --task, or a ready model from https://huggingface.co/OpenVINO."
        )
    for check in checks:
        level = logging.INFO if check.outcome == "passed" else logging.WARNING
        logger.log(level, 'Check "%s" %s: %s', check.name, check.outcome, check.detail)


def environment_with(library: Path | None) -> dict[str, str]:
    """That of a process which imports transformers from `library`, or else the installed one."""
    path = os.pathsep.join(map(str, filter(None, (library, os.environ.get("PYTHONPATH")))))
    return os.environ | ({"PYTHONPATH": path} if library else {})


def _run(name: str, stage: str, conversion: Conversion) -> None:
    log = conversion.output.with_name("export.log")
    conversion.leave("conversion", conversion)
    described = conversion.scratch / "conversion"
    command = [sys.executable, "-P", "-m", "ovms_py.repository.export", str(os.getpid()), stage, str(described)]
    environment = environment_with(conversion.libraries.get(stage))
    environment |= {"TMPDIR": str(conversion.scratch), "PYTHONUNBUFFERED": "1", "PYTHONUTF8": "1"}
    with log.open("wb") as sink:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=sink, stderr=sink, env=environment)
    try:
        _show_progress(process, stage, conversion.scratch)
    finally:
        process.kill()
        process.wait()
    said = log.read_text(encoding="utf-8", errors="replace")
    logger.debug("The exporter said:\n%s", said)
    if (conversion.scratch / "refusal").exists():
        raise SetupError(conversion.take("refusal"))
    if process.returncode:
        raise explain_failure(name, process.returncode, said)


def _show_progress(process: subprocess.Popen[bytes], stage: str, scratch: Path) -> None:
    started, traced = time.monotonic(), False
    while True:
        try:
            process.wait(_PROGRESS_SECONDS)
            return
        except subprocess.TimeoutExpired:
            traced = traced or any(set(LANGUAGE_GRAPHS) & set(files) for _, _, files in os.walk(scratch))
            doing = _DOING.get(stage, "comparing the result with its source")
            doing = "compressing the weights" if traced and stage == "convert" else doing
            logger.info("Converting: %s (%.0f s)", doing, time.monotonic() - started)


def explain_failure(name: str, status: int, said: str) -> Exception:
    if "No space left on device" in said or "iostream error" in said:  # the second is how OpenVINO says it
        return OSError(errno.ENOSPC, "the conversion filled the disk")
    lines = [line for line in said.splitlines() if line.strip()] or [f"exit status {status}"]
    start = next((i for i in reversed(range(len(lines))) if lines[i].partition(":")[0].endswith("Error")), -1)
    if any("trust_remote_code=True" in line for line in lines[start:]):
        return SetupError(f"{name} runs code of its own to load. If you trust its authors, add --trust_remote_code.")
    if status < 0:
        return SetupError(
            f"Converting {name} was stopped by signal {-status}, which usually means too little memory.\n"
            "Free some, or choose a ready model from https://huggingface.co/OpenVINO."
        )
    return SetupError(f"Converting {name} failed: {lines[start][:400]}\n--log_level DEBUG shows optimum's output.")
