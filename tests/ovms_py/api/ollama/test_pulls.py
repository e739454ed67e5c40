import asyncio
import threading

from ovms_py.api.ollama.pulls import Pull
from ovms_py.progress import Phase, Progress, report


def test_a_download_that_stalls_shows_its_last_count_without_all_those_before():
    go_on = threading.Event()

    def download():
        for done in range(501):
            report(Progress(Phase.DOWNLOAD, "downloading", done, 1000))
        go_on.wait(10)
        report(Progress(Phase.DOWNLOAD, "downloading", 1000, 1000))

    async def counts():
        seen = []
        async for progress in Pull("m", download, threading.Semaphore()).steps():
            seen.append(progress.done)
            if progress.done == 500:
                go_on.set()
        return seen

    seen = asyncio.run(counts())
    assert seen[0] == 0 and seen[-2:] == [500, 1000] and len(seen) < 100
