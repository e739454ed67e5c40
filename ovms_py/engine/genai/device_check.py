"""The check at load that compares a GPU or an NPU with the CPU. A faulty driver gives wrong text, and no error.

The two round differently, so a near tie between tokens may go either way. The texts ask for a copy, where ties are
rare, and after a token that differs the device goes on from the CPU's.
"""

import itertools
import logging
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from difflib import SequenceMatcher
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy

from ovms_py.engine.genai import devices
from ovms_py.engine.genai.grammars import load_tokenizer
from ovms_py.engine.genai.load_plan import LoadPlan
from ovms_py.engine.genai.planning.planner import plan_load
from ovms_py.engine.genai.reference import PROMPTS, ResultFile, Verdict
from ovms_py.engine.genai.speech.whisper import trial_task
from ovms_py.engine.link import cause
from ovms_py.engine.process import run_in_subprocess
from ovms_py.engine.protocol import Embed, Generate, Heard, Output, Rerank, Sampling, Scores, Speak, Task, Tokens
from ovms_py.kinds import EMBEDDINGS, SPEECH_TO_TEXT, TEXT, TEXT_TO_SPEECH, Kind

logger = logging.getLogger(__name__)

_VERSION = 1  # raise it whenever the check changes
_TOKENS, _MOST_WRONG = 12, 4  # of the reply to each text
_LEAST_COSINE = 0.97
_LEAST_LIKENESS = 0.8  # of two transcripts
_MOST_DECIBELS, _MOST_LENGTH_RATIO = 4, 1.3  # between two sounds; SpeechT5 says a text differently each time
_MOST_LOGIT_CHANGE = 1.5  # of a relevance score
_LONG_PROMPT, _LONG_SCORED_TEXT = 2100, 512  # tokens; the first passes two of an NPU's largest prefill chunks
_SLACK = 64  # tokens of the context that the long text leaves to its reply, and to whole blocks of KV cache
# The end of the long text depends on its start.
_START = "Remember this sentence: Ingrid painted seven copper lanterns and hung them above the frozen harbour gate.\n"
_END = "\nHere is that sentence again, word for word: Ingrid painted"
_SPOKEN = "Ingrid painted seven copper lanterns and hung them above the gate."
_GOODS = ("apples", "rope", "salt", "timber", "wool", "tea", "nails")


class Runs(Protocol):
    def complete(self, tasks: Any) -> Sequence[Output]: ...


class DeviceCheck:
    def __init__(self, plan: LoadPlan, earlier: "DeviceCheck | None" = None) -> None:
        """`earlier` was for a plan that this load has given up."""
        self._plan, self._file = plan, ResultFile(plan, f"device-{_VERSION}")
        self._earlier_files: list[ResultFile] = [*earlier._earlier_files, earlier._file] if earlier else []
        self._is_wanted = plan.load.settings.enable_device_check and bool(devices.accelerators(plan.device))
        self.verdict = next(iter(self._file.read(Verdict)), None) if self._is_wanted else None
        self._expected: list[tuple[Task, Output]] = earlier._expected if earlier else []

    @property
    def fault(self) -> str | None:
        if not self.verdict or self.verdict.passed:
            return None
        return (
            f"{self._plan.device} disagrees with the CPU on this model: {self.verdict.detail}. "
            "A newer driver may mend that. "
            "`ovms-py check` compares them again, and --enable_device_check false uses the device regardless."
        )

    def run_reference(self, build: Callable[[LoadPlan], Runs]) -> None:
        """In a process of its own, which ends before the device loads the weights. `build` makes a back end."""
        if not self._is_wanted or self.verdict or self._expected:
            return
        plan, settings = self._plan, self._plan.load.settings
        tasks = (method := _method(settings.kind)).tasks(plan)
        # Kept too, since a device that fails to load gets no verdict, and is tried again at each start.
        file = ResultFile(plan, f"cpu-{zlib.crc32(repr(tasks).encode()):x}")
        outputs: Sequence[Output] = file.read(method.output)
        if not outputs:
            logger.info("%s: comparing %s with the CPU, once. That may take minutes", settings.name, plan.device)
            try:
                file.write(*(outputs := run_in_subprocess(partial(_on_the_cpu, plan, build, tasks))))
            except (RuntimeError, ChildProcessError) as error:
                message = "%s runs on %s unchecked, because the CPU cannot run it: %s"
                logger.warning(message, settings.name, plan.device, cause(error))
        self._expected = list(zip(tasks, outputs, strict=False))

    def compare(self, backend: Runs) -> None:
        if self.verdict or not self._expected:
            return
        self.verdict = _method(self._plan.load.settings.kind).judge(backend, self._expected)
        logger.info("%s on %s: %s", self._plan.load.settings.name, self._plan.device, self.verdict.detail)
        # The next load starts from the first plan, and would compile it only to come to this one again.
        for file in (self._file, *(() if self.verdict.passed else self._earlier_files)):
            file.write(self.verdict)


class _Method(NamedTuple):
    tasks: Callable[[LoadPlan], Sequence[Task]]
    output: Callable[..., Output]  # its class
    judge: Callable[[Runs, Sequence[tuple[Any, Any]]], Verdict]


def _method(kind: Kind) -> _Method:
    return {
        TEXT: _Method(_tasks, Tokens, _same_tokens),
        SPEECH_TO_TEXT: _Method(lambda _: [trial_task()], Heard, _same_words),
        TEXT_TO_SPEECH: _Method(lambda _: [Speak(_SPOKEN, None)], Scores, _same_sound),
    }.get(kind, _Method(_tasks, Scores, _same_scores))


