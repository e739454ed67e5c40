"""A GGUF file that the engine would misread is refused by its header, before its weights are downloaded."""

import pytest

from ovms_py.errors import SetupError
from scripts.support.mock_hub import files_of
from tests.support import gguf_files

LONG_HEADER = {"general.description": "x" * 5_000_000}  # as long as a real vocabulary makes it


@pytest.fixture
def pull(hub, command, tmp_path):
    def pull(**options):
        first = gguf_files.write(tmp_path / "published", **options)
        hub.models["acme/chat"] = files_of(first.parent)
        command("--pull", "--source_model", "acme/chat", "--gguf_filename", first.name)

    return pull


@pytest.mark.parametrize(
    ("options", "words"),
    [
        *(
            ({"types": {"ffn_down": kind}}, f"type {kind},.*\n.*Q8_0")
            for kind in ("Q4_K", "Q4_1", "Q5_0", "Q5_K", "BF16", "F32")
        ),
        ({"types": {"token_embd": "Q4_K"}, "keys": LONG_HEADER}, "type Q4_K"),
        ({"types": {"blk.1.ffn_down": "Q4_1"}, "tensors_a_part": 8}, "type Q4_1"),
        ({"vectors": {"rope_freqs.weight": 32}}, "RoPE scaling"),
        ({"keys": {"{}.rope.scaling.type": "yarn", "{}.rope.scaling.factor": 4.0}}, "RoPE scaling"),
        ({"keys": {"{}.rope.scale_linear": 8.0}}, "RoPE scaling"),
        ({"keys": {"{}.rope.dimension_count": 32}}, "partial rotary"),
        ({"keys": {"{}.attention.sliding_window": 128}}, "sliding window"),
        ({"keys": {"{}.attention.value_length": 32}}, "different lengths"),
        ({"keys": {"{}.attention.head_count_kv": [2, 4]}}, "numbers of heads"),
        ({"keys": {"{}.expert_count": 8}}, "expert_count"),
        ({"keys": {"{}.logit_scale": 8.0}}, "logit_scale"),
        ({"vectors": {"blk.{}.attn_q.bias": 256}}, "attn_q.bias"),
        ({"vectors": {"output.bias": 258}}, "output.bias"),
        ({"keys": {"general.file_type": 1}}, "general.file_type"),
        ({"keys": {"general.file_type": None}}, "general.file_type"),
        ({"keys": {"tokenizer.ggml.pre": "deepseek-llm"}}, "pre-tokenizer 'deepseek-llm'"),
        ({"keys": {"tokenizer.ggml.pre": None}}, "no pre-tokenizer"),
    ],
)
def test_the_refusal_names_the_cause_and_the_remedy(pull, hub, options, words):
    with pytest.raises(SetupError, match=f"(?s){words}.*PyTorch or OpenVINO weights"):
        pull(**options)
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
def test_a_key_that_changes_nothing_is_no_obstacle(pull, hub, keys):
    pull(keys=keys)
    assert hub.downloads == ["model.gguf"]
