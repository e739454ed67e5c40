"""The three engines, each behind the same call: run these requests at once, and time them."""

import itertools
import json
import math
import pickle
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, suppress
from pathlib import Path
from typing import Any, Protocol

import httpx
import psutil

from io_processing.conversation import Conversation, Message, Tool, ToolCall
from ovms_py.engine.protocol import Generate, Sampling
from ovms_py.processor import read_processor
from ovms_py.settings import ModelSettings
from scripts.speed.timings import Timing
from scripts.speed.workloads import Ask, Json, Load
from scripts.support.checkout import ROOT
from scripts.support.command import ScriptError
from scripts.support.launcher import MODEL, Server
from scripts.support.processes import is_running, wait_until

Launch = Callable[..., AbstractContextManager[Server]]  # `serve`, with its flags given
_Counts = tuple[int, int, int | None]  # tokens: of the prompt, of the reply, and from the cache

_POLL_SECONDS = 0.02  # each poll takes a little of the CPU from the start that is being timed


class Engine(Protocol):
    pid: int

    def run(self, asks: Sequence[Ask]) -> list[Timing]: ...

    def load(self, how: Load) -> float:
        """Loads the model anew, and gives the seconds that this took."""


class Prompts:
    """The token ids that ovms_py makes of a request. The other engines are given these."""

    def __init__(self, settings: ModelSettings) -> None:
        self.processor = read_processor(settings)

    def ids(self, ask: Ask) -> list[int]:
        tools = [Tool(**tool["function"]) for tool in ask.tools]
        return list(self.processor.render(Conversation([_message(turn) for turn in ask.messages], tools)).ids)

    def length(self, ask: Ask) -> int:
        return len(self.ids(ask))


def _message(turn: Json) -> Message:
    calls = [ToolCall(**call["function"], id=call["id"]) for call in turn.get("tool_calls", ())]
    return Message(turn["role"], turn["content"], tool_calls=calls, tool_call_id=turn.get("tool_call_id", ""))


class _Served:
    """An engine behind HTTP, which runs until it is closed."""

    def __init__(self, launch: Launch, route: str) -> None:
        self._launch, self._route, self._running = launch, route, ExitStack()
        self._start()

    def load(self, how: Load) -> float:
        assert how is Load.START
        children = psutil.Process(self.pid).children(recursive=True)
        self.close()
        wait_until(lambda: not any(is_running(child.pid) for child in children))
        return self._start()

    def close(self) -> None:
        self._running.close()

    def _start(self) -> float:
        started = time.perf_counter()
        self._server = self._running.enter_context(self._launch(seconds=math.inf, pause=_POLL_SECONDS))
        seconds = time.perf_counter() - started
        self.pid, self._client = self._server.process.pid, _Client(self._server.url + self._route, self._server.http)
        return seconds


class OvmsPy(_Served):
    """The whole way of a request: the chat route, the template, any grammar, the parser."""

    def __init__(self, launch: Launch, template: Path | None = None) -> None:
        """To be reloaded, it must serve metrics, and have a copy of its chat template that may be edited."""
        super().__init__(launch, "/v1/chat/completions")
        self._template = template

    def run(self, asks: Sequence[Ask]) -> list[Timing]:
        return self._client.run(asks, self._body, self._has_output, self._counts)

    def load(self, how: Load) -> float:
        if how is Load.START:
            return super().load(how)
        server, workers = self._server, self._server.workers()
        if how is Load.PRELOAD:
            self._post("/v1/unload")
            wait_until(lambda: not is_running(workers[-1]))
        else:
            assert self._template
            self._template.write_bytes(b"{# edited #}" + self._template.read_bytes())
        started = time.perf_counter()
        self._post("/api/generate" if how is Load.PRELOAD else "/v1/config/reload")
        if server.workers() == workers:
            raise ScriptError(f"The model was not loaded anew:\n{server.log[-2000:]}")
        wait_until(lambda: not is_running(workers[-1]) and not server.metric("ovms_prompts_to_warm"), 3600, 0.25)
        return time.perf_counter() - started

    def _post(self, route: str) -> None:
        if (response := self._server.http.post(route, json={"model": MODEL}, timeout=None)).is_error:
            raise ScriptError(f"{route} answered {response.status_code}: {response.text}")

    @staticmethod
    def _body(ask: Ask) -> Json:
        body = {"model": MODEL, "messages": ask.messages, "max_tokens": ask.max_tokens, "temperature": 0}
        body |= {"ignore_eos": ask.ignore_eos, "stream": True, "stream_options": {"include_usage": True}}
        return body | ask.fields | ({"tools": ask.tools} if ask.tools else {})

    @staticmethod
    def _has_output(event: Json) -> bool:
        return any(
            choice.get("finish_reason") or any(value for key, value in choice["delta"].items() if key != "role")
            for choice in event.get("choices", ())
        )

    @staticmethod
    def _counts(event: Json) -> _Counts:
        usage = event["usage"]
        return usage["prompt_tokens"], usage["completion_tokens"], usage["prompt_tokens_details"]["cached_tokens"]


