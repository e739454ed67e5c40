"""Which models are in memory, and when. The workers are stand-ins: tests/end_to_end/test_operator.py has real ones."""

import asyncio
import math
import random
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from ovms_py.engine.protocol import Limits
from ovms_py.engine.scheduler import Scheduler
from ovms_py.errors import NotFound, SetupError, Unavailable
from ovms_py.kinds import TEXT
from ovms_py.memory import GIGABYTE, Memory
from ovms_py.model_files.folder import ModelFolder
from ovms_py.serving import budget
from ovms_py.serving import model as model_module
from ovms_py.serving.model import FilesChanged, Model
from ovms_py.serving.registry import Registry
from ovms_py.serving.states import TRANSITIONS, Backoff, Event, State
from ovms_py.settings import Catalog, ModelSettings, ServerSettings

PROCESSOR = SimpleNamespace(builders={}, output_format=None, context_length=4096, takes_images=False, infill=None)


class Machine:
    """Its models take a few turns of the event loop to load and to close."""

    def __init__(self):
        self.in_memory, self.loads, self.broken, self.most = [], [], set(), 0
        self.catalog, self.limits = Catalog(()), Limits("CPU", "batching", cache_tokens=1088)
        self.may_finish_loading, self.may_die = asyncio.Event(), asyncio.Event()
        self.may_finish_loading.set()
        self.may_die.set()

    def list(self, **folders):
        self.catalog = Catalog([ModelSettings(name, Path("/absent", folder)) for name, folder in folders.items()])

    async def serve(self, *names, **settings):
        if names:
            self.list(**{name: name for name in names})
        registry = Registry(ServerSettings(**settings), lambda: self.catalog, {TEXT: self.model})
        await registry.reload()
        return registry

    def model(self, version, server):
        folder = version.settings.path.name

        async def start(memory):
            self.loads.append(folder)
            if folder in self.broken:
                raise SetupError("it is broken")
            self.in_memory.append(folder)
            self.most = max(self.most, len(self.in_memory))
            try:
                await self.may_finish_loading.wait()
                await turns(3)
            except asyncio.CancelledError:
                await aclose()
                raise

        async def aclose():
            await self.may_die.wait()
            await turns(3)
            self.in_memory.remove(folder)

        scheduler = Scheduler(self.limits, 1, print)
        engine = SimpleNamespace(fault=None, pid=None, scheduler=scheduler, stop_if_using=lambda files: turns(0))
        engine.crashed = asyncio.Future()
        model = Model(version, server)
        model.folder, model.engine, model.start, model.aclose = folder, engine, start, aclose
        return model


@pytest.fixture
def machine(monkeypatch):
    machine = Machine()
    monkeypatch.setattr(model_module, "read_processor", lambda settings, folder: PROCESSOR)
    return machine


def run(scenario):
    asyncio.run(asyncio.wait_for(scenario(), 120))


async def turns(count):
    for _ in range(count):
        await asyncio.sleep(0)


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


async def ask(registry, name, **options):
    async with registry.use(name, Model, **options) as model:
        return model.folder


def test_every_state_is_reached_and_leads_back_to_ready():
    def reached_from(state):
        seen = {state}
        while new := {after for each in seen for after in TRANSITIONS[each].values()} - seen:
            seen |= new
        return seen

    open_states = set(State) - {State.CLOSED}
    assert all(reached_from(state) == open_states for state in open_states)
    for state in filter(lambda state: state.is_loading, State):
        assert TRANSITIONS[state].keys() >= {Event.LOADED, Event.LOAD_FAILED, Event.CHANGE_FAILED}
        assert TRANSITIONS[state].keys().isdisjoint({Event.LOAD, Event.UNLOAD})


def test_a_worker_that_keeps_dying_comes_back_after_longer_pauses(machine, monkeypatch, caplog):
    monkeypatch.setattr(Backoff, "AFTER_A_CRASH", (0.001, 0.004))

    @run
    async def scenario():
        registry = await machine.serve("a")
        slot = registry.slots["a"]
        for crashes in range(1, 5):
            slot.model.engine.crashed.set_result(None)
            await until(lambda: (slot.restarts, slot.state) == (crashes, State.READY))  # noqa: B023
        await until(lambda: machine.in_memory == ["a"])
        assert [record.args[-1] for record in caplog.records if "is down" in record.msg] == [0.001, 0.002, 0.004, 0.004]


