"""In a batch, each text must get what transformers gives it alone. The miniatures' tokenizer pads on the left."""

import json
import shutil

import numpy
import openvino
import pytest
import transformers

from ovms_py.engine.genai.scoring.backends import Embedder, Reranker
from ovms_py.errors import SetupError
from ovms_py.kinds import EMBEDDINGS, RERANK
from ovms_py.processor import read_processor
from ovms_py.scoring.inputs import EmbedderInputs, RerankerInputs
from ovms_py.settings import ModelSettings
from scripts.support.tested_models import pulled
from tests.support.embedders import add_modules, causal_embedder, dense, linked, reference_vectors
from tests.support.engine import plan_of
from tests.support.miniatures import miniature, miniature_source

pytestmark = pytest.mark.slow

QUERY = "Where do cats sleep?\n"
TEXTS = ["On sofas.", "Kittens like warm places to nap, such as a window sill in the sun.", "Rates rose in May."]
EXACT = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}
NPU_ON_CPU = {"NPU_USE_NPUW": "YES", "NPUW_DEVICES": "CPU", "NPUW_ONLINE_PIPELINE": "NONE"}
NPU_ON_CPU |= {"INFERENCE_PRECISION_HINT": "f32"}


def settings_of(folder, kind, device, **settings):
    properties = EXACT if device == "CPU" else NPU_ON_CPU
    return ModelSettings(
        "model", folder, kind, device=device, plugin_config=properties, **{"normalize": False} | settings
    )


def vectors(folder, device="CPU", context=64, **settings):
    model = settings_of(folder, EMBEDDINGS, device, **settings)
    (task,) = EmbedderInputs(model, read_processor(model)).tasks(TEXTS, truncate=False)
    return numpy.array(Embedder(plan_of(model, context)).score(task).rows)


def scores(folder, device="CPU"):
    model = settings_of(folder, RERANK, device)
    reranker = Reranker(plan_of(model, 64))
    (task,), _ = RerankerInputs(model, read_processor(model)).tasks(QUERY, TEXTS)
    return numpy.ravel(reranker.score(task).rows)


def alone(name, kind, texts):
    tokenizer = transformers.AutoTokenizer.from_pretrained(miniature_source(name))
    model = getattr(transformers, kind).from_pretrained(miniature_source(name)).requires_grad_(False)
    return [model(**tokenizer(text, return_tensors="pt"))[0][0] for text in texts]


def with_config(name, tmp_path, **changes):
    folder = shutil.copytree(miniature(name), tmp_path / name)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))
    return folder


@pytest.mark.parametrize(
    ("pooling", "pool"),
    [("CLS", lambda rows: rows[0]), ("LAST", lambda rows: rows[-1]), ("MEAN", lambda rows: rows.mean(0))],
)
def test_an_embedder(pooling, pool):
    expected = numpy.array([pool(states).numpy() for states in alone("qwen3-embedder", "AutoModel", TEXTS)])
    assert vectors(miniature("qwen3-embedder"), pooling=pooling) == pytest.approx(expected, abs=1e-3)


def test_an_embedder_whose_graph_takes_positions(tmp_path):
    folder = shutil.copytree(miniature("llama-embedder"), tmp_path / "model")
    assert openvino.Core().read_model(folder / "openvino_model.xml").input("position_ids")
    expected = numpy.array([states.mean(0).numpy() for states in alone("llama-embedder", "AutoModel", TEXTS)])
    before = set(folder.iterdir())
    assert vectors(folder, pooling="MEAN") == pytest.approx(expected, abs=1e-3)
    assert set(folder.iterdir()) == before


def test_an_encoder_with_no_record_of_its_pooling_keeps_cls(tmp_path):
    folder = linked(tmp_path / "model", pulled("embeddings"))
    (folder / "modules.json").unlink()
    assert vectors(folder) == pytest.approx(vectors(pulled("embeddings"), pooling="CLS"))


def test_a_graph_that_was_exported_with_its_modules_needs_no_record(tmp_path):
    """As `optimum-cli export openvino --library sentence_transformers` names its outputs."""
    folder = shutil.copytree(miniature("qwen3-embedder"), tmp_path / "model")
    graph = openvino.Core().read_model(miniature("qwen3-embedder") / "openvino_model.xml")
    states = graph.get_result().input_value(0)
    pooled = openvino.opset13.tanh(openvino.opset13.gather(states, 1, 1)).output(0)
    states.set_names({"token_embeddings"})
    pooled.set_names({"sentence_embedding"})
    graph.add_outputs(pooled)
    openvino.save_model(graph, folder / "openvino_model.xml", compress_to_fp16=False)
    expected = numpy.array([states[1].tanh().numpy() for states in alone("qwen3-embedder", "AutoModel", TEXTS)])
    assert vectors(folder) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("name", ["qwen3-classifier", "classifier-with-other-padding"])
