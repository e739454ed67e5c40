"""Bare openvino-genai, stepped in a plain loop with nothing around it.

It gets the server's arithmetic and cache, so that both do the same work. It gets neither the hook on the logits nor the
server's choice of a partitioner, so that what those cost shows in the ratio.

This runs as a process of its own, and imports as little as it can, because its memory is measured.
"""

import itertools
import json
import pickle
import sys
import time
from collections.abc import Sequence
from dataclasses import replace

from ovms_py.engine.genai import configs
from ovms_py.engine.genai.batching.loop import Batching
from ovms_py.engine.genai.planning.planner import plan_load
from ovms_py.engine.genai.vision.inputs import IdInput
from ovms_py.engine.protocol import Generate, Load

_request_ids = itertools.count(2**32)  # clear of the back end's own


def main() -> None:
    """Reads the settings and then batches of tasks, pickled, and answers each with a line of JSON."""
    settings, context_length = pickle.load(sys.stdin.buffer)
    given = settings.plugin_config
    plan = plan_load(Load.alone(replace(settings, plugin_config={**given, "logits_hook": False}), context_length))
    properties = {name: it for name, it in plan.properties.items() if name != "TBB_PARTITIONER" or name in given}
    backend = Batching(replace(plan, properties=properties))
    while True:
        print(json.dumps(_run(backend, pickle.load(sys.stdin.buffer))), flush=True)


def _run(backend: Batching, tasks: Sequence[Generate]) -> list[tuple[float, float, int, int]]:
    pipeline, started = backend.pipeline, time.perf_counter()
    handles = [
        pipeline.add_request(
            next(_request_ids),
            *IdInput().arguments(task),
            configs.generation_config(task, backend.limits.speculation),
        )
        for task in tasks
    ]
    arrivals: list[list[float]] = [[] for _ in tasks]
    while pipeline.has_non_finished_requests():
        pipeline.step()
        now = time.perf_counter() - started
        for handle, times in zip(handles, arrivals, strict=True):
            while handle.can_read():
                times += [now for output in handle.read().values() for _ in output.generated_ids]
    return [(times[0], times[-1], len(task.prompt), len(times)) for task, times in zip(tasks, arrivals, strict=True)]


if __name__ == "__main__":
    main()
