"""The stage that runs the converted model as the server would, and compares it with the reference. It needs no PyTorch.

The names of the checks are stored in provenance.json.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy
import openvino
import PIL.Image
import tokenizers
from numpy.typing import NDArray

from io_processing.conversation import Conversation, Image, Message
from ovms_py.engine.genai.batching.loop import Batching
from ovms_py.engine.genai.grammars import load_tokenizer
from ovms_py.engine.genai.load_plan import LoadPlan
from ovms_py.engine.genai.planning.planner import plan_load
from ovms_py.engine.genai.reference import ReferenceModel
from ovms_py.engine.genai.scoring.backends import Embedder, Reranker
from ovms_py.engine.link import cause
from ovms_py.engine.protocol import Generate, Load, Sampling, Tokens
from ovms_py.errors import InvalidRequest, SetupError
from ovms_py.images import Picture
from ovms_py.kinds import EMBEDDINGS, RERANK, TEXT, Kind
from ovms_py.model_files.folder import ModelFolder
from ovms_py.model_files.layout import is_vision_export, language_graph
from ovms_py.model_files.preprocessing import sentencepiece_model
from ovms_py.model_files.preprocessing.tokenizer_json import load_tokenizer_json
from ovms_py.model_files.provenance import Check
from ovms_py.processor import Processor, read_processor
from ovms_py.repository.export.checks import samples
from ovms_py.repository.export.checks.samples import (
    DOCUMENTS,
    QUERY,
    TOKENIZER_TEXTS,
    ImageReference,
    Reference,
    Values,
)
from ovms_py.repository.export.conversion import Conversion
from ovms_py.scoring.inputs import EmbedderInputs, RerankerInputs
from ovms_py.settings import ModelSettings, SchedulerSettings
from ovms_py.text import prompt_images

# Each limit lies between what quantisation and what a broken conversion were measured to give: see docs/models.md.
_MAX_DIVERGENCE, _MAX_LOSSY_DIVERGENCE = 0.1, 0.5
_MAX_IMAGE_ERROR, _MAX_LOSSY_IMAGE_ERROR = 0.5, 0.9  # a model that ignores its images gives at least 1
_MIN_COSINE = 0.8
_MAX_SCORE_GAP = 0.15
# OpenVINO only approximates some steps of a tokenizer: it splits spaces before a digit differently from SmolLM2's.
_MAX_DIFFERENT_TEXTS = 2
# A floor under the baseline's error, or quantisation would fail a source that hardly tells the images apart.
_MIN_BASELINE_ERROR = 0.05
_CANDIDATES, _IMAGE_CONTEXT = 16, 4096
# So that the verdict is on the weights, and the same on every CPU.
EXACT = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}


def compare(conversion: Conversion) -> list[Check]:
    reference = Reference.load(conversion)
    checks = [*_tokenizers(conversion, reference), _output(conversion, reference)]
    if is_vision_export(conversion.output) and checks[-1].outcome == "passed":
        checks.append(_images(conversion, reference.images))
    return checks


def _tokenizers(conversion: Conversion, reference: Reference) -> Iterator[Check]:
    if sentencepiece_model.is_only_source(conversion.output):  # OpenVINO's is then not used
        served = load_tokenizer_json(conversion.output, ModelFolder(conversion.output).tokenizer_config)
        yield _same_ids(sentencepiece_model.FILE, lambda text: served.encode(text).ids, reference)
        return
    if (path := conversion.output / "tokenizer.json").exists():
        copied = tokenizers.Tokenizer.from_file(str(path))
        copied.no_padding()
        copied.no_truncation()
        yield _same_ids("tokenizer.json", lambda text: copied.encode(text).ids, reference)
    encode = load_tokenizer(conversion.output).encode
    yield _same_ids(
        "OpenVINO tokenizer", lambda text: encode(text).input_ids.data[0].tolist(), reference, _MAX_DIFFERENT_TEXTS
    )


def _same_ids(name: str, encode: Callable[[str], list[int]], reference: Reference, allowed: int = 0) -> Check:
    wrong = [text for text, ids in zip(TOKENIZER_TEXTS, reference.ids, strict=True) if encode(text) != ids]
    detail = f"the same ids for {len(TOKENIZER_TEXTS) - len(wrong)} of {len(TOKENIZER_TEXTS)} texts"
    detail += f", but not for {wrong[0]!a}" if wrong else ""
    return Check(name, "passed" if len(wrong) <= allowed else "failed", detail)


def _output(conversion: Conversion, reference: Reference) -> Check:
    name, measure = _MEASURES[conversion.kind]
    ports = openvino.Core().read_model(language_graph(conversion.output)).inputs
    if any("hidden_states" in port.names for port in ports):
        return Check(name, "not run", "it is a draft head, which reads another model's hidden states")
    if reference.missing:
        return lacks_weights(conversion, reference.missing)
    if reference.error:
        return Check(name, "not run", f"transformers cannot run the source ({reference.error})")
    try:
        agrees, detail = measure(conversion, reference)
    except (RuntimeError, SetupError, InvalidRequest) as error:
        agrees, detail = False, f"the converted model does not run: {cause(error)[:300]}"
    return Check(name, "passed" if agrees else "failed", detail)


def lacks_weights(conversion: Conversion, missing: list[str]) -> Check:
    lacked = ", ".join(missing[:3]) + (", ..." if missing[3:] else "")
    detail = f"for {conversion.kind.name} it needs {lacked}, which the source lacks: they are random"
    return Check("weights", "failed", detail)


def _next_tokens(conversion: Conversion, reference: Reference) -> tuple[bool, str]:
    ours = ReferenceModel(conversion.output, "CPU", EXACT).read(reference.passage, last=len(reference.passage))
    return same_next_tokens(conversion, ours, reference.values)


def same_next_tokens(conversion: Conversion, ours: NDArray[Any], logits: Values) -> tuple[bool, str]:
    """The KL divergence from the source, over that of the best baseline that ignores the text.

    Unlike the share of equal top tokens, this means the same for a model that is confident and for one that is not.
    `ours` are log-probabilities, and `logits` are the source's.
    """
    if ours.shape != logits.shape:
        return False, f"its logits have the shape {ours.shape}, and the source's {logits.shape}"
    theirs = logits - numpy.logaddexp.reduce(logits, axis=1, keepdims=True, dtype=numpy.float64)
    baseline = numpy.logaddexp.reduce(theirs) - numpy.log(len(theirs))
    probabilities = numpy.exp(theirs)
    divergence = max((probabilities * (theirs - ours)).sum() / (probabilities * (theirs - baseline)).sum(), 0)
    same = (ours.argmax(1) == theirs.argmax(1)).sum()
    most = _MAX_LOSSY_DIVERGENCE if conversion.is_lossy else _MAX_DIVERGENCE
    return divergence <= most, f"divergence {divergence:.3f}, at most {most}; {same} of {len(ours)} top tokens agree"


def _vectors(conversion: Conversion, reference: Reference) -> tuple[bool, str]:
    """The served vectors, against those that the same pooling and layers make of the source's hidden states."""
    plan, processor = _as_served(conversion)
    (task,) = EmbedderInputs(plan.load.settings, processor).tasks(DOCUMENTS, truncate=True)
    embedder = Embedder(plan)
    wanted = [embedder.head(states[states.any(1)], task.unpooled) for states in reference.values]
    # Around the vectors' mean: some models put all texts so close together that any two have a high cosine.
    ours, theirs = (rows - rows.mean(0) for rows in (numpy.array(embedder.score(task).rows), numpy.array(wanted)))
    cosine = ((ours * theirs).sum(1) / numpy.linalg.norm(ours, axis=1) / numpy.linalg.norm(theirs, axis=1)).mean()
    return cosine >= _MIN_COSINE, f"cosine {cosine:.3f}, at least {_MIN_COSINE}"


