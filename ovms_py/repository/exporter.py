"""Runs optimum-cli for as long as the pull that started it lives: `python -m ... PULL_PID ARGUMENTS`."""

import contextlib
import os
import runpy
import sys
import threading
import time

import psutil


def _exit_with(pid: int) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        pull = psutil.Process(pid)
        while pull.is_running() and pull.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.2)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_exit_with, args=(int(sys.argv.pop(1)),), daemon=True).start()
    runpy.run_module("optimum.commands.optimum_cli", run_name="__main__")
