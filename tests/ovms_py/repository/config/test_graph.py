import json
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ovms_py.errors import SetupError
from ovms_py.kinds import EMBEDDINGS, RERANK, TEXT
from ovms_py.repository.config.graph import Graph, read_graph, write_graph
from ovms_py.repository.config.model_settings import model_settings
from ovms_py.repository.recognition import NotServed
from ovms_py.settings import DraftSettings, ModelSettings, SchedulerSettings
from tests.support.fuzzing import fuzzed
from tests.support.saved import ENCODINGS, damaged

# In the manner of a file that OVMS wrote and a person then edited.
GRAPH = """\
# OVMS_GRAPH_QUEUE_MAX_SIZE: 4
input_stream: "HTTP_REQUEST_PAYLOAD:input"
node: {
  calculator: "HttpLLMCalculator"
  input_stream: ["LOOPBACK:loopback", "HTTP_REQUEST_PAYLOAD:input"]
  input_stream_info: { tag_index: 'LOOPBACK:0', back_edge: true }
  node_options: { [type.googleapis.com / mediapipe.LLMCalculatorOptions]: {
      models_path: "./", device: "GPU", max_num_seqs:16, cache_size: 2,  # für "Gäste" {
      plugin_config: '{"KV_CACHE_PRECISION": "u8",'
                     ' "prompt_lookup": true}',
      pipeline_type: LM_CB;
      tool_parser: "hermes3", enable_prefix_caching: True,
      draft_models_path: "draft" draft_cache_size: 1 draft_device: "CPU"
      cache_eviction_config: { start_size: 64, recent_size: 256, max_cache_size: 1024 aggregation_mode: SUM
                               kv_crush_config < budget: 2 anchor_point_mode: MEAN > }
      sparse_attention_config { mode: XATTENTION xattention_threshold: 0.8 }
      from_the_future { level: -1 }
      # max_tokens_limit: 100
  } }
  input_stream_handler { options { [mediapipe.SyncSetInputStreamHandlerOptions.ext] { sync_set {} } } }
}
"""


@pytest.fixture
def path(tmp_path):
    (tmp_path / "openvino_model.xml").touch()
    return tmp_path / "graph.pbtxt"


def read(path, text):
    path.write_text(text, encoding="utf-8")
    return read_graph(path)


@pytest.mark.parametrize("encode", ENCODINGS.values(), ids=ENCODINGS)
def test_every_setting_is_read_however_the_file_was_saved(path, encode):
    path.write_bytes(encode(GRAPH))
    eviction = {"start_size": 64, "recent_size": 256, "max_cache_size": 1024, "aggregation_mode": "SUM"}
    shared = {
        "max_num_seqs": 16,
        "cache_eviction_config": eviction | {"kv_crush_config": {"budget": 2, "anchor_point_mode": "MEAN"}},
        "sparse_attention_config": {"mode": "XATTENTION", "xattention_threshold": 0.8},
    }
    assert model_settings("m", path.parent, read_graph(path), Path("cache")) == ModelSettings(
        name="m",
        path=path.parent,
        device="GPU",
        plugin_config={"KV_CACHE_PRECISION": "u8", "prompt_lookup": True, "CACHE_DIR": "cache"},
        pipeline_type="LM_CB",
        scheduler=SchedulerSettings(cache_size=2, **shared),
        draft=DraftSettings(path.parent / "draft", "CPU", scheduler=SchedulerSettings(cache_size=1, **shared)),
        tool_parser="hermes3",
    )


def test_prefix_caching_is_off_in_a_graph_that_does_not_mention_it(path):
    graph = read(path, GRAPH.replace("enable_prefix_caching: True,", ""))
    assert not model_settings("m", path.parent, graph, None).scheduler.enable_prefix_caching