def _scores(conversion: Conversion, reference: Reference) -> tuple[bool, str]:
    plan, processor = _as_served(conversion)
    (task,), _ = RerankerInputs(plan.load.settings, processor).tasks(QUERY, DOCUMENTS)
    gap = numpy.abs(numpy.ravel(Reranker(plan).score(task).rows) - reference.values).mean()
    return gap <= _MAX_SCORE_GAP, f"mean difference {gap:.3f}, at most {_MAX_SCORE_GAP}"


def _as_served(conversion: Conversion) -> tuple[LoadPlan, Processor]:
    model = ModelSettings(conversion.output.name, conversion.output, conversion.kind, "CPU", EXACT)
    return plan_load(Load.alone(model)), read_processor(model)


def _images(conversion: Conversion, reference: ImageReference) -> Check:
    """The squared error of the top tokens' log-probabilities, over that of a baseline that ignores the image."""
    try:
        if not ModelFolder(conversion.output).vision:
            return Check("images", "not run", "only the text of this architecture is served")
        if reference.error:
            return Check("images", "not run", f"transformers cannot show the source a picture ({reference.error})")
        answers = _answers(conversion)
    except (RuntimeError, SetupError, InvalidRequest) as error:
        return Check("images", "failed", f"the converted model takes no picture: {cause(error)[:300]}")
    ids, ours = numpy.array([answer.ids for answer in answers]), numpy.array([answer.logprobs for answer in answers])
    theirs, baseline = numpy.take_along_axis(reference.logprobs, ids, 1), reference.logprobs.mean(0)[ids]
    divergence = ((ours - theirs) ** 2).mean() / max(((baseline - theirs) ** 2).mean(), _MIN_BASELINE_ERROR)
    same = (ids[:, 0] == reference.logprobs.argmax(1)).sum()
    most = _MAX_LOSSY_IMAGE_ERROR if conversion.is_lossy else _MAX_IMAGE_ERROR
    detail = f"divergence {divergence:.3f}, at most {most}; {same} of {len(ids)} top tokens agree"
    return Check("images", "passed" if divergence <= most else "failed", detail)


