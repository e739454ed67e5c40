"""--pull against a hub on loopback, with faults injected into the real process."""

import json
import signal
import sys

import numpy
import psutil
import pytest
import safetensors.numpy
from tokenizers import Regex, Tokenizer, pre_tokenizers

from ovms_py.cli.inspection import inspect
from ovms_py.kinds import TEXT
from ovms_py.model_files.provenance import Provenance, read_provenance
from ovms_py.repository.config.catalog import list_models
from ovms_py.repository.config.graph import read_graph, write_graph
from ovms_py.settings import ModelSettings
from scripts.support.launcher import serve
from scripts.support.mock_hub import READY, files_of, running_hub
from scripts.support.processes import is_running, wait_until
from tests.support.gguf_files import stand_in

pytestmark = pytest.mark.slow

NAME = "acme/chat"
PYTORCH = {"config.json": READY["config.json"], "model.safetensors": b"weights"}
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and limits")


@pytest.fixture
def hub(tmp_path):
    with running_hub(tmp_path / "hub-home") as hub:
        hub.models[NAME] = dict(READY)
        yield hub


@pytest.fixture
def repository(tmp_path):
    return tmp_path / "my models"


def complaint(result):
    """What a failed pull says besides its log: one or two lines."""
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    text = result.stderr.partition("ovms-py: ")[2].strip()
    assert 1 <= len(text.splitlines()) <= 2, result.stderr
    return text


def graph_text(tmp_path, **options):
    write_graph(tmp_path / "made.pbtxt", TEXT, {"models_path": "./", **options})
    return b"# Tuned by its publisher\n" + (tmp_path / "made.pbtxt").read_bytes()


def test_a_ready_model_is_taken_as_it_is_and_then_needs_no_hub(hub, repository):
    unneeded = ("model.safetensors", "modeling.py", "onnx/model.onnx", "openvino/config.json", "../escape.json")
    hub.models[NAME] |= dict.fromkeys(unneeded, b"x")
    assert hub.pull(NAME, repository, "--target_device", "GPU").returncode == 0
    pulled = files_of(repository / NAME)
    assert pulled == READY | {name: pulled[name] for name in ("graph.pbtxt", "provenance.json")}
    assert read_provenance(repository / NAME) == Provenance(NAME, hub.revision(NAME), [])
    assert sorted(hub.downloads) == sorted(READY)
    assert not list(repository.rglob("*.partial"))

    requests = hub.requests
    assert hub.pull(NAME, repository, "--max_num_seqs", "4").returncode == 0
    assert hub.requests == requests
    expected = {"models_path": "./", "enable_prefix_caching": True, "device": "GPU", "max_num_seqs": 4}
    assert read_graph(repository / NAME / "graph.pbtxt").options == expected


def test_a_publishers_graph_is_kept(hub, repository, tmp_path):
    hub.models[NAME]["graph.pbtxt"] = graph_text(tmp_path, tool_parser="hermes3")
    assert hub.pull(NAME, repository).returncode == 0
    assert hub.models[NAME].items() <= files_of(repository / NAME).items()


@pytest.mark.parametrize("options", [{"models_path": "../../other"}, {"plugin_config": {"EXTENSIONS": ["a.bin"]}}])
def test_a_graph_that_leaves_its_folder_or_loads_code_is_set_aside(hub, repository, tmp_path, options):
    hub.models[NAME]["graph.pbtxt"] = graph_text(tmp_path, **options)
    assert "set aside" in hub.pull(NAME, repository).stderr
    assert read_graph(repository / NAME / "graph.pbtxt").options == {"models_path": "./", "enable_prefix_caching": True}
    assert (repository / NAME / "graph.pbtxt.orig").read_bytes() == hub.models[NAME]["graph.pbtxt"]


