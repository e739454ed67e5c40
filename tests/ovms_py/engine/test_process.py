import asyncio
from contextlib import suppress

import psutil

from ovms_py.engine.process import ChildProcess, run_apart
from tests.support.server import wait_until


def spin():
    while True:
        pass


def delegate(_connection):
    run_apart(spin)


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def test_work_run_apart_counts_as_progress_and_ends_with_its_parent():
    async def scenario():
        child = ChildProcess(delegate)
        try:
            process = psutil.Process(child.pid)
            wait_until(lambda: child.cpu_seconds() > sum(process.cpu_times()[:2]) + 1)
            return process.children()
        finally:
            await child.kill()

    [helper] = asyncio.run(scenario())
    wait_until(lambda: is_gone(helper))