class LlamaCpp(_Served):
    """Its lightest route, which takes token ids and parses nothing."""

    def __init__(self, launch: Launch, prompts: Prompts) -> None:
        super().__init__(launch, "/completion")
        self._prompts = prompts

    def run(self, asks: Sequence[Ask]) -> list[Timing]:
        return self._client.run(asks, self._body, lambda event: "content" in event, self._counts)

    def _body(self, ask: Ask) -> Json:
        body = {"prompt": self._prompts.ids(ask), "n_predict": ask.max_tokens, "ignore_eos": ask.ignore_eos}
        return body | {"temperature": 0, "top_k": 1, "stream": True, "cache_prompt": True, "id_slot": ask.conversation}

    @staticmethod
    def _counts(event: Json) -> _Counts:
        return event["tokens_evaluated"], event["tokens_predicted"], event["timings"].get("cache_n")


class Bare:
    """The near end of `bare.py`."""

    def __init__(self, settings: ModelSettings, prompts: Prompts) -> None:
        command = [sys.executable, "-m", "scripts.speed.bare"]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=ROOT)
        self.pid, self._prompts = self._process.pid, prompts
        self._send((settings, prompts.processor.context_length))

    def run(self, asks: Sequence[Ask]) -> list[Timing]:
        self._send([self._task(ask) for ask in asks])
        assert self._process.stdout
        for line in self._process.stdout:
            if line.startswith((b"[[", b"[]")):  # OpenVINO logs here too
                return [Timing(*timing) for timing in json.loads(line)]
        raise ScriptError("The bare pipeline stopped: see its message above.")

    def load(self, how: Load) -> float:
        raise ScriptError("The bare pipeline is no server, so its start is not timed: leave out --bare.")

    def close(self) -> None:
        self._process.kill()
        self._process.wait()

    def _task(self, ask: Ask) -> Generate:
        end_tokens = () if ask.ignore_eos else tuple(self._prompts.processor.output_format.end_tokens)
        sampling = Sampling(temperature=0, stop_token_ids=end_tokens)
        return Generate(self._prompts.ids(ask), ask.max_tokens, seed=0, sampling=sampling)

    def _send(self, message: object) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError):  # `run` says so
            pickle.dump(message, self._process.stdin)
            self._process.stdin.flush()


class _Client:
    """It shares the cores with the engine, so between a stream's first output and its end it parses nothing."""

    def __init__(self, url: str, http: httpx.Client) -> None:
        self._url, self._http = url, http

    def run(
        self,
        asks: Sequence[Ask],
        body_of: Callable[[Ask], Json],
        has_output: Callable[[Json], bool],
        counts: Callable[[Json], _Counts],
    ) -> list[Timing]:
        def time_one(ask: Ask, body: Json) -> Timing:
            time.sleep(ask.delay)
            started, event = time.perf_counter(), "{}"
            arrivals: list[float] = []
            for event in self._events(body):
                if arrivals or has_output(json.loads(event)):
                    arrivals.append(time.perf_counter() - started)
            last = time.perf_counter() - started
            closing: Any = json.loads(event)
            if not arrivals or "error" in closing:
                raise ScriptError(f"{self._url} broke off its reply: {event}")
            gap = max((later - earlier for earlier, later in itertools.pairwise(arrivals)), default=0)
            return Timing(arrivals[0], last, *counts(closing), gap)

        bodies = list(map(body_of, asks))
        with ThreadPoolExecutor(len(asks)) as clients:
            return list(clients.map(time_one, asks, bodies))

    def _events(self, body: Json) -> Iterator[str]:
        try:
            with self._http.stream("POST", self._url, json=body, timeout=3600) as response:
                if response.is_error:
                    raise ScriptError(f"{self._url} answered {response.status_code}: {response.read().decode()}")
                yield from (line[6:] for line in response.iter_lines() if line.startswith("data: {"))
        except httpx.TransportError as error:
            raise ScriptError(f"{self._url} failed: {error}") from error
