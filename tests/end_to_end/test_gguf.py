"""A GGUF file is computed as transformers computes it, or is refused with what to use instead."""

import json
import subprocess

import pytest

from scripts.support.launcher import MODEL, serve_model
from scripts.support.mock_hub import files_of
from scripts.support.processes import clean_environment, free_port
from scripts.support.tested_models import COMMAND, EXACT
from tests.support import gguf_files

pytestmark = pytest.mark.slow

PROMPT = list(range(30, 90))
MIXED = {"attn_q": "Q4_0", "attn_k": "Q6_K", "ffn_up": "F16", "ffn_down": "Q6_K"}
BIASES = {"blk.{}.attn_q.bias": 256, "blk.{}.attn_k.bias": 128, "blk.{}.attn_v.bias": 128}
NORMS = {"blk.{}.attn_q_norm.weight": 128, "blk.{}.attn_k_norm.weight": 128}


def own_cache(folder):
    return dict.fromkeys(("XDG_CACHE_HOME", "WIN_PD_OVERRIDE_LOCAL_APPDATA"), str(folder / "cache"))


def difference_from_transformers(served, whole):
    """The largest, in the log-probabilities of a greedy reply. transformers reads no split file."""
    import torch
    from transformers import AutoModelForCausalLM

    with serve_model(served, "--plugin_config", json.dumps(EXACT), env=own_cache(whole.parent)) as server:
        body = {"model": MODEL, "prompt": PROMPT, "max_tokens": 12, "temperature": 0, "logprobs": 1, "ignore_eos": True}
        ours = server.http.post("/v1/completions", json=body).json()["choices"][0]["logprobs"]["token_logprobs"]
    reference = AutoModelForCausalLM.from_pretrained(whole.parent, gguf_file=whole.name, dtype=torch.float32)
    ids, differences = list(PROMPT), []
    for logprob in ours:
        best = reference(torch.tensor([ids])).logits[0, -1].log_softmax(-1).max(-1)
        ids.append(best.indices.item())
        differences.append(abs(best.values.item() - logprob))
    return max(differences)


@pytest.mark.parametrize(
    ("architecture", "options", "tensors_a_part"),
    [
        ("llama", {"types": MIXED | {"token_embd": "F32"}}, 8),
        ("qwen2", {"types": MIXED | {"token_embd": "BF16"}, "vectors": BIASES}, 0),
        ("qwen3", {"types": MIXED | {"token_embd": "Q6_K"}, "vectors": NORMS, "head": 128}, 0),
    ],
)
def test_what_the_engine_reads_itself_is_computed_rightly(tmp_path, architecture, options, tensors_a_part):
    whole = gguf_files.write(tmp_path / "whole", architecture, **options)
    served = gguf_files.write(tmp_path / "served", architecture, **options, tensors_a_part=tensors_a_part)
    assert difference_from_transformers(served, whole) < 0.02


def test_a_converted_file_is_computed_rightly_too(tmp_path):
    options = {"types": {"ffn_down": "Q4_1", "token_embd": "Q4_K", "blk": "Q4_K", "output": "BF16"}}
    whole = gguf_files.write(tmp_path / "whole", **options)
    served = gguf_files.write(tmp_path / "served", **options, tensors_a_part=8)
    assert difference_from_transformers(served, whole) < 0.05  # Q4_K's scales are rounded to 16 bits


def test_an_ollama_blob_is_served_with_grammars_and_logits_and_its_folder_is_left_alone(tmp_path):
    blob = gguf_files.write(tmp_path / "blobs").rename(tmp_path / "blobs" / f"sha256-{'0' * 64}")
    before = files_of(blob.parent)
    with serve_model(blob, env=own_cache(tmp_path)) as server:
        schema = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"enum": ["é ab"]}}}
        body = {"model": MODEL, "prompt": "ab", "max_tokens": 30, "temperature": 0, "logprobs": 3}
        [reply] = server.http.post("/v1/completions", json=body | {"response_format": schema}).json()["choices"]
    assert json.loads(reply["text"]) == "é ab" and len(reply["logprobs"]["top_logprobs"][0]) >= 3
    assert files_of(blob.parent) == before and list(blob.parent.iterdir()) == [blob]


def test_a_graph_may_name_files_that_must_be_converted_for_the_model_and_its_draft(tmp_path):
    gguf_files.write(tmp_path, types={"blk": "Q5_K"})
    gguf_files.write(tmp_path / "draft", vectors={"rope_freqs.weight": 32})
    (tmp_path / "graph.pbtxt").write_text(
        'node { calculator: "HttpLLMCalculator" node_options { [type.googleapis.com/mediapipe.LLMCalculatorOptions] {'
        ' models_path: "model.gguf" draft_models_path: "draft/model.gguf" } } }'
    )
    with serve_model(tmp_path, env=own_cache(tmp_path)) as server:
        body = {"model": MODEL, "prompt": PROMPT, "max_tokens": 8, "temperature": 0, "ignore_eos": True}
        assert server.http.post("/v1/completions", json=body).json()["usage"]["completion_tokens"] == 8
        assert server.log.count("is converted once") == 2


def test_what_cannot_be_served_is_refused_at_load(tmp_path):
    argv = [*COMMAND, "--model_path", gguf_files.write(tmp_path, "rwkv7"), "--rest_port", str(free_port())]
    result = subprocess.run(argv, capture_output=True, text=True, env=clean_environment(), timeout=60)
    assert result.returncode and "'rwkv7'" in result.stderr and "PyTorch or OpenVINO weights" in result.stderr
