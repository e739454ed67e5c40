import asyncio

import psutil
import pytest

from ovms_py.engine.process import ChildExited, ChildProcess, run_in_subprocess
from scripts.support.processes import is_running, wait_until


def spin():
    while True:
        pass


def delegate(_connection):
    run_in_subprocess(spin)


def echo(connection):
    while True:
        connection.send(connection.recv())


def test_a_message_that_cannot_be_written_ends_the_wait_for_its_answer():
    async def scenario():
        child = ChildProcess(echo)
        child.send("first")
        assert await child.receive() == "first"
        child.send(lambda: "cannot be pickled")
        with pytest.raises(ChildExited, match=r"could not be written .*lambda"):
            await asyncio.wait_for(child.receive(), 60)
        assert not is_running(child.pid)

    asyncio.run(scenario())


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