def test_the_longest_idle_model_makes_room(machine):
    @run
    async def scenario():
        registry = await machine.serve(*"abc", load_on_demand=True, max_loaded_models=2)
        for name in "abac":
            await ask(registry, name, keep_alive=math.inf)
        assert (machine.in_memory, machine.loads) == (["a", "c"], ["a", "b", "c"])
        async with registry.use("a", Model):
            await ask(registry, "c")
            await asyncio.create_task(ask(registry, "b"))
            assert machine.in_memory == ["a", "b"]


@pytest.fixture
def ten_gigabytes(machine, monkeypatch):
    """Each model's name starts with the size of its weights in GB. Other programs hold `machine.taken`."""

    def host_memory():
        on_host = [] if machine.limits.gpu_bytes else machine.in_memory
        return Memory(10 * GIGABYTE, (10 - machine.taken - sum(int(name[0]) for name in on_host)) * GIGABYTE)

    machine.taken = 0
    monkeypatch.setattr(ModelFolder, "weights_bytes", property(lambda folder: int(folder.path.name[0]) * GIGABYTE))
    monkeypatch.setattr(budget, "host_memory", host_memory)
    return {"load_on_demand": True, "repository": Path("/absent")}


@pytest.mark.parametrize(
    ("limits", "taken", "asked", "left"),
    [
        ({}, 0, "4a 1b 3c", "4a 1b 3c"),
        ({}, 0, "4a 1b 3c 4a 2d", "3c 4a 2d"),
        ({}, 0, "4a 1b 9c", "9c"),
        ({"cache_bytes": 3 * GIGABYTE}, 0, "4a 3c", "3c"),
        ({}, 4, "4a 3c", "3c"),
        ({"gpu_bytes": 6 * GIGABYTE}, 0, "4a 1b 3c", "1b 3c"),
        ({"gpu_bytes": 24 * GIGABYTE}, 0, "9a 9b", "9a 9b"),
    ],
    ids=["all fit", "the longest idle", "several", "a cache counts", "other programs", "a small GPU", "a large GPU"],
)
def test_under_serve_idle_models_make_room_in_memory(machine, ten_gigabytes, limits, taken, asked, left):
    machine.limits = replace(machine.limits, **limits)

    @run
    async def scenario():
        registry = await machine.serve(*set(asked.split()), **ten_gigabytes)
        for name in asked.split():
            await ask(registry, name)
            machine.taken = taken
        assert set(machine.in_memory) == set(left.split())


def test_under_serve_models_that_are_asked_for_together_take_turns(machine, ten_gigabytes):
    @run
    async def scenario():
        registry = await machine.serve("6a", "6b", "6c", **ten_gigabytes)
        assert await asyncio.gather(*(ask(registry, name) for name in registry.names())) == ["6a", "6b", "6c"]
        assert machine.most == 1


def test_steady_traffic_does_not_keep_another_model_out(machine):
    @run
    async def scenario():
        registry = await machine.serve(*"ab", load_on_demand=True, max_loaded_models=1)
        async with registry.use("a", Model):
            newcomer = asyncio.create_task(ask(registry, "b"))
            await until(lambda: len(registry.running()) == 2)
            assert [(it.state, it.waiting) for it in registry.running()] == [("ready", 0), ("loading", 1)]
            later = asyncio.create_task(ask(registry, "a"))
            await turns(20)
            assert not later.done()
        assert (await newcomer, await later, machine.loads) == ("b", "a", ["a", "b", "a"])


@pytest.mark.parametrize("places", [1, 2])
def test_random_traffic_is_all_answered_within_the_limit(machine, places):
    draw = random.Random(places)

    async def client(registry):
        for _ in range(25):
            name = draw.choice("abcd")
            async with registry.use(name, Model, keep_alive=draw.choice([None, None, 0, math.inf])):
                for _ in range(draw.randrange(1, 9)):
                    assert name in machine.in_memory
                    await turns(1)
            match draw.randrange(6):
                case 0:
                    await registry.unload(draw.choice("abcd"))
                case 1:
                    impatient = asyncio.create_task(ask(registry, draw.choice("abcd")))
                    await asyncio.sleep(draw.random() / 500)
                    impatient.cancel()
                case 2:
                    await registry.reload(is_forced=False)

    @run
    async def scenario():
        registry = await machine.serve(*"abcd", load_on_demand=True, max_loaded_models=places)
        await asyncio.gather(*(client(registry) for _ in range(6)))
        assert machine.most == places