def _on_the_cpu(plan: LoadPlan, build: Callable[[LoadPlan], Runs], tasks: Sequence[Task]) -> Sequence[Output]:
    """With the graph as it was exported, and none of the properties that were meant for the device."""
    settings = plan.load.settings
    place = {name: value for name, value in settings.properties_for(plan.device).items() if name == "CACHE_DIR"}
    settings = replace(settings, device="CPU", pipeline_type="LM", draft=None, plugin_config=place)
    reference = plan_load(replace(plan.load, settings=settings, draft=None))
    reference = replace(
        reference,
        properties={name: value for name, value in reference.properties.items() if name not in place},
        rewrites=tuple(rewrite for rewrite in reference.rewrites if not rewrite.optional),
    )
    return build(reference).complete(tasks)


def _tasks(plan: LoadPlan) -> list[Task]:
    kind, limits, tokenizer = plan.load.settings.kind, plan.limits, load_tokenizer(plan.load.folder.path)

    def encode(text: str, *, is_start: bool = True) -> list[int]:
        return list(map(int, tokenizer.encode(text, add_special_tokens=is_start).input_ids.data[0]))

    bounds = (plan.load.context_length, limits.max_prompt, limits.cache_tokens)
    most = min(filter(None, (*bounds, _LONG_PROMPT if kind.writes_text else _LONG_SCORED_TEXT)))
    most = max(most - _SLACK, most // 2)
    start, end = encode(_START), encode(_END, is_start=False)
    lines = (f"Crate {at} holds {at * 37 % 91} bags of {_GOODS[at % len(_GOODS)]}.\n" for at in itertools.count(1))
    middle = itertools.chain.from_iterable(encode(line, is_start=False) for line in lines)
    long = [*start, *itertools.islice(middle, max(0, most - len(start) - len(end))), *end]
    prompts = [prompt[:most] for prompt in (*map(encode, PROMPTS), long)]
    if kind.writes_text:
        return [Generate(prompt, _TOKENS, 0, Sampling()) for prompt in prompts]
    return [Embed(prompts) if kind == EMBEDDINGS else Rerank(prompts, [[0] * len(prompt) for prompt in prompts])]


def _same_tokens(backend: Runs, expected: Sequence[tuple[Any, Any]]) -> Verdict:
    all_wrong, expected = 0, [*expected, expected[-1]]  # the second time, the long text comes from the prefix cache
    for task, reply in expected:
        done = wrong = 0
        while done < len(reply.ids):
            (own,) = backend.complete([task.continued(reply.ids[:done])])
            assert isinstance(own, Tokens)
            pairs = zip(own.ids, reply.ids[done:], strict=False)
            done += sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
            if done < len(reply.ids):
                done, wrong = done + 1, wrong + 1
            if wrong > _MOST_WRONG:
                return Verdict(False, f"{wrong} of the first {done} tokens differ after a prompt of {len(task.prompt)}")
        all_wrong += wrong
    total = sum(len(reply.ids) for _, reply in expected)
    return Verdict(True, f"{total - all_wrong} of {total} tokens agree")


def _same_scores(backend: Runs, expected: Sequence[tuple[Any, Any]]) -> Verdict:
    """NaN fails each comparison."""
    ((task, scores),) = expected
    (own,) = backend.complete([task])
    assert isinstance(own, Scores)
    both = numpy.array([own.rows, scores.rows], numpy.float64)
    if isinstance(task, Embed):
        with numpy.errstate(invalid="ignore", divide="ignore"):
            cosine = (both.prod(0).sum(1) / numpy.linalg.norm(both, axis=2).prod(0)).min()
        return Verdict(bool(cosine >= _LEAST_COSINE), f"the embeddings' least cosine is {cosine:.4f}")
    both = both.clip(1e-6, 1 - 1e-6)
    change = numpy.ptp(numpy.log(both / (1 - both)), axis=0).max()
    return Verdict(bool(change <= _MOST_LOGIT_CHANGE), f"the scores' logits differ by up to {change:.2f}")


def _same_words(backend: Runs, expected: Sequence[tuple[Any, Any]]) -> Verdict:
    ((task, heard),) = expected
    (own,) = backend.complete([task])
    assert isinstance(own, Heard)
    likeness = SequenceMatcher(None, own.text.lower(), heard.text.lower()).ratio()
    return Verdict(likeness >= _LEAST_LIKENESS, f"the transcripts of a spoken sentence are {likeness:.0%} alike")


def _same_sound(backend: Runs, expected: Sequence[tuple[Any, Any]]) -> Verdict:
    ((task, scores),) = expected
    (own,) = backend.complete([task])
    assert isinstance(own, Scores)
    ((own_length,), own_spectrum), ((length,), spectrum) = own.rows, scores.rows
    ratio, decibels = own_length / max(length, 1), numpy.abs(numpy.subtract(own_spectrum, spectrum)).mean()
    is_alike = decibels <= _MOST_DECIBELS and 1 / _MOST_LENGTH_RATIO <= ratio <= _MOST_LENGTH_RATIO
    return Verdict(bool(is_alike), f"a spoken sentence is {ratio:.0%} as long, and its spectrum {decibels:.1f} dB off")
