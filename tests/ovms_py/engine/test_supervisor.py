import asyncio
import json

from ovms_py.engine.protocol import Generate, Sampling
from ovms_py.engine.scheduler import Job
from ovms_py.kinds import TEXT
from ovms_py.serving.model import Model
from ovms_py.serving.registry import Registry
from ovms_py.settings import Catalog, ModelSettings, ServerSettings
from scripts.support import playback

# Past the pre-flight, this makes the step throw and breaks the pipeline for good.
POISON = json.dumps({"type": "structural_tag", "format": {"type": "json_schema", "json_schema": {"type": "dict"}}})


def test_an_exception_on_either_side_of_the_pipe_fails_the_jobs_and_replaces_the_worker():
    async def first_output(engine, grammar):
        outputs = asyncio.Queue()
        engine.available().submit(Job(Generate([5], 1, 0, Sampling(), grammar), outputs.put_nowait))
        return await outputs.get()

    async def scenario():
        settings = ModelSettings("model", playback.build({"greeting": "Hello."}).folder)
        registry = Registry(ServerSettings(), lambda: Catalog([settings]), {TEXT: Model})
        await registry.reload()
        slot = registry.slots["model"]
        try:
            assert "exited with status 1" in (await first_output(slot.model.engine, POISON)).message
            while slot.model.engine.fault:
                await asyncio.sleep(0.1)
            assert (await first_output(slot.model.engine, None)).finish == "length"
            assert slot.restarts == 1

            outputs = asyncio.Queue()
            faulty = Job(Generate([5], 1, 0, Sampling()), lambda output: outputs.put_nowait(output.message))
            slot.model.engine.available().submit(faulty)
            assert "lost track of its worker" in await outputs.get()
        finally:
            await registry.aclose()

    asyncio.run(asyncio.wait_for(scenario(), 300))