def test_a_broken_model_sends_no_other_away_unasked(machine, monkeypatch):
    monkeypatch.setattr(Backoff, "AFTER_A_FAILED_LOAD", (0.001, 0.001))

    @run
    async def scenario():
        registry = await machine.serve(*"ab", load_on_demand=True, max_loaded_models=1)
        machine.broken.add("b")
        with pytest.raises(Unavailable, match="it is broken"):
            await ask(registry, "b")
        async with registry.use("a", Model):
            await until(lambda: registry.statuses()["b"].state == "available")
        await registry.reload()
        assert machine.in_memory == ["a"]


def test_an_unloaded_model_finishes_its_requests_and_stays_away_until_the_next(machine):
    @run
    async def scenario():
        registry = await machine.serve("a")
        async with registry.use("a", Model):
            assert not await registry.unload("a")
            await ask(registry, "a", keep_alive=math.inf)
            assert machine.in_memory == ["a"]
        await until(lambda: not machine.in_memory)
        await registry.reload()
        assert (registry.running(), registry.is_ready, await registry.unload("a")) == ([], True, True)
        await ask(registry, "a")
        assert [it.unloads_at for it in registry.running()] == [None]


def test_a_clients_keep_alive_lasts_until_the_model_is_unloaded(machine):
    @run
    async def scenario():
        registry = await machine.serve("a", idle_unload_seconds=10_000)
        for keep_alive, hours in ((None, 2.8), (36_000, 10), (None, 10), (math.inf, None)):
            await ask(registry, "a", keep_alive=keep_alive)
            [unloads_at] = (it.unloads_at for it in registry.running())
            assert (unloads_at and round((unloads_at - time.time()) / 3600, 1)) == hours
        await ask(registry, "a", keep_alive=0)
        await until(lambda: not machine.in_memory)
        await ask(registry, "a")
        assert registry.running()[0].unloads_at > time.time()


def test_aliases_come_and_go_without_a_load(machine):
    @run
    async def scenario():
        registry = await machine.serve(*"ab")
        for folder in "ab":
            machine.list(app=folder, a="a", b="b")
            await registry.reload()
            assert await ask(registry, "app") == await ask(registry, "app:latest") == folder
            assert {it.name: it.aliases for it in registry.running()} == {"a": [], "b": [], folder: ["app"]}
        assert (registry.names(), machine.loads) == (["app", "a", "b"], ["a", "b"])

        machine.list(app="b")
        await registry.reload()
        assert await ask(registry, "app") == "b"
        await until(lambda: machine.in_memory == ["b"])
        with pytest.raises(NotFound):
            await ask(registry, "b")


def test_other_settings_are_another_model(machine):
    @run
    async def scenario():
        machine.list(a="a", b="a")
        machine.catalog.models[1] = replace(machine.catalog.models[1], max_context=9)
        assert len((await machine.serve()).running()) == 2


def test_a_change_that_failed_is_tried_again_though_no_file_changes(machine, monkeypatch):
    pauses = iter([0, 10_000, 0])
    monkeypatch.setattr(Backoff, "next_pause", lambda self, state: next(pauses))

    @run
    async def scenario():
        registry = await machine.serve("a")
        machine.list(a="b")
        machine.broken.add("b")
        for _ in range(4):
            await registry.reload(is_forced=False)
        assert (machine.loads, await ask(registry, "a")) == (["a", "b", "b"], "a")


def test_a_poll_does_no_more_than_look_until_something_changes(machine, tmp_path, monkeypatch):
    @run
    async def scenario():
        looks, reloads, reload = [], [], Registry.reload
        machine.catalog = Catalog([ModelSettings("a", tmp_path)])
        registry = Registry(
            ServerSettings(poll_seconds=0.001), lambda: looks.append(0) or machine.catalog, {TEXT: machine.model}
        )
        await registry.reload()
        monkeypatch.setattr(registry, "reload", lambda **how: reloads.append(0) or reload(registry, **how))
        watching = asyncio.create_task(registry.watch())
        await until(lambda: len(looks) > 20)
        assert len(reloads) == 1
        (tmp_path / "chat_template.jinja").touch()
        await until(lambda: len(machine.loads) == 2)
        machine.catalog = Catalog(())
        await until(lambda: not machine.in_memory)
        watching.cancel()


def test_a_model_waits_for_the_place_of_one_that_is_removed_in_use(machine):
    @run
    async def scenario():
        registry = await machine.serve(*"ab", load_on_demand=True, max_loaded_models=1)
        async with registry.use("a", Model):
            newcomer = asyncio.create_task(ask(registry, "b"))
            await until(lambda: len(registry.running()) == 2)
            machine.list(b="b")
            await registry.reload()  # which waits for neither
        assert (await newcomer, machine.in_memory) == ("b", ["b"])