def test_a_draft_model_goes_inside_the_main_one(hub, repository):
    hub.models["acme/tiny"] = READY | {"openvino_model.bin": b"small"}
    assert hub.pull(NAME, repository, "--draft_source_model", "acme/tiny").returncode == 0
    assert (repository / NAME / "acme-tiny/openvino_model.bin").read_bytes() == b"small"
    assert read_graph(repository / NAME / "graph.pbtxt").options["draft_models_path"] == "acme-tiny"
    assert list_models(repository) == [NAME]


def test_only_the_named_gguf_and_its_parts_are_fetched(hub, repository):
    parts = ["q8/m-00001-of-00002.gguf", "q8/m-00002-of-00002.gguf"]
    hub.models[NAME] = {name: stand_in(name.encode()) for name in ["m-q4.gguf", "m-q5.gguf", *parts]}
    assert "It has: m-q4.gguf, m-q5.gguf" in complaint(hub.pull(f"{NAME}:Q2_K", repository))
    assert parts[0] in complaint(hub.pull(NAME, repository, "--gguf_filename", parts[1]))
    for name in (parts[0], "m-q4.gguf"):
        assert hub.pull(NAME, repository, "--gguf_filename", name).returncode == 0
        assert read_graph(repository / NAME / "graph.pbtxt").options["models_path"] == name
    assert hub.downloads == [*parts, "m-q4.gguf"]
    records = {f"{name}.provenance.json" for name in (parts[0], "m-q4.gguf")}
    assert set(files_of(repository / NAME)) == {*parts, "m-q4.gguf", "graph.pbtxt", *records}
    assert read_provenance(repository / NAME / "m-q4.gguf").revision == hub.revision(NAME)


def test_a_gated_model_needs_the_token(hub, repository):
    hub.gated[NAME] = "made-up-token"
    assert "set HF_TOKEN" in complaint(hub.pull(NAME, repository))
    hub.env["HF_TOKEN"] = "made-up-token"
    assert hub.pull(NAME, repository).returncode == 0


@pytest.mark.parametrize(
    ("files", "said"),
    [
        (None, "Check the spelling"),
        ({"README.md": b"Soon."}, "holds no OpenVINO, GGUF or PyTorch weights"),
        ({"model_index.json": b"{}"}, "image generation"),
        (PYTORCH | {"config.json": b'{"is_encoder_decoder": true}'}, "encoder-decoder"),
    ],
)
def test_what_cannot_be_served_is_refused_before_its_weights_are_fetched(hub, repository, files, said):
    hub.models[NAME] = files
    assert said in complaint(hub.pull(NAME, repository))
    assert set(hub.downloads) <= {"config.json"}
    assert not list(repository.rglob("*.partial"))
    assert not (repository / NAME).exists()


def test_a_reranker_on_a_causal_model_is_refused_before_its_weights_are_fetched(hub, repository):
    hub.models["acme/Big-Reranker"] = PYTORCH
    assert "no scoring head" in complaint(hub.pull("acme/Big-Reranker", repository))
    assert hub.downloads == ["config.json"]


def test_a_hub_that_is_down_is_named(hub, repository):
    hub.shutdown()
    hub.server_close()
    assert hub.env["HF_ENDPOINT"] in complaint(hub.pull(NAME, repository))


