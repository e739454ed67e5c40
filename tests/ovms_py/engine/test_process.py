import asyncio

import psutil

from ovms_py.engine.process import ChildProcess, run_apart
from scripts.support.processes import is_running, wait_until


def spin():
    while True:
        pass


def delegate(_connection):
    run_apart(spin)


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
    wait_until(lambda: not is_running(helper.pid))
