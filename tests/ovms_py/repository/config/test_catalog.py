import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given

from ovms_py.errors import SetupError
from ovms_py.kinds import EMBEDDINGS, RERANK, TEXT
from ovms_py.repository.config.catalog import CatalogReader, list_models
from ovms_py.repository.config.config_json import add_model, read_config, remove_model
from ovms_py.repository.config.graph import write_graph
from ovms_py.repository.recognition import recognise
from tests.support.fuzzing import fuzzed
from tests.support.saved import ENCODINGS, damaged

CONFIG = r"""{
  "model_config_list": [
    {"config": {"name": "acme/chat"}},
    {"config": {"name": "Bücher", "base_path": "acme\\bert"}}
  ],
  "mediapipe_config_list": [{"name": "coder", "base_path": "acme/chat", "graph_path": "gpu.pbtxt"}],
  "monitoring": {"metrics": {"enable": true, "metrics_list": ["ovms_current_graphs"]}}
}
"""


def make(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def fill(repository):
    make(repository, "acme/chat/openvino_model.xml", "acme/bert/openvino_model.xml")
    write_graph(repository / "acme/chat/graph.pbtxt", TEXT, {"models_path": "./"})
    write_graph(repository / "acme/chat/gpu.pbtxt", TEXT, {"models_path": "./", "device": "GPU"})
    write_graph(repository / "acme/bert/graph.pbtxt", RERANK, {"models_path": "./"})
    return repository / "config.json"


@pytest.fixture
def config(tmp_path):
    return fill(tmp_path)


def listing(config, *entries):
    config.write_text(json.dumps({"model_config_list": [{"config": entry} for entry in entries]}))
    return CatalogReader(config)


@pytest.mark.parametrize("backslash", ["\\\\", "\\", "/../acme\\..\\acme\\"])
@pytest.mark.parametrize("encode", ENCODINGS.values(), ids=ENCODINGS)
def test_both_lists_are_read_however_the_file_was_saved(config, encode, backslash):
    config.write_bytes(encode(CONFIG.replace("\\\\", backslash)))
    assert [(model.name, model.path, model.kind, model.device) for model in CatalogReader(config)().models] == [
        ("acme/chat", config.parent / "acme/chat", TEXT, None),
        ("Bücher", config.parent / "acme/bert", RERANK, None),
        ("coder", config.parent / "acme/chat", TEXT, "GPU"),
    ]
    assert read_config(config).monitoring.metrics.metrics_list == ["ovms_current_graphs"]


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (CONFIG.replace('bert"}}', 'bert"}},').encode(), ':5: JSON allows no comma before "]"'),
        (CONFIG.replace('chat"}},', 'chat"}}').encode(), ":4: Expecting ',' delimiter"),
        (CONFIG.replace("  ],", "  ], // old").encode(), ":5: JSON allows no comments"),
        (CONFIG.encode("cp1252"), ":4: this is not valid UTF-8"),
        (b"", ":1: the file is empty"),
        (CONFIG.replace('"Bücher"', "7").encode(), ": model_config_list[1].config.name must be a string"),
        (CONFIG.replace("Bücher", "a\\nb").encode(), ": model_config_list[1].config.name must be printable"),
        (CONFIG.replace("mediapipe_", "model_").encode(), ': "model_config_list" is given twice'),
        (CONFIG.replace('"name": "coder", ', "").encode(), ": mediapipe_config_list[0].name is missing"),
        (CONFIG.replace("true", '"true"').encode(), ": monitoring.metrics.enable must be true or false"),
        (b'{"model_config_list": {}}', ": model_config_list must be a list"),
        (b'{"model_config_list": ["a"]}', ": model_config_list[0] must be an object"),
        (b"[]", ": the top level must be an object"),
        (b'{"architectures": []}', " has no model_config_list"),
        (b"[" * 100_000, ": maximum recursion depth"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_config_gets_file_place_and_cause(config, data, said):
    config.write_bytes(data)
    with pytest.raises(SetupError) as raised:
        CatalogReader(config)()
    assert str(raised.value).startswith(f"{config}{said}")


def test_null_means_that_a_key_is_absent(config):
    listed = [{"config": {"name": "acme/chat", "base_path": None, "graph_path": None}}]
    config.write_text(json.dumps({"model_config_list": listed, "mediapipe_config_list": None, "monitoring": None}))
    assert [model.path for model in CatalogReader(config)().models] == [config.parent / "acme/chat"]


def test_what_is_not_served_is_refused_alone(config):
    root = config.parent
    make(root, "resnet/1/model.xml", "raw/model.safetensors", "one/m.gguf")
    make(root, "draw/graph.pbtxt", "broken/graph.pbtxt", "two/a.gguf", "two/b.gguf")
    make(root, "talk/openvino_encoder_model.xml", "talk/openvino_decoder_model.xml")
    write_graph(root / "talk/graph.pbtxt", TEXT, {"models_path": "./"})
    (root / "draw/graph.pbtxt").write_text('node { calculator: "ImageGenCalculator" }')
    reasons = {
        "resnet": "classic model",
        "talk": "encoder-decoder",
        "draw": "ImageGenCalculator",
        "raw": "PyTorch weights",
        "broken": "graph.pbtxt:1",
        "two": "several GGUF",
        "absent": "does not exist",
        "../outside": "leads out of the repository",
        "C:\\outside": "leads out of the repository",
        "s3": "remote storage",
    }
    entries = [{"name": name} | ({"base_path": "s3://bucket/m"} if name == "s3" else {}) for name in reasons]
    catalog = listing(config, *entries, {"name": "one"}, {"name": "b", "base_path": "two/b.gguf"})()
    assert [model.path for model in catalog.models] == [root / "one/m.gguf", root / "two/b.gguf"]
    assert catalog.refused.keys() == reasons.keys()
    for name, reason in reasons.items():
        assert reason in catalog.refused[name]


def test_edits_are_seen_and_warnings_are_given_once(config, caplog):
    read = listing(config, {"name": "acme/chat", "target_device": "NPU"}, {"name": "acme/chat"})
    assert read() == read()
    write_graph(config.parent / "acme/chat/graph.pbtxt", TEXT, {"device": "GPU"})
    assert [model.device for model in read().models] == ["GPU"]
    assert len(caplog.messages) == 2
    assert "target_device of acme/chat has no effect" in caplog.text and "more than once" in caplog.text


def test_a_mistyped_key_is_named(config, caplog):
    catalog = listing(config, {"name": "chat", "basepath": "acme/chat"})()
    assert catalog.refused["chat"].startswith("basepath of chat has no effect. Did you mean base_path?")
    beside = {"config": {"name": "acme/chat"}, "base_path": "x"}
    config.write_text(json.dumps({"model_config_list": [beside], "monitoring": {"metrics": {"enabled": True}}}))
    CatalogReader(config)()
    assert "Did you mean enable?" in caplog.text and 'belong inside "config"' in caplog.text
    config.write_text('{"models_config_list": []}')
    with pytest.raises(SetupError, match="Is models_config_list meant to be it"):
        read_config(config)


def test_editing_keeps_the_rest_of_the_file(config):
    document = json.loads(CONFIG) | {"custom_node_library_config_list": [{"name": "é", "base_path": "C:\\lib.dll"}]}
    config.write_bytes(ENCODINGS["utf-16"](json.dumps(document)))
    add_model(config, "new", "some/where")
    remove_model(config, "coder")
    document["model_config_list"].append({"config": {"name": "new", "base_path": "some/where"}})
    assert json.loads(config.read_text(encoding="utf-8")) == document | {"mediapipe_config_list": []}


def test_edits_that_race_all_count(config):
    names = [f"m{number}" for number in range(8)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: add_model(config, name, name), names))
    assert sorted(entry.name for entry in read_config(config).entries) == names


def test_listing_skips_drafts_unfinished_pulls_and_loops(config):
    root = config.parent
    make(root, "acme/chat/draft/graph.pbtxt", "acme/.big.partial/x/graph.pbtxt", "plain/openvino_model.xml", "a/b.txt")
    (root / "a/up").symlink_to(root)
    assert list_models(root) == ["acme/bert", "acme/chat", "plain"]


@pytest.mark.parametrize(
    ("name", "architecture", "files", "task"),
    [
        ("chat", "Qwen3ForCausalLM", [], TEXT),
        ("gpt2", "GPT2LMHeadModel", [], TEXT),
        ("glm", "ChatGLMModel", ["generation_config.json"], TEXT),
        ("bge", "BertModel", [], EMBEDDINGS),
        ("gte", "Qwen2ForCausalLM", ["modules.json"], EMBEDDINGS),
        ("Qwen3-Embedding-0.6B-int8-ov", "Qwen3ForCausalLM", [], EMBEDDINGS),
        ("ms-marco", "BertForSequenceClassification", ["modules.json"], RERANK),
        ("Qwen3-Reranker-0.6B", "Qwen3ForCausalLM", [], RERANK),
    ],
)
def test_the_task_is_inferred(tmp_path, name, architecture, files, task):
    make(tmp_path, *files)
    (tmp_path / "config.json").write_text(json.dumps({"architectures": [architecture]}))
    assert recognise(tmp_path, name) == task


@pytest.mark.parametrize("text", ["{", "[" * 100_000, f'{{"a": {"9" * 5000}}}'], ids=["cut", "deep", "long number"])
def test_an_unreadable_description_is_named(tmp_path, text):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(SetupError, match=r"config\.json"):
        recognise(tmp_path, "chat")


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (r"\\nas\share\chat", "//nas/share/chat"),
        (r"\\nas\team\chat", "//nas/team/chat"),
        (r"\\\\nas\\share\\chat", "//nas/share/chat"),
        (r"\\models\\chat", "/models/chat"),
        (r"\\B\u00fccher\\chat", "/Bücher/chat"),
    ],
)
def test_a_network_path_keeps_both_its_backslashes_through_an_edit(config, written, meant):
    config.write_text(CONFIG.replace(r"acme\\bert", written), encoding="utf-8")
    add_model(config, "new", "new")
    assert read_config(config).entries[1].base_path.replace("\\", "/") == meant


@pytest.fixture(scope="module")
def shared_config(tmp_path_factory):
    return fill(tmp_path_factory.mktemp("repository"))


@fuzzed(100)
@given(damaged(CONFIG))
def test_a_damaged_config_is_read_or_refused_and_never_crashes(shared_config, data):
    shared_config.write_bytes(data)
    try:
        catalog = CatalogReader(shared_config)()
    except SetupError as error:
        assert str(error).startswith(str(shared_config))
    else:
        add_model(shared_config, "added", "acme/chat")
        edited = CatalogReader(shared_config)()
        assert [model for model in edited.models if model.name != "added"] == catalog.models
        assert len(edited.models) == len(catalog.models) + 1