def test_an_exporter_that_cannot_be_set_up_is_named_before_the_weights_are_fetched(hub, repository, tmp_path):
    hub.models[NAME] = PYTORCH
    hub.env |= {"XDG_CACHE_HOME": str(tmp_path / "cache"), "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path)}
    lean = [sys.executable, "-c", "import sys; sys.modules['optimum'] = None; import ovms_py.cli as c; c.main()"]
    assert 'pip install "ovms-py[export]"' in complaint(hub.pull(NAME, repository, command=lean))
    assert "model.safetensors" not in hub.downloads


@posix_only
@pytest.mark.parametrize("signal_name", ["SIGKILL", "SIGINT"])
def test_a_killed_pull_leaves_no_model_and_the_next_goes_on(hub, repository, signal_name):
    hub.stall_at = "openvino_tokenizer.bin"
    hub.models[NAME][hub.stall_at] = bytes(range(251)) * 1000
    process = hub.start_pull(NAME, repository, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    assert hub.stalled.wait(120)
    wait_until(lambda: any(path.stat().st_size for path in repository.rglob(f"{hub.stall_at}.incomplete")))
    process.send_signal(getattr(signal, signal_name))
    assert "Traceback" not in process.communicate()[1]
    assert list_models(repository) == []
    assert not (repository / NAME).exists()

    hub.go_on.set()
    assert hub.pull(NAME, repository).returncode == 0
    assert hub.models[NAME].items() <= files_of(repository / NAME).items()
    assert hub.downloads.count("openvino_model.bin") == 1
    assert hub.starts[hub.stall_at] > 0, "it goes on in mid-file"
    assert [path.name for path in (repository / "acme").iterdir()] == ["chat"]


def test_racing_pulls_fetch_once(hub, repository):
    hub.stall_at = "openvino_model.bin"
    first = hub.start_pull(NAME, repository)
    assert hub.stalled.wait(120)
    second = hub.start_pull(NAME, repository)
    assert "Waiting for another pull" in second.stderr.readline()
    hub.go_on.set()
    for process in (first, second):
        process.communicate()
        assert process.returncode == 0
    assert sorted(hub.downloads) == sorted(READY)
    assert READY.items() <= files_of(repository / NAME).items()


@posix_only
def test_a_full_disk_keeps_the_old_model_and_frees_what_was_fetched(hub, repository):
    import resource

    assert hub.pull(NAME, repository).returncode == 0
    before = files_of(repository / NAME)
    hub.models[NAME]["openvino_model.bin"] = b"newer" * 10_000

    def limit_writes():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    assert "No room" in complaint(hub.pull(NAME, repository, "--overwrite_models", preexec_fn=limit_writes))
    hub.claimed_sizes["openvino_model.bin"] = 10**18
    assert "EB are needed" in complaint(hub.pull(NAME, repository, "--overwrite_models"))
    assert files_of(repository / NAME) == before
    assert not list(repository.rglob("*.partial"))

    hub.claimed_sizes.clear()
    assert hub.pull(NAME, repository, "--overwrite_models").returncode == 0
    assert (repository / NAME / "openvino_model.bin").read_bytes() == b"newer" * 10_000


def test_a_pull_killed_between_its_two_renames_gets_the_old_model_back(hub, repository):
    assert hub.pull(NAME, repository).returncode == 0
    (repository / "acme/.chat.partial").mkdir()
    (repository / NAME).rename(repository / "acme/.chat.partial/replaced")
    hub.models.clear()
    assert hub.pull(NAME, repository).returncode == 0
    assert READY.items() <= files_of(repository / NAME).items()


def test_a_folder_with_other_files_is_not_replaced(hub, repository):
    (repository / NAME).mkdir(parents=True)
    (repository / NAME / "notes.txt").write_text("mine")
    assert "Move that folder" in complaint(hub.pull(NAME, repository, "--overwrite_models"))
    assert files_of(repository / NAME) == {"notes.txt": b"mine"}


def tiny_llama(tokenizer_folder, marker):
    """A PyTorch repository of one random layer, which also offers code that would write `marker`."""
    width, vocabulary = 32, json.loads((tokenizer_folder / "config.json").read_bytes())["vocab_size"]
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "tie_word_embeddings": True}
    config |= {"hidden_size": width, "intermediate_size": width, "num_hidden_layers": 1, "num_attention_heads": 1}
    config |= {"vocab_size": vocabulary, "auto_map": {"AutoModelForCausalLM": "custom.Model"}}
    layer = {f"self_attn.{name}_proj": (width, width) for name in "qkvo"}
    layer |= {f"mlp.{name}_proj": (width, width) for name in ("gate", "up", "down")}
    layer |= {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
    shapes = {"embed_tokens": (vocabulary, width), "norm": (width,)} | {f"layers.0.{k}": v for k, v in layer.items()}
    random = numpy.random.default_rng(0)
    weights = {f"model.{name}.weight": random.standard_normal(shape, numpy.float32) for name, shape in shapes.items()}
    # Like Granite's, it cuts text by a pattern of its own, which the class that its config names does not know.
    tokenizer = Tokenizer.from_file(str(tokenizer_folder / "tokenizer.json"))
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(r"\S{1,3}|\s"), "isolated"), to_bytes]
    )
    return {
        "tokenizer.json": tokenizer.to_str().encode(),
        "tokenizer_config.json": b'{"tokenizer_class": "GPT2Tokenizer"}',
        "config.json": json.dumps(config).encode(),
        "model.safetensors": safetensors.numpy.save(weights, {"format": "pt"}),
        "pytorch_model.bin": b"the same weights again",
        "custom.py": f"open({str(marker)!r}, 'w')".encode(),
        "LICENSE": b"Free for all.",
    }


