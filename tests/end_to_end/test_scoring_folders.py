"""Embedders and rerankers in the folders that people have, against sentence-transformers."""

import json
import shutil

import numpy
import openvino
import pytest
import transformers
from openvino_tokenizers import convert_tokenizer
from sentence_transformers import CrossEncoder
from sentence_transformers.sentence_transformer.modules import Normalize

from ovms_py.kinds import EMBEDDINGS
from ovms_py.repository.config.graph import read_graph, write_graph
from scripts.support.launcher import serve, serve_model
from scripts.support.mock_hub import files_of, running_hub
from scripts.support.tested_models import EXACT, TESTED, pulled
from tests.conftest import SAME_ON_ANY_CPU
from tests.support.embedders import (
    TEXTS,
    add_modules,
    causal_embedder,
    dense,
    linked,
    reference_vectors,
    write_json,
)
from tests.support.miniatures import miniature, miniature_source

pytestmark = pytest.mark.slow

QUERY, DOCUMENTS = "python", ["Java is an island.", "Python is a programming language.", "A python is a large snake."]
# What OVMS's export script writes for an embedder by default.
FROM_OVMS = {"plugin_config": {"NUM_STREAMS": "1"}, "normalize_embeddings": True, "pooling": "CLS", "device": "CPU"}


def vectors(folder, *flags, texts=TEXTS):
    with serve_model(folder, *flags) as server:
        return numpy.array(
            [item.embedding for item in server.openai.embeddings.create(model="model", input=texts).data]
        )


def same_as(expected):
    return pytest.approx(expected, abs=1e-4)


def set_graph(folder, **options):
    properties = options.pop("plugin_config", {}) | {"INFERENCE_PRECISION_HINT": "f32"}
    write_graph(folder / "graph.pbtxt", EMBEDDINGS, {"models_path": "./", "plugin_config": properties} | options)


@pytest.fixture
def hub(tmp_path):
    with running_hub(tmp_path / "hub-home") as hub:
        yield hub


@pytest.mark.parametrize("pooling", [{"pooling_mode_max_tokens": True}, {"pooling_mode": "weightedmean"}], ids=str)
def test_a_pooling_that_a_graph_cannot_name(tmp_path, pooling):
    folder = add_modules(causal_embedder(tmp_path / "model"), pooling)
    assert vectors(folder, *SAME_ON_ANY_CPU) == same_as(reference_vectors(folder))


def test_real_weights_are_converted_with_their_dense_layer_and_prompt(tmp_path, hub):
    source = tmp_path / "source"
    transformers.AutoModel.from_pretrained(TESTED["embeddings"]).save_pretrained(source)
    transformers.AutoTokenizer.from_pretrained(TESTED["embeddings"]).save_pretrained(source)
    pooling = {"pooling_mode": ["cls", "max", "weightedmean"], "include_prompt": False}
    settings = {"prompts": {"ask": "query: "}, "default_prompt_name": "ask", "max_seq_length": 16}
    add_modules(source, pooling, dense(3 * 384), Normalize(), pooling_folder="pool", safetensors=False, **settings)
    expected = reference_vectors(source)

    pull = hub.pull(str(source), tmp_path / "models", "--model_name", "model", "--weight-format", "fp32")
    assert 'Check "vectors" passed: cosine 1.000' in pull.stderr
    shutil.rmtree(source)
    assert vectors(tmp_path / "models/model", *SAME_ON_ANY_CPU) == same_as(expected)


def test_a_ready_export_that_lacks_its_dense_layer_is_refused_until_it_is_pulled_again(tmp_path, hub):
    source = add_modules(causal_embedder(tmp_path / "source"), {"pooling_mode": "mean"}, dense())
    hub.models["acme/embedder"], folder = files_of(source), tmp_path / "models/acme/embedder"
    assert hub.pull("acme/embedder", tmp_path / "models").returncode == 0
    assert read_graph(folder / "graph.pbtxt").options["pooling"] == "MEAN"
    # As release 0.1 left it.
    shutil.rmtree(folder / "2_Dense", ignore_errors=True)
    (folder / "provenance.json").unlink()
    write_json(tmp_path / "config.json", {"model_config_list": [{"config": {"name": "m", "base_path": str(folder)}}]})
    with serve("--config_path", tmp_path / "config.json", "--load_on_demand") as server:
        refusal = server.http.post("/v1/embeddings", json={"model": "m", "input": "a"})
    assert refusal.is_error and "2_Dense" in refusal.text and "--overwrite_models" in refusal.text

    assert hub.pull("acme/embedder", tmp_path / "models", "--overwrite_models").returncode == 0
    assert vectors(folder, *SAME_ON_ANY_CPU) == same_as(reference_vectors(source))


