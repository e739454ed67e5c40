"""The process of one stage, which `stages` starts with the arguments PULL_PID STAGE SCRATCH_FOLDER."""

import contextlib
import gc
import os
import pickle
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any, assert_never

import psutil

from ovms_py.errors import SetupError
from ovms_py.model_files.filesystem import SCAN_SECONDS, make_scratch_folder, retry
from ovms_py.repository.export.conversion import Conversion, Stage
from ovms_py.repository.export.stages import INPUT_FILE, RESULT_FILE


def _run(stage: Stage, conversion: Conversion) -> object:
    """Imports only this stage's module: the others may not work with its release of transformers."""
    result: object = None
    if stage not in (Stage.LIST_EXPORTERS, Stage.COMPARE) and not conversion.is_from_onnx:
        from ovms_py.repository.export.source.resaved import with_readable_source

        conversion = with_readable_source(conversion)
    match stage:
        case Stage.LIST_EXPORTERS:
            from ovms_py.repository.export.convert import list_exporters

            result = list_exporters()
        case Stage.MERGE:
            from ovms_py.repository.export.merge import merge

            merge(conversion)
        case _ if conversion.kind.is_speech:
            result = _run_for_speech(stage, conversion)
        case Stage.CONVERT:
            from ovms_py.repository.export.convert import convert

            convert(conversion)
        case Stage.CALIBRATE:
            from ovms_py.repository.export.gptq import calibrate

            result = calibrate(conversion)
        case Stage.REFERENCE:
            from ovms_py.repository.export.checks.reference import save_reference

            save_reference(conversion)
        case Stage.COMPARE:
            from ovms_py.repository.export.checks.compare import compare

            result = compare(conversion)
        case _:
            assert_never(stage)
    return result


def _run_for_speech(stage: Stage, conversion: Conversion) -> object:
    if stage is Stage.COMPARE:
        from ovms_py.repository.export.speech.compare import compare

        return compare(conversion)
    if conversion.is_from_onnx:
        from ovms_py.repository.export.speech.kokoro_onnx import convert, save_reference
    elif stage is Stage.CONVERT:
        from ovms_py.repository.export.speech.convert import convert
    else:
        from ovms_py.repository.export.speech.reference import save_reference
    (convert if stage is Stage.CONVERT else save_reference)(conversion)
    return None


def _exit_with(pull_pid: int) -> None:
    """A pull that is killed cannot stop its stage, so the stage watches the pull."""
    with contextlib.suppress(psutil.NoSuchProcess):
        pull = psutil.Process(pull_pid)
        while pull.is_running() and pull.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.2)
    os._exit(1)


def _adapt_file_operations() -> None:
    """optimum converts in a temporary folder, and then renames each file out of it.

    On Windows the files would keep that folder's private ACL, and a virus scanner at one would fail the conversion.
    """
    rename = os.rename

    def mkdtemp(suffix: str | None = None, prefix: str | None = None, dir: str | None = None) -> str:
        return str(make_scratch_folder(Path(dir or tempfile.gettempdir()).absolute(), prefix or ""))

    def patient_rename(*paths: Any, **options: Any) -> None:
        retry(lambda: rename(*paths, **options), SCAN_SECONDS)

    tempfile.mkdtemp, os.rename = mkdtemp, patient_rename  # type: ignore[assignment]


def _main(pull_pid: int, stage: Stage, scratch: Path) -> None:
    gc.set_threshold(50_000)  # by default, collecting takes a third of the time that importing PyTorch does
    threading.Thread(target=_exit_with, args=(pull_pid,), daemon=True).start()
    _adapt_file_operations()
    conversion = pickle.loads((scratch / INPUT_FILE).read_bytes())  # None for LIST_EXPORTERS
    if not (conversion and conversion.trusts_code):
        # transformers imports torchvision if it is installed, which fails if it was built for another torch.
        sys.modules["torchvision"] = None  # type: ignore[assignment]
    try:
        (scratch / RESULT_FILE).write_bytes(pickle.dumps(_run(stage, conversion)))
    except SetupError as refusal:
        (scratch / RESULT_FILE).write_bytes(pickle.dumps(SetupError(str(refusal))))
        raise
    gc.freeze()  # or the exit would walk every object several times


if __name__ == "__main__":
    _main(int(sys.argv[1]), Stage(sys.argv[2]), Path(sys.argv[3]))
