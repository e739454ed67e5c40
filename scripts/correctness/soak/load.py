"""Many clients on one server, whose worker is killed and whose model is swapped while they ask."""

import argparse
import asyncio
import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path

import httpx
import psutil

from scripts.correctness import vision
from scripts.correctness.soak.questions import CALLS, SEEING, TEXTS, Interrupted, Questions
from scripts.correctness.soak.stalls import stall
from scripts.correctness.vision_cases import cases
from scripts.support import playback
from scripts.support.launcher import MODEL, Server, serve
from scripts.support.tested_models import COMMAND, EXACT, REPOSITORY
from scripts.support.vision_miniatures import MINIATURES

HANG_SECONDS = 120
ALLOWED_GROWTH = 1.1
_MINIATURE = "gemma3"
_FAULTS = ("wrong", "lost", "hung")


class Load:
    def __init__(self, server: Server, questions: Questions, folder: Path, options: argparse.Namespace) -> None:
        self.outcomes = Counter(dict.fromkeys(_FAULTS, 0))
        self.samples: dict[str, list[float]] = {}  # once the upsets are over
        self._server, self._questions, self._folder, self._options = server, questions, folder, options
        self._deadline = time.monotonic() + options.seconds
        self._last_kill = -float("inf")
        self._is_upsetting = asyncio.Lock()
        self._copies = cycle(("second", "first"))
        count = 2 * options.kills
        places = (options.requests * (number + 1) // (2 * count + 2) for number in range(count))
        self._upsets = dict(zip(places, cycle((self._kill, self._swap))))

    async def run(self) -> None:
        numbers = iter(range(self._options.requests))
        clients = asyncio.gather(*(self._client(numbers) for _ in range(self._options.clients)))
        while not clients.done():
            await stall(self._server, self.outcomes)
        await clients

    async def _client(self, numbers: Iterator[int]) -> None:
        async with httpx.AsyncClient(base_url=self._server.url, trust_env=False, timeout=None) as http:
            for number in numbers:
                if time.monotonic() > self._deadline:
                    return
                if number in self._upsets:
                    async with self._is_upsetting:
                        await self._upsets[number](http)
                self._sample(number)
                try:
                    await asyncio.wait_for(self._ask_until_answered(http, number), HANG_SECONDS)
                    self.outcomes["right"] += 1
                except (TimeoutError, AssertionError, httpx.HTTPError, LookupError, ValueError) as fault:
                    is_lost = isinstance(fault, httpx.HTTPError)
                    self.outcomes["hung" if isinstance(fault, TimeoutError) else "lost" if is_lost else "wrong"] += 1
                    print(f"request {number}: {fault!r}", file=sys.stderr)

    async def _kill(self, http: httpx.AsyncClient) -> None:
        psutil.Process(self._server.workers()[-1]).kill()
        self._last_kill = time.monotonic()
        self.outcomes["worker kills"] += 1
        await asyncio.sleep(1)
        while not (await http.get("/v2/health/ready")).is_success:
            await asyncio.sleep(1)

    async def _swap(self, http: httpx.AsyncClient) -> None:
        _configure(self._folder, next(self._copies))
        (await http.post("/v1/config/reload")).raise_for_status()
        self.outcomes["model swaps"] += 1

    def _sample(self, number: int) -> None:
        if number % max(1, self._options.requests // 20):
            return
        print(f"{number} of {self._options.requests}", file=sys.stderr)
        if number >= 0.6 * self._options.requests and not self._is_upsetting.locked():
            workers = {"worker": self._server.workers()[-1], "vision worker": self._server.workers(SEEING)[-1]}
            for name, pid in ({"server": self._server.process.pid} | workers).items():
                process = psutil.Process(pid)
                self.samples.setdefault(f"{name}'s memory, MB", []).append(process.memory_info().rss / 2**20)
                descriptors = process.num_fds() - len(process.net_connections())
                self.samples.setdefault(f"{name}'s descriptors other than connections", []).append(descriptors)

    async def _ask_until_answered(self, http: httpx.AsyncClient, number: int) -> None:
        while True:
            try:
                return await self._questions.ask(http, random.Random(number))
            except Interrupted:
                assert time.monotonic() - self._last_kill < HANG_SECONDS, "the worker went down by itself"
                self.outcomes["told to retry"] += 1
                await asyncio.sleep(1)


def check(options: argparse.Namespace) -> bool:
    # A short context gives a cache too small for all the clients at once.
    model = playback.build(TEXTS | CALLS, "devstral", context=2048)
    seeing, seen = vision.prepared(_MINIATURE, REPOSITORY / ".soak")
    pictures = {name: case for name, case in cases(MINIATURES[_MINIATURE].sizes).items() if case.images}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for copy in ("first", "second"):
            _install(model.folder, folder / copy, "--tool_parser", "devstral", "--reasoning_parser", "none")
        _install(seeing, folder / SEEING, "--plugin_config", json.dumps(EXACT))
        _configure(folder, "first")
        with serve("--config_path", folder) as server:
            load, started = Load(server, Questions(model, pictures, seen), folder, options), time.monotonic()
            asyncio.run(load.run())
            loads, left = len(server.workers()) - 1, len(psutil.Process(server.process.pid).net_connections()) - 1
    outcomes = load.outcomes
    print(f"{time.monotonic() - started:.0f} s, {loads} new workers, {left} connections left, {dict(outcomes)}")
    passed = outcomes["right"] == options.requests and not any(outcomes[fault] for fault in _FAULTS)
    for name, samples in load.samples.items():
        print(f"{name}, over the last 40% of requests: {' '.join(f'{sample:.0f}' for sample in samples)}")
        passed &= samples[-1] <= ALLOWED_GROWTH * samples[0]
    return passed and loads == outcomes["worker kills"] + outcomes["model swaps"]


def _install(source: Path, copy: Path, *flags: str) -> None:
    shutil.copytree(source, copy, ignore=shutil.ignore_patterns(".*"))
    subprocess.run([*COMMAND, "--configure", "--model_path", str(copy), *flags], check=True, stdout=subprocess.DEVNULL)


def _configure(folder: Path, copy: str) -> None:
    models = [{"config": {"name": name, "base_path": path}} for name, path in ((MODEL, copy), (SEEING, SEEING))]
    (folder / "next.json").write_text(json.dumps({"model_config_list": models}), encoding="utf-8")
    (folder / "next.json").replace(folder / "config.json")
