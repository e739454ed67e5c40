"""Time a lone chat and a tool call with draft tokens, with the logits hook idle and with none.

The two pipelines take turns step by step, so that other load weighs on both alike. Each runs on one thread, which is
timed by its CPU time. With --all_cores they run as the server does, and are timed by the clock.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from statistics import median

from io_processing import Tool
from io_processing.conversation import Conversation, Message
from ovms_py.engine.genai.batching.loop import Batching
from ovms_py.engine.genai.load_plan import plan_load
from ovms_py.engine.protocol import Generate, Load, Sampling
from ovms_py.processor import Processor, read_processor
from ovms_py.settings import ModelSettings, SchedulerSettings
from scripts.speed import agent_script
from scripts.speed.workloads import CHAT_TOKENS
from scripts.support.command import ScriptError, argument_parser, positive, run
from scripts.support.tables import markdown
from scripts.support.tested_models import model_folder

_CONTEXT = 2048


def main(argv: Sequence[str]) -> int:
    parser = argument_parser("benchmark hook", __doc__)
    parser.add_argument("--model", default="default", help="a role in models/tested.toml, a repository or a folder")
    parser.add_argument("--rounds", type=positive, default=4, help="for each order of loading")
    parser.add_argument("--all_cores", action="store_true")
    given = parser.parse_args(argv)
    settings = ModelSettings(
        "model", model_folder(given.model), device="CPU", scheduler=SchedulerSettings(cache_size=1)
    )
    threads, clock = ({}, time.perf_counter) if given.all_cores else ({"INFERENCE_NUM_THREADS": 1}, time.thread_time)
    times: dict[str, list[tuple[float, float]]] = {}
    for order in ((True, False), (False, True)):  # two loads of one model can differ by more than the hook costs
        backends = {on: _load(replace(settings, plugin_config={**threads, "logits_hook": on})) for on in order}
        if ("logit_bias",) in backends[True].limits.conflicts or not backends[True].hook_works():
            raise ScriptError("This model gets no hook. --inspect_model says why.")
        for row, task in _tasks(read_processor(settings), given.rounds):
            times.setdefault(row, []).append(_in_turns(backends[True], backends[False], task, clock))
        backends.clear()
    rows = []
    for row, pairs in times.items():
        ratios = [ours / theirs for ours, theirs in pairs]
        seconds = median(theirs for _, theirs in pairs)
        rows.append([row, f"{seconds:.2f} s", f"{median(ratios):.3f}", f"{min(ratios):.3f} to {max(ratios):.3f}"])
    print(markdown(["Request", "Without the hook", "With it, over that", "Range"], rows))
    return 0


def _load(settings: ModelSettings) -> Batching:
    return Batching(plan_load(Load.alone(settings, _CONTEXT)))


def _tasks(processor: Processor, rounds: int) -> Iterator[tuple[str, Generate]]:
    steps = [step for conversation in agent_script.CONVERSATIONS for step in conversation]
    functions = {tool["function"]["name"]: tool["function"] for tool in agent_script.TOOLS}
    ending = Sampling(stop_token_ids=sorted(processor.output_format.end_tokens))
    for question, name, *_ in (steps[at % len(steps)] for at in range(rounds)):
        messages = [Message("user", question)]
        yield "Lone chat", Generate(processor.render(Conversation(messages)).ids, CHAT_TOKENS, 0, Sampling())
        prompt = processor.render(Conversation(messages, tools=[Tool(**functions[name])]))
        task = Generate(prompt.ids, CHAT_TOKENS, 0, ending)
        yield "Tool call", replace(task, outlines=prompt.outlines, likely_values=prompt.likely_values)


def _in_turns(one: Batching, other: Batching, task: Generate, clock: Callable[[], float]) -> tuple[float, float]:
    seconds, order = {one: 0.0, other: 0.0}, [one, other]
    for backend in order:
        backend.start(0, task)
    while busy := [backend for backend in order if backend.has_jobs]:
        for backend in busy:
            started = clock()
            backend.step()
            backend.report()
            seconds[backend] += clock() - started
        order.reverse()
    return seconds[one], seconds[other]


if __name__ == "__main__":
    run(main)
