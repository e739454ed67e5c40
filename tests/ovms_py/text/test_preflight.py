import asyncio

import psutil
import pytest

from io_processing import Tool
from io_processing.formats import FAMILIES
from io_processing.grammar.demand import Demand, Markup
from ovms_py.errors import InvalidRequest, Overloaded, Unavailable
from ovms_py.text.grammar import preflight as module
from ovms_py.text.grammar.guide import checked
from ovms_py.text.grammar.preflight import Preflight
from scripts.support.processes import is_running


def says(text):
    return Demand(response_format={"type": "const_string", "value": text})


def matches(pattern):
    return Demand(response_format={"type": "regex", "pattern": pattern})


def run(model, scenario, **options):
    async def main():
        preflight = Preflight(model, **options)
        try:
            await scenario(preflight)
        finally:
            await preflight.aclose()
        assert preflight.pid is None

    asyncio.run(main())


def test_the_process_comes_and_goes_and_the_results_stay(small_model, monkeypatch):
    monkeypatch.setattr(module, "CACHE_BYTES", 8000)

    async def scenario(preflight):
        assert preflight.pid is None
        for text in "abcdef":
            await checked(preflight, says(text))
        pid = preflight.pid
        while is_running(pid):
            await asyncio.sleep(0.05)
        await checked(preflight, says("f"))
        assert preflight.pid is None
        await checked(preflight, says("a"))  # which the cache had no room to keep
        psutil.Process(preflight.pid).kill()
        assert "root ::=" in (await checked(preflight, says("g"))).text

    run(small_model, scenario, idle_seconds=0.5)


def test_cheap_schemas_pass_costly_ones_and_a_loose_tool_gets_through(small_model):
    async def scenario(preflight):
        finished = []

        async def ask(name, demand):
            try:
                return await checked(preflight, demand)
            finally:
                finished.append(name)

        demands = [("costly", matches(f".{{0,{1000 + extra}}}")) for extra in range(2)] + [("cheap", says("a"))]
        *costly, _ = await asyncio.gather(*(ask(*pair) for pair in demands), return_exceptions=True)
        assert finished == ["cheap", "costly", "costly"]
        assert all("#/pattern: it is too costly" in error.message for error in costly)

        # Each of these is affordable, but not all of them.
        properties = {f"p{index}": {"pattern": f"^[^{index}]{{0,90}}$"} for index in range(10)}
        tool = Tool("f", parameters={"properties": properties | {"n": {"maximum": 3}}})
        grammar = await checked(preflight, Demand(Markup([FAMILIES["devstral"].syntax]), [tool]))
        assert [fault.path[1] for fault in grammar.loosened] == list(properties)

    run(small_model, scenario, deadline=0.5)


def test_work_in_python_and_slow_steps_are_under_the_deadline_too(small_model):
    backtracks = {"enum": ["a" * 60 + "b"], "pattern": "^(a|aa)+$"}
    ambiguous = 'root ::= text "."\ntext ::= text text | [^.]'

    async def scenario(preflight):
        for format in ({"type": "json_schema", "json_schema": backtracks}, {"type": "grammar", "grammar": ambiguous}):
            with pytest.raises(InvalidRequest, match="too costly"):
                await checked(preflight, Demand(response_format=format))

    run(small_model, scenario, deadline=0.3)


def test_the_queue_has_a_bound_and_closing_ends_every_wait(small_model, monkeypatch):
    monkeypatch.setattr(module, "MAX_WAITING", 2)

    async def scenario(preflight):
        waits = [asyncio.create_task(checked(preflight, says(text))) for text in ("a", "b" * 1000, "c")]
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        await preflight.aclose()
        assert list(map(type, await asyncio.gather(*waits, return_exceptions=True))) == [
            Unavailable,
            Overloaded,
            Unavailable,
        ]

    run(small_model, scenario)


def test_a_process_that_stands_still_is_not_the_schemas_fault(small_model, monkeypatch):
    monkeypatch.setattr(module, "_STILL_SECONDS", 1)

    async def scenario(preflight):
        await checked(preflight, says("a"))
        psutil.Process(preflight.pid).suspend()
        with pytest.raises(Unavailable, match="no progress"):
            await checked(preflight, says("b"))
        assert "root ::=" in (await checked(preflight, says("b"))).text

    run(small_model, scenario)


def test_a_process_that_cannot_start_is_not_the_schemas_fault(tmp_path):
    async def scenario(preflight):
        with pytest.raises(Unavailable, match="could not start"):
            await checked(preflight, says("a"))

    run(tmp_path, scenario)
