"""Runs one stage for as long as the pull that started it lives: `python -m ... PULL_PID STAGE CONVERSION`."""

import contextlib
import importlib
import os
import sys
import threading
import time

import psutil

from ovms_py.repository.export.conversion import Conversion


def _exit_with(pid: int) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        pull = psutil.Process(pid)
        while pull.is_running() and pull.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.2)
    os._exit(1)


if __name__ == "__main__":
    pull_pid, stage, conversion = sys.argv[1:]
    threading.Thread(target=_exit_with, args=(int(pull_pid),), daemon=True).start()
    importlib.import_module(f"{__package__}.{stage}").run(Conversion.from_json(conversion))