def test_a_model_waits_for_the_place_of_one_that_is_removed_while_loading(machine):
    @run
    async def scenario():
        registry = await machine.serve(*"ab", load_on_demand=True, max_loaded_models=1)
        machine.may_finish_loading.clear()
        machine.may_die.clear()
        impatient = asyncio.create_task(ask(registry, "a"))
        await until(lambda: machine.in_memory)
        impatient.cancel()
        machine.list(b="b")
        await registry.reload()
        newcomer = asyncio.create_task(ask(registry, "b"))
        await turns(50)
        machine.may_finish_loading.set()
        machine.may_die.set()
        assert (await newcomer, machine.most) == ("b", 1)


def test_a_model_that_is_reloaded_and_removed_in_use_leaves_no_worker(machine):
    @run
    async def scenario():
        registry = await machine.serve("a")
        async with registry.use("a", Model):
            for folders in ({"a": "b"}, {}):
                machine.list(**folders)
                await registry.reload()
            await turns(20)
            assert machine.in_memory == ["a", "b"]
        await until(lambda: not machine.in_memory)


def test_after_a_failed_change_an_unloaded_model_comes_back_as_it_was(machine, tmp_path):
    for name in ("good", "bad"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text("{}")

    @run
    async def scenario():
        machine.list(a=tmp_path / "good")
        registry = await machine.serve()
        machine.list(a=tmp_path / "bad")
        machine.broken.add("bad")
        await registry.reload()
        await registry.unload("a")
        assert (await ask(registry, "a"), machine.loads) == ("good", ["good", "bad", "good"])


def test_any_change_of_the_catalog_gives_a_failed_model_another_try(machine):
    @run
    async def scenario():
        machine.broken.add("b")
        registry = await machine.serve(*"ab")
        machine.broken.clear()
        machine.list(b="b")
        await registry.reload(is_forced=False)
        assert registry.statuses()["b"].state == "available"


def test_requests_that_find_the_files_changed_share_one_reload(machine):
    async def find_changed(registry):
        with pytest.raises(Unavailable, match="has been reloaded"):
            async with registry.use("a", Model):
                raise FilesChanged("changed")

    @run
    async def scenario():
        registry = await machine.serve("a")
        machine.may_finish_loading.clear()
        first = asyncio.create_task(find_changed(registry))
        await until(lambda: len(machine.loads) == 2)
        second = asyncio.create_task(find_changed(registry))
        await asyncio.sleep(0.05)
        machine.may_finish_loading.set()
        await asyncio.gather(first, second)
        assert len(machine.loads) == 2


def test_the_context_is_the_least_of_the_known_limits(machine):
    @run
    async def scenario():
        machine.list(a="a", npu="npu")
        machine.catalog.models[1] = replace(
            machine.catalog.models[1], device="NPU", plugin_config={"MAX_PROMPT_LEN": 2048}
        )
        registry = await machine.serve(load_on_demand=True)
        assert [(await registry.describe(name)).context_length for name in ("a", "npu")] == [4096, 2048]
        await ask(registry, "a")
        await registry.unload("a")
        assert ((await registry.describe("a")).context_length, machine.loads) == (1024, ["a"])


def test_nothing_loads_once_the_server_is_closing(machine):
    @run
    async def scenario():
        registry = await machine.serve("a")
        await registry.aclose()
        with pytest.raises(Unavailable, match="shutting down"):
            await ask(registry, "a")
        assert (machine.in_memory, machine.loads) == ([], ["a"])


def test_files_that_a_pull_swaps_in_load_with_their_own_settings_whenever_the_poll_comes(machine, tmp_path):
    def put(parser):
        (folder / "config.json").write_text(parser)
        machine.catalog = Catalog([ModelSettings("a", folder, tool_parser=parser)])

    async def parser_in_use(registry):
        async with registry.use("a", Model) as model:
            return model.settings.tool_parser

    (folder := tmp_path / "a").mkdir()
    put("old")

    @run
    async def scenario():
        registry = await machine.serve()
        (request := tmp_path / ".a.release").touch()
        await registry.reload(is_forced=False)
        await until(lambda: not machine.in_memory)
        waiting = asyncio.create_task(parser_in_use(registry))
        put("newer")
        await registry.reload(is_forced=False)
        request.unlink()
        assert await waiting == "newer"
