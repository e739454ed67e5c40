"""Whether continuous batching computes what the model's plain stateful graph does. Some exports give garbage in it."""

import hashlib
import json
import logging
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy
import openvino_genai
from numpy.typing import NDArray

from ovms_py.engine.genai import tuning
from ovms_py.engine.genai.batch import Batch
from ovms_py.engine.genai.plain_graph import PlainGraph
from ovms_py.engine.process import run_apart
from ovms_py.engine.protocol import Generate, Sampling
from ovms_py.engine.snapshot import content_digest
from ovms_py.settings import ModelSettings

logger = logging.getLogger(__name__)

TOLERANCE = 0.3  # the mean difference of log-probabilities; docs/operations.md has the figures
_RECIPE = 1  # raise it whenever the check changes
_FOLDER = ".batching-checks"
_TOKENS = 8
# Each goes on in a way that depends on the order of its words, and they are long enough to fill a block.
_PROMPTS = (
    "The days of the week are Monday, Tuesday, Wednesday, Thursday, Friday, Saturday and Sunday. "
    "Say them again, in the same order: the days of the week are Monday,",
    'The reply was {"city": "Lisbon", "degrees": 21, "sky": "clear", "wind": "light"}. '
    'Copied exactly, the reply was {"city":',
    "Nadia keeps bees behind the old mill, and sells their honey in the square on market days. "
    "To repeat: Nadia keeps bees behind",
)


@dataclass(frozen=True)
class Continuation:
    """The plain graph's greedy reply to a prompt: a row of log-probabilities for each token."""

    prompt: list[int]
    rows: NDArray[numpy.float32]


class Agreement:
    """Create it before the batch: it may load the weights in a process of its own, which has ended by then."""

    def __init__(self, model: ModelSettings, device: str) -> None:
        self.difference: float | None = None
        self._name = model.name
        self._expected: list[Continuation] = []
        if not model.path.is_dir():  # the engine builds a GGUF file's graph itself, and does not show it
            return
        self._memo = Path(tuning.properties(model, device).get("CACHE_DIR") or model.path, _FOLDER, _key(model, device))
        try:
            self.difference = float(self._memo.read_text(encoding="ascii"))
        except (OSError, ValueError):
            self._ask_plain_graph(model, device)

    @property
    def is_refuted(self) -> bool:
        return self.difference is not None and not self.difference <= TOLERANCE  # NaN refutes it too

    def measure(self, batch: Batch) -> None:
        if not self._expected:
            return
        replies = batch.complete([Generate(one.prompt, _TOKENS, 0, Sampling(logprobs=True)) for one in self._expected])
        differences = []
        for expected, reply in zip(self._expected, replies, strict=True):
            for row, token, logprob in zip(expected.rows, reply.ids, reply.logprobs, strict=True):
                differences.append(abs(logprob - float(row[token])))
                if token != row.argmax():  # from here on the two continue different texts
                    break
        self.difference, self._expected = fmean(differences), []
        logger.info("%s: batching differs from the plain graph by %.3f", self._name, self.difference)
        try:
            self._memo.parent.mkdir(parents=True, exist_ok=True)
            self._memo.write_text(str(self.difference), encoding="ascii")
        except OSError as error:
            logger.info("That check will be repeated at each load (%s). With --cache_dir it is kept there.", error)

    def _ask_plain_graph(self, model: ModelSettings, device: str) -> None:
        path, properties = tuning.model_path(model, device), tuning.properties(model, device)
        self._expected = run_apart(partial(_continuations, model.path, path, device, properties))


def _continuations(source: Path, path: Path, device: str, properties: dict[str, Any]) -> list[Continuation]:
    tokenizer, graph = openvino_genai.Tokenizer(source), PlainGraph(path, device, properties)
    continuations = []
    for text in _PROMPTS:
        prompt = tokenizer.encode(text).input_ids.data[0].tolist()
        graph.reset()
        rows = [graph.read(prompt)[-1]]
        while len(rows) < _TOKENS:
            rows.append(graph.read([int(rows[-1].argmax())])[-1])
        continuations.append(Continuation(prompt, numpy.stack(rows)))
    return continuations


def _key(model: ModelSettings, device: str) -> str:
    files = content_digest(model.path.glob("openvino_*model.*"))
    facts = [_RECIPE, openvino_genai.get_version(), files, device, model.plugin_config, asdict(model.scheduler)]
    facts += [model.draft, model.text_only]
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).hexdigest()[:32]