@pytest.mark.parametrize("original", [miniature, miniature_source])
def test_an_unknown_module_is_refused_by_name_before_the_weights_come(tmp_path, hub, original):
    source = add_modules(linked(tmp_path / "source", original("qwen3-embedder")), {"pooling_mode": "mean"})
    listed = json.loads((source / "modules.json").read_text())
    write_json(source / "modules.json", [listed[0], {"path": "1_CNN", "type": "sentence_transformers.models.CNN"}])
    hub.models["acme/embedder"] = files_of(source)
    pull = hub.pull("acme/embedder", tmp_path / "models")
    assert pull.returncode and "sentence_transformers.models.CNN" in pull.stderr
    assert not [name for name in hub.downloads if name.endswith((".bin", ".safetensors"))]


def test_the_pooling_that_an_earlier_pull_wrote_yields_to_the_models_but_a_flag_does_not(tmp_path):
    switches = {"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True}
    folder = add_modules(causal_embedder(tmp_path / "model"), switches)
    set_graph(folder, pooling="MEAN")
    assert vectors(folder) == same_as(reference_vectors(folder))
    mean = add_modules(causal_embedder(tmp_path / "mean"), {"pooling_mode": "mean"})
    assert vectors(folder, "--pooling", "MEAN", *SAME_ON_ANY_CPU) == same_as(reference_vectors(mean))


@pytest.mark.parametrize(
    ("options", "mode"),
    [
        ({}, "lasttoken"),
        (FROM_OVMS, "lasttoken"),
        (FROM_OVMS | {"pooling": "MEAN"}, "mean"),
        ({"pooling": "CLS"}, "cls"),
    ],
    ids=["no setting", "OVMS's default", "chosen in OVMS", "chosen"],
)
def test_a_causal_embedder_with_no_record_of_its_pooling(tmp_path, options, mode):
    set_graph(folder := causal_embedder(tmp_path / "model"), **options)
    expected = reference_vectors(add_modules(causal_embedder(tmp_path / "reference"), {"pooling_mode": mode}))
    assert vectors(folder) == same_as(expected)


def as_ovms_exports(folder, own_export, source, keeps_json):
    """Its script exports the same graph as we do, and then this tokenizer."""
    linked(folder, own_export)
    for file in folder.glob("*tokenizer*"):
        file.unlink()
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    tokenizer.model_max_length = 16000
    tokenizer.save_pretrained(folder)
    openvino.save_model(convert_tokenizer(tokenizer, add_special_tokens=False), folder / "openvino_tokenizer.xml")
    if not keeps_json:
        (folder / "tokenizer.json").unlink()
    return folder


@pytest.mark.parametrize("layout", ["bert", "xlm-roberta"])
def test_a_reranker_from_ovms_scores_as_our_own_export(tmp_path, layout):
    if layout == "bert":
        own, source, tolerance = pulled("rerank"), TESTED["rerank"], 0.03  # 8-bit weights
    else:
        own, source, tolerance = miniature(f"{layout}-classifier"), miniature_source(f"{layout}-classifier"), 0.01
    folders = {name: as_ovms_exports(tmp_path / name, own, source, name == "json") for name in ("json", "xml")}
    entries = [{"config": {"name": name, "base_path": str(path)}} for name, path in (folders | {"own": own}).items()]
    write_json(tmp_path / "config.json", {"model_config_list": entries})

    with serve("--config_path", tmp_path / "config.json") as server:

        def rerank(name, documents):
            return server.http.post("/v3/rerank", json={"model": name, "query": QUERY, "documents": documents}).json()

        def scores(name):
            results = sorted(rerank(name, DOCUMENTS)["results"], key=lambda result: result["index"])
            return [result["relevance_score"] for result in results]

        logits = CrossEncoder(str(source)).predict([(QUERY, text) for text in DOCUMENTS], activation_fn=lambda x: x)
        assert scores("own") == pytest.approx(1 / (1 + numpy.exp(-logits)), abs=tolerance)
        too_long = ["a " * 1000]
        for name in folders:
            assert scores(name) == scores("own")
            assert rerank(name, too_long) == rerank("own", too_long) | {"model": name}


def as_ovms_once_exported(folder, own_export, source, kind, options=""):
    """For its older calculators: two classic models, which record the config files inside them."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    graphs = {
        kind: (openvino.Core().read_model(own_export / "openvino_model.xml"), "config.json"),
        "tokenizer": (convert_tokenizer(tokenizer, add_special_tokens=kind == "embeddings"), "tokenizer_config.json"),
    }
    for part, (graph, config) in graphs.items():
        for key, value in json.loads((own_export / config).read_text()).items():
            graph.set_rt_info(str(value), ["model_info", key])
        if "xlm" in folder.name:  # as in the tokenizers of 2024
            graph.set_rt_info("", "processed_post_processor_template")
        (folder / part / "2").mkdir(parents=True)
        (folder / part / "2/model.xml").write_text("an earlier version")
        openvino.save_model(graph, folder / part / "10/model.xml", compress_to_fp16=False)
    name = f"{kind.title()}Calculator"
    options = options and f"node_options: {{ [type.googleapis.com / mediapipe.{name}Options]: {{ {options} }} }}"
    sessions = 'node { calculator: "OpenVINOModelServerSessionCalculator" }\n' * 2
    (folder / "graph.pbtxt").write_text(f'{sessions}node {{ calculator: "{name}" {options} }}')
    listed = [
        {"name": "t", "base_path": "tokenizer"},
        {"name": "m", "base_path": kind, "target_device": "CPU", "plugin_config": {"NUM_STREAMS": 1, **EXACT}},
    ]
    write_json(folder / "subconfig.json", {"model_config_list": [{"config": entry} for entry in listed]})


def test_the_graphs_and_folders_of_ovmss_older_calculators(tmp_path):
    rerankers = {"bert": (pulled("rerank"), TESTED["rerank"])}
    rerankers["xlm"] = miniature("xlm-roberta-classifier"), miniature_source("xlm-roberta-classifier")
    for name, paths in rerankers.items():
        as_ovms_once_exported(tmp_path / name, *paths, "rerank", "max_allowed_chunks: 3" if name == "bert" else "")
    options = "normalize_embeddings: false, pooling: MEAN"
    as_ovms_once_exported(tmp_path / "embedder", pulled("embeddings"), TESTED["embeddings"], "embeddings", options)
    entries = [{"name": name, "base_path": name} for name in (*rerankers, "embedder")]
    write_json(tmp_path / "config.json", {"mediapipe_config_list": entries, "model_config_list": []})

    with serve("--config_path", tmp_path / "config.json") as server:

        def rerank(name, texts):
            return server.http.post("/rerank", json={"model": name, "query": QUERY, "texts": texts, "raw_scores": True})

        for name, (_, source) in rerankers.items():
            logits = CrossEncoder(str(source)).predict([(QUERY, text) for text in DOCUMENTS], activation_fn=lambda x: x)
            scores = [rank["score"] for rank in sorted(rerank(name, DOCUMENTS).json(), key=lambda rank: rank["index"])]
            assert scores == pytest.approx(logits, abs=0.3 if name == "bert" else 0.01)  # 8-bit weights
        assert rerank("xlm", ["a " * 1600]).is_success
        assert "more than 3 chunks" in rerank("bert", ["a " * 1600]).text
        assert server.openai.embeddings.create(model="embedder", input="a " * 900).usage.total_tokens == 512
        reply = server.openai.embeddings.create(model="embedder", input=TEXTS)
    found = numpy.array([item.embedding for item in reply.data])
    lengths = numpy.linalg.norm(found, axis=1)
    assert lengths.min() > 2
    assert (found * reference_vectors(TESTED["embeddings"])).sum(1) / lengths == pytest.approx(1, abs=0.005)

    graph = tmp_path / "embedder/graph.pbtxt"
    before, text = read_graph(graph), graph.read_text()
    assert (before.options["device"], before.options["plugin_config"]["NUM_STREAMS"]) == ("CPU", 1)
    write_graph(graph, EMBEDDINGS, {"max_context": 64})
    assert read_graph(graph).options == {**before.options, "max_context": 64}
    assert graph.with_name("graph.pbtxt.previous").read_text() == text