def _answers(conversion: Conversion) -> list[Tokens]:
    scheduler = SchedulerSettings(max_num_seqs=_CANDIDATES, enable_prefix_caching=False)
    model = ModelSettings(
        conversion.output.name, conversion.output, device="CPU", plugin_config=EXACT, scheduler=scheduler
    )
    processor, batch = read_processor(model), Batching(plan_load(Load.alone(model, _IMAGE_CONTEXT)))
    beams = min(_CANDIDATES, batch.limits.max_beams)
    return [batch.complete([_question(image, processor, beams)])[0] for image in samples.sample_images()]


def _question(drawn: PIL.Image.Image, processor: Processor, beams: int) -> Generate:
    """A beam search of one step, which is the engine's only way to tell several tokens' probabilities."""
    conversation = Conversation([Message("user", samples.IMAGE_QUESTION, images=[Image("", "picture")])])
    prompt, images = prompt_images.render(conversation, [Picture(*drawn.size, drawn.tobytes(), b"")], processor)
    # The answer's start is encoded after the prompt, since some tokenizers put a space before a text.
    texts = (prompt.text, prompt.text + samples.ANSWER_START)
    asked, begun = (processor.encode(text, add_special_tokens=False) for text in texts)
    sampling = Sampling(logprobs=True, best_of=beams)
    return Generate([*prompt.ids, *begun[len(asked) :]], 1, 0, sampling, choices=beams, images=images)


_MEASURES: dict[Kind, tuple[str, Callable[[Conversion, Reference], tuple[bool, str]]]] = {
    TEXT: ("next tokens", _next_tokens),
    EMBEDDINGS: ("vectors", _vectors),
    RERANK: ("scores", _scores),
}