def test_a_reranker_with_a_scoring_head(name):
    logits = alone(name, "AutoModelForSequenceClassification", [QUERY + text for text in TEXTS])
    expected = [float(logit.sigmoid()) for logit in logits]
    assert scores(miniature(name)) == pytest.approx(expected, abs=1e-3)


def test_a_reranker_that_answers_yes_or_no():
    answers = transformers.AutoTokenizer.from_pretrained(miniature_source("qwen3")).convert_tokens_to_ids(["no", "yes"])
    logits = alone("qwen3", "AutoModelForCausalLM", [QUERY + text for text in TEXTS])
    expected = [float(rows[-1, answers].softmax(0)[1]) for rows in logits]
    assert scores(miniature("qwen3")) == pytest.approx(expected, abs=1e-3)


def test_a_head_that_an_export_made_up_is_refused(tmp_path):
    folder = with_config("qwen3-classifier", tmp_path, architectures=["Qwen3ForCausalLM"])
    with pytest.raises(SetupError, match="its scores are random"):
        scores(folder)


def test_a_language_model_that_the_engine_cannot_rank_with_is_refused():
    with pytest.raises(SetupError, match="holds a language model"):
        scores(miniature("llama"))


def nearly(expected):
    """The NPU's plugin leaves the CPU its own precision, which may be bf16."""
    return pytest.approx(expected, abs=0.05 * float(numpy.abs(expected).max()))


def test_a_decoder_embeds_several_texts_on_an_npu(caplog):
    """Whether the plugin gives NaN depends on what its memory held before."""
    folder = miniature("qwen3-embedder")
    with caplog.at_level("INFO"):
        has_fixed_shape = bool(Embedder(plan_of(settings_of(folder, EMBEDDINGS, "NPU"), 64)).limits.max_prompt)
    assert has_fixed_shape == ("its states are NaN" in caplog.text)
    assert vectors(folder, "NPU") == nearly(vectors(folder, pooling="LAST"))


def test_modules_are_computed_on_an_npu(tmp_path):
    folder = add_modules(causal_embedder(tmp_path / "model"), {"pooling_mode": "max"}, dense())
    assert vectors(folder, "NPU") == nearly(reference_vectors(folder, TEXTS, normalize=False))


def test_a_decoder_that_the_npu_cannot_adapt_gets_a_fixed_shape(tmp_path):
    """As in Gemma 3, its layers do not share one mask."""
    folder = shutil.copytree(miniature("qwen3-embedder"), tmp_path / "model")
    graph = openvino.Core().read_model(miniature("qwen3-embedder") / "openvino_model.xml")
    mask = next(op for op in graph.get_ops() if op.get_type_name() == "ScaledDotProductAttention").input(3)
    mask.replace_source_output(openvino.opset13.maximum(*[mask.get_source_output()] * 2).output(0))
    openvino.save_model(graph, folder / "openvino_model.xml", compress_to_fp16=False)
    assert Embedder(plan_of(settings_of(folder, EMBEDDINGS, "NPU"), 32768)).limits.max_prompt == 1024
    assert vectors(folder, "NPU") == nearly(vectors(folder, pooling="LAST"))


def test_an_encoder_embeds_several_texts_on_an_npu():
    folder = pulled("embeddings")
    assert vectors(folder, "NPU", pooling="MEAN") == nearly(vectors(folder, pooling="MEAN"))


@pytest.mark.parametrize("name", ["encoder", "qwen3-classifier", "classifier-with-other-padding"])
def test_a_reranker_on_an_npu(name):
    folder = pulled("rerank") if name == "encoder" else miniature(name)
    assert scores(folder, "NPU") == nearly(scores(folder))


@pytest.mark.parametrize(("name", "reason"), [("qwen3-classifier", "padding"), ("qwen3", "stateful")])
def test_a_reranker_that_an_npu_cannot_run_is_refused(name, reason, tmp_path):
    with pytest.raises(SetupError, match=reason):
        scores(with_config(name, tmp_path, pad_token_id=None), "NPU")
