"""The stage that compares the converted model with what its source computed. It loads no PyTorch."""

from collections.abc import Callable, Iterator

import numpy
import openvino
import openvino_genai
import tokenizers

from ovms_py.engine.genai.load_plan import LoadPlan, plan_load
from ovms_py.engine.genai.reference import ReferenceModel
from ovms_py.engine.genai.scoring.backends import Embedder, Reranker
from ovms_py.engine.link import cause
from ovms_py.engine.protocol import Load
from ovms_py.errors import InvalidRequest, SetupError
from ovms_py.kinds import EMBEDDINGS, RERANK, TEXT, Kind
from ovms_py.model_files.layout import is_vision_export, language_graph
from ovms_py.model_files.provenance import Check
from ovms_py.processor import Processor, read_processor
from ovms_py.repository.export import image_proof
from ovms_py.repository.export.conversion import Conversion
from ovms_py.repository.export.expected import Expected
from ovms_py.repository.export.samples import DOCUMENTS, QUERY, VARIED
from ovms_py.scoring.inputs import EmbedderInputs, RerankerInputs
from ovms_py.settings import ModelSettings

# Each lies between what quantisation and what damage were measured to give: see docs/models.md.
_MOST_DIVERGENCE, _MOST_IF_COARSE = 0.1, 0.5
_LEAST_COSINE = 0.8
_MOST_SCORE_GAP = 0.15
# OpenVINO only approximates some steps of a tokenizer: it cuts a run of blanks before a digit otherwise than SmolLM2's.
_ODD_TEXTS = 2
# So that the verdict is on the weights, and the same on every CPU.
_EXACT = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}


def run(conversion: Conversion) -> None:
    conversion.leave("checks", compare(conversion))


def compare(conversion: Conversion) -> list[Check]:
    expected = conversion.take("expected")
    checks = [*_tokenizers(conversion, expected), _output(conversion, expected)]
    if is_vision_export(conversion.output) and checks[-1].outcome == "passed":
        checks.append(image_proof.compare(conversion, expected.seen, _EXACT))
    return checks


def _tokenizers(conversion: Conversion, expected: Expected) -> Iterator[Check]:
    if (path := conversion.output / "tokenizer.json").exists():
        kept = tokenizers.Tokenizer.from_file(str(path))
        kept.no_padding()
        kept.no_truncation()
        yield _same_ids("tokenizer.json", lambda text: kept.encode(text).ids, expected)
    converted = openvino_genai.Tokenizer(conversion.output)
    yield _same_ids(
        "OpenVINO tokenizer", lambda text: converted.encode(text).input_ids.data[0].tolist(), expected, _ODD_TEXTS
    )


def _same_ids(name: str, encode: Callable[[str], list[int]], expected: Expected, allowed: int = 0) -> Check:
    wrong = [text for text, ids in zip(VARIED, expected.ids, strict=True) if encode(text) != ids]
    detail = f"the same ids for {len(VARIED) - len(wrong)} of {len(VARIED)} texts"
    detail += f", but not for {wrong[0]!a}" if wrong else ""
    return Check(name, "passed" if len(wrong) <= allowed else "failed", detail)


def _output(conversion: Conversion, expected: Expected) -> Check:
    name, measure = _MEASURES[conversion.kind]
    ports = openvino.Core().read_model(language_graph(conversion.output)).inputs
    if any("hidden_states" in port.names for port in ports):
        return Check(name, "not run", "it is a draft head, which reads another model's hidden states")
    if expected.missing:
        lacked = ", ".join(expected.missing[:3]) + (", ..." if expected.missing[3:] else "")
        return Check(
            "weights",
            "failed",
            f"for {conversion.kind.name} it needs {lacked}, which the source lacks: they are random",
        )
    if expected.obstacle:
        return Check(name, "not run", f"transformers cannot run the source ({expected.obstacle})")
    try:
        agrees, detail = measure(conversion, expected)
    except (RuntimeError, SetupError, InvalidRequest) as error:
        agrees, detail = False, f"the converted model does not run: {cause(error)[:300]}"
    return Check(name, "passed" if agrees else "failed", detail)


def next_tokens(conversion: Conversion, expected: Expected) -> tuple[bool, str]:
    """The KL divergence from the source, as a share of that of the best guess that ignores the text.

    Unlike the share of equal top tokens, this means the same for a model that is sure and for one that is not.
    """
    ours = ReferenceModel(conversion.output, "CPU", _EXACT).read(expected.passage, last=len(expected.passage))
    if ours.shape != expected.values.shape:
        return False, f"its logits have the shape {ours.shape}, and the source's {expected.values.shape}"
    theirs = expected.values - numpy.logaddexp.reduce(expected.values, axis=1, keepdims=True, dtype=numpy.float64)
    blind = numpy.logaddexp.reduce(theirs) - numpy.log(len(theirs))
    chances = numpy.exp(theirs)
    divergence = max((chances * (theirs - ours)).sum() / (chances * (theirs - blind)).sum(), 0)
    same = (ours.argmax(1) == theirs.argmax(1)).sum()
    most = _MOST_IF_COARSE if conversion.is_coarse else _MOST_DIVERGENCE
    return divergence <= most, f"divergence {divergence:.3f}, at most {most}; {same} of {len(ours)} top tokens agree"


def vectors(conversion: Conversion, expected: Expected) -> tuple[bool, str]:
    """The served vectors, against those that the same pooling and layers make of the source's hidden states."""
    plan, processor = _as_served(conversion)
    (task,) = EmbedderInputs(plan.load.settings, processor).tasks(DOCUMENTS, truncate=True)
    embedder = Embedder(plan)
    wanted = [embedder.head(states[states.any(1)], task.unpooled) for states in expected.values]
    # Around the vectors' mean: some models put all texts so close together that any two have a high cosine.
    ours, theirs = (rows - rows.mean(0) for rows in (numpy.array(embedder.score(task).rows), numpy.array(wanted)))
    cosine = ((ours * theirs).sum(1) / numpy.linalg.norm(ours, axis=1) / numpy.linalg.norm(theirs, axis=1)).mean()
    return cosine >= _LEAST_COSINE, f"cosine {cosine:.3f}, at least {_LEAST_COSINE}"


def scores(conversion: Conversion, expected: Expected) -> tuple[bool, str]:
    plan, processor = _as_served(conversion)
    (task,) = RerankerInputs(plan.load.settings, processor).tasks(QUERY, DOCUMENTS)
    gap = numpy.abs(numpy.ravel(Reranker(plan).score(task).rows) - expected.values).mean()
    return gap <= _MOST_SCORE_GAP, f"mean difference {gap:.3f}, at most {_MOST_SCORE_GAP}"


def _as_served(conversion: Conversion) -> tuple[LoadPlan, Processor]:
    model = ModelSettings(conversion.output.name, conversion.output, conversion.kind, "CPU", _EXACT)
    return plan_load(Load.alone(model)), read_processor(model)


_MEASURES: dict[Kind, tuple[str, Callable[[Conversion, Expected], tuple[bool, str]]]] = {
    TEXT: ("next tokens", next_tokens),
    EMBEDDINGS: ("vectors", vectors),
    RERANK: ("scores", scores),
}
