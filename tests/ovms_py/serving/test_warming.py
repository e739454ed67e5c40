"""What is warmed, and when. The workers are stand-ins: tests/end_to_end/test_warm_prompts.py has a real one."""

import asyncio
from pathlib import Path
from types import SimpleNamespace

import pytest

from io_processing.conversation import Conversation, Message
from ovms_py.engine.protocol import Generate, Limits, Start, Tokens
from ovms_py.engine.scheduler import Scheduler
from ovms_py.errors import SetupError, Unavailable
from ovms_py.kinds import TEXT
from ovms_py.serving import model as model_module
from ovms_py.serving import states, warming
from ovms_py.serving.model import Model
from ovms_py.serving.registry import Registry
from ovms_py.settings import Catalog, ModelSettings, ServerSettings
from ovms_py.text import preamble
from ovms_py.text.request import Request

PROCESSOR = SimpleNamespace(builders={}, output_format=None, context_length=4096, takes_images=False, infill=None)


def known(system):
    return preamble.remembered(Request(Conversation([Message("system", system), Message("user", "Private")])))


class Machine:
    """A token is a character, and a worker dies of a prompt that begins with an exclamation mark."""

    def __init__(self):
        self.read, self.names, self.backend, self.answers = [], ["a", "b"], "batching", True

    async def serve(self, *named, **settings):
        def catalog():
            return Catalog([ModelSettings(name, Path("/absent", name)) for name in self.names])

        self.registry = Registry(ServerSettings(**settings), catalog, {TEXT: lambda *it: Stand(self, *it)}, named)
        await self.registry.reload()

    async def ask(self, *systems):
        async with self.registry.use("a", Model) as model:
            for system in systems:
                model.on_prompt(known(system))

    async def load_again(self):
        await self.registry.unload("a")
        self.read.clear()
        await self.ask()

    async def settle(self):
        while (slot := self.registry.slots["a"]).warmer.pending or slot.state.is_down:
            await asyncio.sleep(0.001)


class Stand(Model):
    def __init__(self, machine, version, server):
        super().__init__(version, server)
        self._machine = machine
        self.engine.scheduler = Scheduler(Limits("CPU", machine.backend, cache_tokens=1024), 0, self._run)

    @property
    def can_warm(self):
        return self._machine.backend == "batching"

    async def start(self, memory):
        self.engine.fault = None

    async def aclose(self):
        pass

    def warm(self, prompt):
        async def plan(request):
            return Generate(
                list("".join(it.content for it in request.prompt.messages).encode()), 1, 0, request.sampling
            )

        return preamble.read(prompt.content, plan, self.engine, self.version.folder)

    def _run(self, message):
        if not isinstance(message, Start):
            return
        self._machine.read.append(text := bytes(message.task.prompt).decode())
        earlier = max((len(each) for each in self._machine.read[:-1] if text.startswith(each)), default=0)
        if text.startswith("!"):
            self.engine.fault = "it died"
            self.engine.scheduler.fail_all(Unavailable("It died."))
            self.engine.crashed.set_result(None)
        elif self._machine.answers:
            output = Tokens([0], finish="length", cached=earlier)
            asyncio.get_running_loop().call_soon(self.engine.scheduler.receive, message.job, output)


@pytest.fixture
def run(monkeypatch):
    monkeypatch.setattr(model_module, "read_processor", lambda settings, folder: PROCESSOR)
    monkeypatch.setattr(warming, "_QUIET_SECONDS", 0.001)
    monkeypatch.setattr(states.Backoff, "AFTER_A_CRASH", (0.001, 0.001))
    return lambda scenario: asyncio.run(asyncio.wait_for(scenario(Machine()), 60))


def test_named_prompts_come_first_and_then_the_sixteen_most_recent(run):
    async def scenario(machine):
        await machine.serve(("a:latest", known("named")))
        await machine.ask(*map(str, range(20)), "4", "x" * 2**22)
        await machine.load_again()
        await machine.settle()
        assert machine.read == ["named", "4", *map(str, range(19, 4, -1))]

    run(scenario)


def test_warming_waits_for_any_models_request_and_leaves_out_what_a_request_has_read(run):
    async def scenario(machine):
        await machine.serve()
        await machine.ask("one", "two")
        async with machine.registry.use("b", Model):
            await machine.load_again()
            await machine.ask("two")
            await asyncio.sleep(0.02)
            assert not machine.read
        await machine.settle()
        assert machine.read == ["one"]

    run(scenario)


def test_warming_stops_at_half_of_the_cache_and_never_overfills_it(run):
    async def scenario(machine):
        await machine.serve()
        await machine.ask("d" * 40, "c" * 300, "b" * 800, "a" * 300)
        await machine.load_again()
        await machine.settle()
        assert {text[0]: len(text) for text in machine.read} == {"a": 300, "c": 300}
        assert len(machine.read[0]) == 32  # until its speed is known

    run(scenario)


def test_a_model_that_is_warming_unloads_when_idle_and_its_removal_forgets_all(run):
    async def scenario(machine):
        await machine.serve()
        await machine.ask("one")
        machine.answers = False
        await machine.load_again()
        while not machine.read:
            await asyncio.sleep(0.001)
        assert await machine.registry.unload("a")
        for machine.names in (["b"], ["a", "b"]):
            await machine.registry.reload()
        assert not machine.registry.slots["a"].warmer.pending

    run(scenario)


def test_a_prompt_that_killed_a_worker_is_not_given_to_the_next(run):
    async def scenario(machine):
        await machine.serve(("a", known("!")), ("a", known("harmless")))
        await machine.settle()
        assert machine.read == ["!", "harmless"]

    run(scenario)


def test_an_operator_is_told_of_prompts_that_cannot_be_warmed(run, caplog):
    async def scenario(machine):
        with pytest.raises(SetupError, match="Served here: a, b"):
            await machine.serve(("c", known("one")))
        machine.backend = "stateful"
        await machine.serve(("c", known("one")), ("a", known("two")), config_path=Path("config.json"))
        assert not machine.registry.slots["a"].warmer.pending

    run(scenario)
    assert "'c' does not exist" in caplog.text and "a has no prefix cache" in caplog.text
