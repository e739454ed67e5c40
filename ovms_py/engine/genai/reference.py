"""The reference that batching is held to, and the check at load that compares the two.

Batching rewrites a model's graph for paged attention, and some exports then compute garbage.
"""

import json
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, TypeVar

import numpy
import openvino
from numpy.typing import NDArray

from ovms_py.engine.genai import configs
from ovms_py.engine.genai.batching.logits import log_softmax
from ovms_py.engine.genai.grammars import load_tokenizer
from ovms_py.engine.genai.load_plan import PULL_AGAIN, LoadPlan
from ovms_py.engine.genai.vision import graphs
from ovms_py.engine.link import cause
from ovms_py.engine.process import run_in_subprocess
from ovms_py.engine.protocol import Generate, Sampling, Tokens
from ovms_py.model_files.folder import ModelFolder
from ovms_py.model_files.layout import TEXT_GRAPH

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

# The mean difference of log-probabilities. SmolLM2 and Granite give up to 0.003, or 0.05 with a 4-bit KV cache.
# Granite exported without position_ids gives 4.
_TOLERANCE = 0.3
_VERSION = 1  # raise it whenever the check changes
_RESULTS = ".batching-checks"
_TOKENS = 8
# Each goes on in a way that depends on the order of its words, and they are long enough to fill a block.
PROMPTS = (
    "The days of the week are Monday, Tuesday, Wednesday, Thursday, Friday, Saturday and Sunday. "
    "Say them again, in the same order: the days of the week are Monday,",
    'The reply was {"city": "Lisbon", "degrees": 21, "sky": "clear", "wind": "light"}. '
    'Copied exactly, the reply was {"city":',
    "Nadia keeps bees behind the old mill, and sells their honey in the square on market days. "
    "To repeat: Nadia keeps bees behind",
)


class ReferenceModel:
    """A language model's stateful graph, run as it was exported: no pipeline, no paging and no prefix cache."""

    def __init__(self, folder: Path, device: str, properties: Mapping[str, Any]) -> None:
        model = ModelFolder(folder)
        graph = graphs.for_text(model) if model.is_vision_export else folder / TEXT_GRAPH
        self._model = openvino.Core().compile_model(graph, device, configs.plugin_properties(properties))
        self._request = self._model.create_infer_request()
        self._length = 0

    def reset(self) -> None:
        self._request.reset_state()
        self._length = 0

    def read(self, tokens: Sequence[int], last: int = 1) -> NDArray[numpy.float32]:
        """Go on with `tokens`. Gives the log-probabilities of what follows each of the `last` ones."""
        start, self._length = self._length, self._length + len(tokens)
        values = {
            "input_ids": numpy.array([tokens], numpy.int64),
            "attention_mask": numpy.ones((1, self._length), numpy.int64),
            "position_ids": numpy.arange(start, self._length, dtype=numpy.int64)[None],
            "beam_idx": numpy.zeros(1, numpy.int32),
        }
        inputs = {name: values[name] for port in self._model.inputs for name in port.names & values.keys()}
        logits = self._request.infer(inputs, share_outputs=True)["logits"][0, -last:].astype(numpy.float32)
        return log_softmax(logits)


@dataclass(frozen=True)
class _Continuation:
    """The reference's greedy reply to a prompt: a row of log-probabilities for each token."""

    prompt: list[int]
    rows: NDArray[numpy.float32]


@dataclass(frozen=True)
class Verdict:
    passed: bool
    detail: str  # what was measured


class ResultFile:
    """Keeps a result of a check at load until the weights, the plan, the engine or the driver change."""

    def __init__(self, plan: LoadPlan, name: str) -> None:
        home = plan.properties.get("CACHE_DIR") or plan.load.folder.cache_dir or plan.load.folder.home
        self._path = Path(home, _RESULTS, f"{plan.key()}.{name}")
        self._is_ignored = plan.load.settings.repeats_checks

    def read(self, kind: Callable[..., Result]) -> list[Result]:
        """Empty if there are none yet."""
        try:
            return [] if self._is_ignored else [kind(**fields) for fields in json.loads(self._path.read_bytes())]
        except (OSError, ValueError, TypeError):
            return []

    def write(self, *results: Any) -> None:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.write_text(json.dumps(list(map(asdict, results))), encoding="ascii")
        except OSError as error:
            logger.info("That check will be repeated at each load (%s). With --cache_dir it is kept there.", error)


class BatchingCheck:
    def __init__(self, plan: LoadPlan) -> None:
        self._plan, self._name = plan, plan.load.settings.name
        self._file = ResultFile(plan, f"batching-{_VERSION}")
        self._expected: list[_Continuation] = []
        self.fault: str | None = None  # why the model must not batch
        self._is_due = not plan.load.folder.is_gguf  # the engine does not show a GGUF file's graph
        for verdict in self._file.read(Verdict):
            self._accept(verdict)

    def run_reference(self) -> None:
        """In a process of its own, which ends before batching loads the weights."""
        plan = self._plan
        if not self._is_due:
            return
        # On the CPU, as a GPU would take minutes to compile a graph that it runs only here.
        own = {name: value for name, value in plan.properties.items() if plan.device == "CPU" and name != "CACHE_DIR"}
        work = partial(_continuations, plan.load.folder.path, plan.graph_folder(), own)
        try:
            self._expected = run_in_subprocess(work)
        except (RuntimeError, ChildProcessError) as error:
            self.fault = f"batching could not be checked against its stateful graph: {cause(error)}"

    def compare(self, complete: Callable[[list[Generate]], list[Tokens]]) -> None:
        if not self._expected:
            return
        replies = complete([Generate(one.prompt, _TOKENS, 0, Sampling(logprobs=True)) for one in self._expected])
        differences = []
        for expected, reply in zip(self._expected, replies, strict=True):
            for row, token, logprob in zip(expected.rows, reply.ids, reply.logprobs, strict=True):
                differences.append(abs(logprob - float(row[token])))
                if token != row.argmax():  # from here on the two continue different texts
                    break
        difference = fmean(differences)
        logger.info("%s: batching differs from the stateful graph by %.3f", self._name, difference)
        detail = f"log-probabilities differ from its stateful graph's by {difference:.2f}"
        self._accept(verdict := Verdict(difference <= _TOLERANCE, detail))  # NaN fails too
        self._file.write(verdict)

    def _accept(self, verdict: Verdict) -> None:
        self._is_due = False
        if not verdict.passed:
            remedy = PULL_AGAIN if self._plan.device == "CPU" else "A newer driver or a new export may mend that"
            self.fault = f"batching miscomputes it: {verdict.detail}. {remedy}"


def _continuations(source: Path, folder: Path, properties: Mapping[str, Any]) -> list[_Continuation]:
    tokenizer, model = load_tokenizer(source), ReferenceModel(folder, "CPU", properties)
    continuations = []
    for text in PROMPTS:
        prompt = tokenizer.encode(text).input_ids.data[0].tolist()
        model.reset()
        rows = [model.read(prompt)[-1]]
        while len(rows) < _TOKENS:
            rows.append(model.read([int(rows[-1].argmax())])[-1])
        continuations.append(_Continuation(prompt, numpy.stack(rows)))
    return continuations