def test_unknown_fields_are_named_with_their_lines(path):
    assert read(path, GRAPH.replace("tool_parser", "tool_parsr")).warnings == [
        f"{path}:12: tool_parsr has no effect here. Did you mean tool_parser?",
        f"{path}:17: from_the_future has no effect here.",
    ]


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (r'"..\\new\\tiny"', "../new/tiny"),
        (r'"..\new\tiny"', "../new/tiny"),
        (r'"users\135M\x"', "users/135M/x"),
        (r'"models\360M"', "models/360M"),
        (r'"models\2026"', "models/2026"),
        (r'"caf\303\251"', "café"),
        (r'"it\'s"', "it's"),
        (r'".\"', "."),
    ],
)
def test_backslash_paths(path, written, meant):
    graph = read(path, GRAPH.replace('"draft" draft_cache_size: 1 draft_device: "CPU"', written))
    assert model_settings("m", path.parent, graph, None).draft.path.resolve() == (path.parent / meant).resolve()


@pytest.mark.parametrize(
    ("old", "new", "line", "cause"),
    [
        ("max_num_seqs:16", "max_num_seqs:many", 8, "max_num_seqs: Couldn't parse integer: many"),
        ("cache_size: 2", "cache_size: -2", 8, "cache_size: Value out of range"),
        ('"GPU"', "GPU", 8, "device: Expected string"),
        ('"GPU"', "“GPU”", 8, "expected a value for device, found '“'"),
        ("LM_CB", "FAST", 11, "pipeline_type must be one of LM, VLM, LM_CB"),
        ("LM_CB;", "LM_CB cache_size: 3", 11, 'should not have multiple "cache_size"'),
        ('"hermes3"', '"hermes3', 12, "a string has no closing quote"),
        ("budget: 2", "budgie: 2", 15, 'no field named "budgie"'),
        ("start_size: 64,", "", 7, "cache_eviction_config.start_size must be set"),
        ('models_path: "./",', "", 7, "models_path must be set"),
        ("true}'", "True}'", 9, "plugin_config is not valid JSON"),
        ("  } }\n  input", "  }\n  input", 21, 'expected "}", found the end of the file'),
        ("LLMCalculatorOptions", "Options", 3, "the node has no LLMCalculatorOptions"),
        (GRAPH, "", 1, "no node"),
        (GRAPH, "a {" * 10_000, 1, "nested too deeply"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_broken_graph_gets_file_line_and_cause(path, old, new, line, cause):
    with pytest.raises(SetupError) as raised:
        read(path, GRAPH.replace(old, new))
    assert str(raised.value).startswith(f"{path}:{line}: ")
    assert cause in str(raised.value)


def test_other_calculators_are_refused_by_name(path):
    with pytest.raises(NotServed, match="ImageGenCalculator"):
        read(path, GRAPH.replace("HttpLLMCalculator", "ImageGenCalculator"))


def test_writing_changes_only_the_given_fields(path):
    path.write_bytes(ENCODINGS["utf-16"](GRAPH))
    path.chmod(0o640)
    mode = path.stat().st_mode
    write_graph(path, TEXT, {"device": "NPU", "max_tokens_limit": 7})
    expected = GRAPH.replace('"GPU"', '"NPU"').replace("limit: 100\n", "limit: 100\n    max_tokens_limit: 7\n")
    assert path.read_bytes() == expected.encode()
    assert path.stat().st_mode == mode
    assert {file.name for file in path.parent.iterdir()} == {"graph.pbtxt", "openvino_model.xml"}


@pytest.mark.parametrize("encode", ENCODINGS.values(), ids=ENCODINGS)
def test_what_ovms_does_not_know_is_kept_in_comments(path, encode):
    own = {"max_context": 99, "text_only": True, "cache_size": 2.5}
    for options in ({"models_path": "./", "max_context": 1, "cache_size": 0.5}, own):
        write_graph(path, TEXT, options)
    text = path.read_text()
    path.write_bytes(encode(text))
    assert read_graph(path) == Graph(TEXT, {"models_path": "./"} | own, [])
    assert read(path, re.sub("#.*", "", text)).options == {"models_path": "./", "cache_size": 3}
    assert "cache_size: 3\n" in text
    assert read(path, text.replace("cache_size: 3", "cache_size: 8")).options["cache_size"] == 8
    assert "Did you mean max_context?" in read(path, text.replace("max_context", "max_contxt")).warnings[0]
    write_graph(path, TEXT, {"cache_size": 3.0})
    assert read_graph(path).options["cache_size"] == 3


def test_retrieval_graphs_use_ovms_field_names(path):
    options = {"models_path": "./", "device": "GPU", "pooling": "LAST", "normalize_embeddings": False, "truncate": True}
    write_graph(path, EMBEDDINGS, options)
    assert 'target_device: "GPU"' in path.read_text()
    assert model_settings("m", path.parent, read_graph(path), None) == ModelSettings(
        "m",
        path.parent,
        EMBEDDINGS,
        "GPU",
        scheduler=SchedulerSettings(enable_prefix_caching=False),
        pooling="LAST",
        normalize=False,
        truncate=True,
    )


def test_a_rerankers_limits(path):
    write_graph(path, RERANK, {"models_path": "./", "max_allowed_chunks": 7, "max_position_embeddings": 128})
    model = model_settings("m", path.parent, read_graph(path), None)
    assert (model.max_allowed_chunks, model.max_context) == (7, 128)


def test_an_older_calculator_without_its_models_is_told_where_they_belong(path):
    with pytest.raises(SetupError, match=r"rerank/1/model\.xml or tokenizer/1/model\.xml"):
        read(path, 'node { calculator: "RerankCalculator" }')


def test_an_older_embedder_gives_the_vectors_that_ovms_gave(path):
    path.with_name("openvino_model.xml").unlink()
    for part in ("embeddings/1", "embeddings/2", "tokenizer/1"):
        (path.parent / part).mkdir(parents=True)
        (path.parent / part / "model.xml").touch()
    assert read(path, 'node { calculator: "EmbeddingsCalculator" }').options["pooling"] == "CLS"
    entry = {"name": "embeddings", "model_version_policy": {"specific": {"versions": [1]}}}
    path.with_name("subconfig.json").write_text(json.dumps({"model_config_list": [{"config": entry}]}))
    with pytest.raises(SetupError, match="rules out embeddings/2"):
        read_graph(path)


@fuzzed(100)
@given(st.text(), st.dictionaries(st.text(), st.text() | st.integers() | st.booleans(), max_size=3))
def test_any_text_that_is_written_is_read_back(tmp_path_factory, parser, properties):
    path = tmp_path_factory.getbasetemp() / "round-trip.pbtxt"
    options = {"models_path": "./", "tool_parser": parser, "plugin_config": properties}
    write_graph(path, TEXT, options)
    assert read_graph(path).options == options


@fuzzed(100)
@given(damaged(GRAPH))
def test_a_damaged_graph_is_read_or_refused_and_never_crashes(tmp_path_factory, data):
    path = tmp_path_factory.getbasetemp() / "damaged.pbtxt"
    path.write_bytes(data)
    try:
        graph = read_graph(path)
    except SetupError as error:
        assert str(error).startswith(str(path))
    else:
        write_graph(path, graph.kind, {"best_of_limit": 3})
        assert read_graph(path).options == {**graph.options, "best_of_limit": 3}


@pytest.mark.parametrize("written", [r"\\nas\share\chat", r"\\\\nas\\share\\chat"])
def test_a_network_path_keeps_both_its_backslashes(tmp_path, written):
    path = tmp_path / "graph.pbtxt"
    write_graph(path, TEXT, {"models_path": "HERE"})
    path.write_text(path.read_text().replace("HERE", written))
    assert read_graph(path).options["models_path"] == "//nas/share/chat"


@pytest.mark.parametrize(
    ("options", "caches"),
    [({"device": "auto:npu,cpu"}, True), ({"device": "NPU", "enable_prefix_caching": False}, False), ({}, False)],
)
def test_an_npus_own_property_turns_prefix_caching_on_unless_the_graph_says_otherwise(path, options, caches):
    properties = {"DEVICE_PROPERTIES": {"NPU": {"NPUW_LLM_ENABLE_PREFIX_CACHING": True}}}
    graph = Graph(TEXT, {"models_path": "./", "plugin_config": properties, **options})
    assert model_settings("m", path.parent, graph, None).scheduler.enable_prefix_caching is caches


@pytest.mark.parametrize("nested", [5, {"NPU": "fast"}])
def test_malformed_device_properties_are_named(path, nested):
    with pytest.raises(SetupError, match="DEVICE_PROPERTIES in plugin_config must look like"):
        model_settings(
            "m", path.parent, Graph(TEXT, {"models_path": "./", "plugin_config": {"DEVICE_PROPERTIES": nested}}), None
        )
