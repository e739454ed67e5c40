import asyncio
import json
import pkgutil
from functools import partial

import psutil
import pytest

from ovms_py.engine import supervisor, worker
from ovms_py.engine.protocol import Embed, Generate, Sampling, Scores, Tokens
from ovms_py.engine.scheduler import Job
from ovms_py.errors import Unavailable
from ovms_py.kinds import EMBEDDINGS, TEXT
from ovms_py.serving.model import Model
from ovms_py.serving.registry import Registry
from ovms_py.settings import Catalog, ModelSettings, ServerSettings
from scripts.support import playback
from scripts.support.tested_models import pulled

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


def test_a_spare_worker_that_no_load_took_does_not_stay():
    with pytest.raises(OSError, match="in use"), supervisor.spare_worker(ServerSettings()):
        spare = psutil.Process(supervisor._spare_workers[0].pid)
        raise OSError("the port is in use")
    assert not spare.is_running()


# As OpenVINO's plugins word them.
OUT_OF_RESOURCES = "[GPU] CL_OUT_OF_RESOURCES exception."
EVENTS = "[GPU] clWaitForEvents, error code: -14"
DEVICE_LOST = "L0 zeFenceHostSynchronize result: ZE_RESULT_ERROR_DEVICE_LOST, code 0x70000001"


def failing_once(name, method, message, *arguments):
    """A real worker, in which the first call of a method of OpenVINO's after the load fails."""
    from ovms_py.engine.genai import loading

    owner, load_backend = pkgutil.resolve_name(name), loading.load_backend
    original = getattr(owner, method)

    def fail(*_, **__):
        setattr(owner, method, original)
        raise RuntimeError(message)

    def load_and_break(*given):
        backend = load_backend(*given)
        setattr(owner, method, fail)
        return backend

    loading.load_backend = load_and_break
    worker.main(*arguments)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pipeline", "call", "message"),
    [
        ("LM_CB", ("openvino_genai:ContinuousBatchingPipeline", "step"), OUT_OF_RESOURCES),
        ("LM", ("openvino_genai:LLMPipeline", "generate"), DEVICE_LOST),
        (None, ("openvino:InferRequest", "infer"), EVENTS),
        (None, ("openvino:InferRequest", "infer"), "The input's shape does not fit"),
    ],
    ids=["batching", "stateful", "scoring", "no device error"],
)
def test_a_device_error_turns_readiness_red_and_replaces_the_worker(monkeypatch, pipeline, call, message):
    if pipeline:
        settings = ModelSettings("model", playback.build({"greeting": "Hello."}).folder, pipeline_type=pipeline)
    else:
        settings = ModelSettings("model", pulled("embeddings"), EMBEDDINGS)

    async def answer(engine):
        outputs = asyncio.Queue()
        task = Generate([5], 1, 0, Sampling()) if pipeline else Embed([[5]])
        engine.available().submit(Job(task, outputs.put_nowait))
        return await outputs.get()

    async def scenario():
        registry = Registry(ServerSettings(), lambda: Catalog([settings]), {settings.kind: Model})
        with monkeypatch.context() as patch:
            patch.setattr(worker, "main", partial(failing_once, *call, message))
            await registry.reload()
        slot, is_device_error = registry.slots["model"], "shape" not in message
        try:
            error = await answer(slot.model.engine)
            assert message.rstrip(".") in error.message and isinstance(error, Unavailable) == is_device_error
            await asyncio.sleep(0.1)
            assert registry.is_ready != is_device_error
            while not registry.is_ready:
                await asyncio.sleep(0.1)
            assert isinstance(await answer(slot.model.engine), Tokens | Scores)
            assert slot.restarts == is_device_error
        finally:
            await registry.aclose()

    asyncio.run(asyncio.wait_for(scenario(), 300))