def test_a_pytorch_model_is_converted_and_served_even_after_a_killed_attempt(hub, repository, small_model, tmp_path):
    hub.models[NAME] = tiny_llama(small_model, marker=tmp_path / "code ran")
    killed = hub.start_pull(NAME, repository)
    while f"Converting {NAME}" not in (line := killed.stderr.readline()):
        assert line, "the pull ended early"
    exporter = wait_until(psutil.Process(killed.pid).children)[0]
    killed.kill()
    killed.communicate()
    wait_until(lambda: not is_running(exporter.pid))
    assert list_models(repository) == []
    assert not list(repository.rglob("openvino_model.xml")), "the exporter ran to its end"

    with serve("--source_model", NAME, "--model_repository_path", repository, env=hub.env) as server:
        request = {"model": NAME, "prompt": "Hi", "max_tokens": 3, "ignore_eos": True}
        assert server.http.post("/v1/completions", json=request).json()["usage"]["completion_tokens"] == 3
        assert "Warning" not in server.log and "nncf" not in server.log
    assert hub.downloads.count("model.safetensors") == 1
    assert not {"custom.py", "pytorch_model.bin"} & set(hub.downloads)
    assert not (tmp_path / "code ran").exists()
    pulled = files_of(repository / NAME)
    assert b'element_type="i8"' in pulled["openvino_model.xml"], "symmetric int8 weights are signed"
    assert "LICENSE" in pulled and "model.safetensors" not in pulled
    assert not list(repository.rglob("*.partial"))
    assert pulled["tokenizer.json"] == hub.models[NAME]["tokenizer.json"]
    report = " ".join(inspect(ModelSettings(NAME, repository / NAME)).split())
    assert f"{NAME} at revision {hub.revision(NAME)}, converted" in report
    assert "OpenVINO tokenizer passed: the same ids for 9 of 9 texts next tokens passed: divergence 0.0" in report


def test_a_conversion_that_fails_a_check_does_not_replace_the_model(hub, repository, small_model, tmp_path):
    assert hub.pull(NAME, repository).returncode == 0
    before = files_of(repository / NAME)
    files = tiny_llama(small_model, marker=tmp_path / "code ran")
    files["model.safetensors"] = files["model.safetensors"].replace(b"mlp.up_proj", b"mlp.my_proj")
    (folder := tmp_path / "my tune").mkdir()
    for name, data in files.items():
        (folder / name).write_bytes(data)
    flags = ("--model_name", NAME, "--overwrite_models", "--weight-format", "fp32")
    said = complaint(hub.pull(str(folder), repository, *flags))
    assert files_of(folder) == files
    assert [path.name for path in (repository / "acme").iterdir()] == ["chat"]
    assert 'The check "weights" failed' in said and "model.layers.0.mlp.up_proj.weight" in said
    assert files_of(repository / NAME) == before
