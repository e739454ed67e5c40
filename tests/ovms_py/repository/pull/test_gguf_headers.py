"""Which GGUF file a pull takes, and what it makes of the header before the weights are downloaded."""

import struct

import pytest

from ovms_py.cli import flags, one_model
from ovms_py.errors import SetupError
from ovms_py.model_files.layout import gguf_tags, pick_gguf
from ovms_py.repository.config.graph import read_graph
from ovms_py.repository.pull.hub_store import HubStore
from scripts.support.mock_hub import files_of
from tests.support import gguf_files
from tests.support.gguf_files import stand_in

NAME = "acme/chat"
LONG_HEADER = {"general.description": "x" * 5_000_000}  # as long as a real vocabulary makes it
SPLIT = [f"Q6_K/chat-Q6_K-0000{number}-of-00002.gguf" for number in (1, 2)]
FILES = ["chat-BF16.gguf", "chat-IQ4_XS.gguf", "chat.q4_k_m.gguf", "chat-Q4_K_M-lora.gguf", "chat-Q8_0.gguf", *SPLIT]
FILES += ["chat-UD-Q4_K_XL.gguf", "mmproj-F16.gguf", "a-imatrix.gguf", "README.md"]


@pytest.fixture
def pull(hub, command, tmp_path):
    def pull(damage=lambda content: content, **options):
        first = gguf_files.write(tmp_path / "published", **options)
        hub.models[NAME] = {name: damage(content) for name, content in files_of(first.parent).items()}
        return command("--pull", "--source_model", NAME)

    return pull


@pytest.mark.parametrize(
    ("tag", "file"),
    [
        (None, "chat.q4_k_m.gguf"),
        ("Q4_K_M", "chat.q4_k_m.gguf"),
        ("iq4_xs", "chat-IQ4_XS.gguf"),
        ("Q6_K", SPLIT[0]),
        ("Q4_K_XL", "chat-UD-Q4_K_XL.gguf"),
        ("chat-Q8_0.gguf", "chat-Q8_0.gguf"),
        ("F16", None),
        ("Q4_K", None),
        ("Q4_XS", None),
    ],
)
def test_a_tag_picks_a_model_by_a_whole_word(tag, file):
    assert pick_gguf(FILES, tag) == file


def test_without_the_usual_files_any_model_is_the_default():
    assert pick_gguf(["a-F16.gguf", "a-Q8_0.gguf"], None) == "a-Q8_0.gguf"
    assert pick_gguf(["a-mmproj.gguf", "b-F16.gguf"], None) == "b-F16.gguf"
    assert set(gguf_tags(FILES)) == {"BF16", "IQ4_XS", "Q4_K_M", "Q8_0", "Q6_K", "UD-Q4_K_XL", "Q4_K_XL"}


@pytest.mark.parametrize("written", [f"{NAME}:q6_k", f"hf.co/{NAME}:q6_k", f"https://huggingface.co/{NAME}:q6_k"])
def test_tags_share_a_folder_and_each_is_served_under_its_own_name(hub, command, repository, written):
    hub.models[NAME] = {name: stand_in(name.encode()) for name in FILES}
    command("--pull", "--source_model", f"{NAME}:latest")
    command("--pull", "--source_model", written)
    assert hub.downloads == ["chat.q4_k_m.gguf", *SPLIT]
    assert read_graph(repository / NAME / "graph.pbtxt").options["models_path"] == SPLIT[0]
    del hub.models[NAME]
    given = flags.parse(["--source_model", f"{NAME}:Q4_K_M", "--model_repository_path", str(repository)])
    model = one_model.settings(given)
    assert (model.name, model.path.name) == (f"{NAME}:Q4_K_M", "chat.q4_k_m.gguf")


