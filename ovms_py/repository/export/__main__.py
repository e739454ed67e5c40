"""Runs one stage for as long as the pull that started it lives: `python -m ... PULL_PID STAGE CONVERSION_FILE`."""

import contextlib
import importlib
import os
import pickle
import sys
import threading
import time
from pathlib import Path

import psutil

from ovms_py.errors import SetupError


def _exit_with(pid: int) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        pull = psutil.Process(pid)
        while pull.is_running() and pull.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.2)
    os._exit(1)


if __name__ == "__main__":
    pull_pid, stage, described = sys.argv[1:]
    threading.Thread(target=_exit_with, args=(int(pull_pid),), daemon=True).start()
    conversion = pickle.loads(Path(described).read_bytes())
    if not conversion.trusts_code:
        # optimum-intel brings it, transformers imports it if it is there, and beside another build of torch that fails.
        sys.modules["torchvision"] = None  # type: ignore[assignment]
    try:
        importlib.import_module(f"{__package__}.{stage}").run(conversion)
    except SetupError as error:
        conversion.leave("refusal", str(error))
        raise