def test_an_unknown_tag_is_answered_with_what_there_is(hub, command, repository):
    with pytest.raises(SetupError, match="no GGUF file, so leave out :Q2_K"):
        command("--pull", "--source_model", f"{NAME}:Q2_K")
    hub.models[NAME] = dict.fromkeys(FILES, stand_in())
    with pytest.raises(SetupError, match=r"tag Q2_K\. It has: .*chat-Q8_0\.gguf"):
        command("--pull", "--source_model", f"{NAME}:Q2_K")
    assert hub.downloads == [] and not repository.exists()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"architecture": "t5", "keys": LONG_HEADER}, "'t5'.*gemma3"),
        ({"keys": {"{}.rope.scaling.type": "new", "{}.rope.scaling.factor": 4.0}}, "RoPE scaling .* 'new'"),
        ({"keys": {"{}.attention.sliding_window": 128}}, "attention.sliding_window"),
        ({"keys": {"{}.attention.causal": False}}, "attention.causal"),
        ({"keys": {"{}.attention.head_count_kv": [2, 3]}}, "do not fit"),
        ({"keys": {"{}.expert_used_count": 2}}, "expert_used_count"),
        ({"architecture": "qwen3", "keys": {"{}.pooling_type": 3}}, "embedder"),
        ({"architecture": "gemma3", "keys": {"{}.rope.local.freq_base": 1e4}}, "rope.local.freq_base"),
        ({"keys": {"{}.logit_scale": 8.0}}, "logit_scale"),
        ({"architecture": "phi3", "keys": {"{}.block_count": 3}}, "lacks the tensor blk.2"),
        ({"architecture": "phi3", "keys": {"{}.block_count": 2**31}}, "lacks the tensors"),
        ({"architecture": "phi3", "keys": {"{}.attention.head_count": None}}, "lacks the setting"),
        ({"vectors": {"output.bias": 258}, "tensors_a_part": 8}, "output.bias"),
        ({"keys": {"tokenizer.ggml.pre": "deepseek-llm"}}, "pre-tokenizer 'deepseek-llm'"),
        ({"keys": {"tokenizer.ggml.pre": None}}, "no pre-tokenizer"),
        ({"keys": {"tokenizer.ggml.model": None}, "types": {"blk": "Q4_1"}}, "no tokenizer"),
    ],
)
def test_the_refusal_names_the_cause_and_the_remedy(pull, hub, repository, options, words):
    with pytest.raises(SetupError, match=f"(?s){words}.*PyTorch or OpenVINO weights"):
        pull(**options)
    assert hub.downloads == [] and not repository.exists()


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda content: content[:-1000], "cut short"),
        (lambda content: b"ggjt" + content[4:], "does not start with GGUF"),
        (lambda content: content.replace(struct.pack("<QQI", 256, 258, 8), struct.pack("<QQI", 256, 258, 99)), "99"),
    ],
)
def test_so_does_that_of_a_damaged_file(pull, hub, damage, words):
    with pytest.raises(SetupError, match=words):
        pull(damage)
    assert hub.downloads == []


@pytest.mark.parametrize(
    "keys",
    [
        {"general.file_type": 15},  # Q4_K_M, although no tensor is
        {"{}.rope.scaling.type": "none", "{}.rope.scaling.factor": 4.0},
        {"{}.rope.scaling.type": "linear", "{}.rope.scaling.factor": 1.0},
        {"{}.attention.sliding_window": 512, "{}.expert_count": 0},
    ],
)
def test_what_the_engine_reads_itself_is_not_converted(pull, hub, repository, keys):
    assert "onverted" not in pull(keys=keys)
    assert hub.downloads == ["model.gguf"] and not (repository / NAME / ".converted").exists()


def test_a_pull_says_first_what_becomes_8_bits_and_converts_beside_the_file(pull, hub, repository):
    said = pull(types={"ffn_down": "Q6_K", "ffn_up": "IQ4_XS", "blk": "Q4_K"})
    assert said.index("IQ4_XS, Q6_K, so those weights become 8 bits") < said.index("of disk")
    assert (repository / NAME / "model.gguf").read_bytes() == hub.models[NAME]["model.gguf"]
    assert len(list(repository.glob(f"{NAME}/.converted/*/openvino_model.bin"))) == 1
    HubStore(repository).delete(NAME)  # which refuses if it finds a file of the user's
    assert not (repository / NAME).exists()
