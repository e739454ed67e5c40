"""A GGUF file is computed as transformers computes it, or is refused with what to use instead."""

import json
import subprocess

import pytest

from scripts.support.launcher import MODEL, serve_model
from scripts.support.processes import clean_environment, free_port
from scripts.support.tested_models import COMMAND, EXACT
from tests.support import gguf_files

pytestmark = pytest.mark.slow

PROMPT = list(range(30, 90))
MIXED = {"attn_q": "Q4_0", "attn_k": "Q6_K", "ffn_up": "F16", "ffn_down": "Q6_K"}
BIASES = {"blk.{}.attn_q.bias": 256, "blk.{}.attn_k.bias": 128, "blk.{}.attn_v.bias": 128}
NORMS = {"blk.{}.attn_q_norm.weight": 128, "blk.{}.attn_k_norm.weight": 128}


def difference_from_transformers(served, whole):
    """The largest, in the log-probabilities of a greedy reply. transformers reads no split file."""
    import torch
    from transformers import AutoModelForCausalLM

    with serve_model(served, "--plugin_config", json.dumps(EXACT)) as server:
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
def test_what_is_accepted_is_computed_rightly(tmp_path, architecture, options, tensors_a_part):
    whole = gguf_files.write(tmp_path / "whole", architecture, **options)
    served = gguf_files.write(tmp_path / "served", architecture, **options, tensors_a_part=tensors_a_part)
    assert difference_from_transformers(served, whole) < 0.02


def refusal(path):
    argv = [*COMMAND, "--model_path", path, "--rest_port", str(free_port())]
    result = subprocess.run(argv, capture_output=True, text=True, env=clean_environment(), timeout=60)
    assert result.returncode and "PyTorch or OpenVINO weights" in result.stderr
    return result.stderr


def test_a_misread_tensor_in_the_last_part_is_refused_at_load(tmp_path):
    assert "Q4_K" in refusal(gguf_files.write(tmp_path, types={"blk.1.ffn_down": "Q4_K"}, tensors_a_part=8))


def test_so_is_a_draft_model(tmp_path):
    gguf_files.write(tmp_path)
    gguf_files.write(tmp_path / "draft", vectors={"rope_freqs.weight": 32})
    (tmp_path / "graph.pbtxt").write_text(
        'node { calculator: "HttpLLMCalculator" node_options { [type.googleapis.com/mediapipe.LLMCalculatorOptions] {'
        ' models_path: "model.gguf" draft_models_path: "draft/model.gguf" } } }'
    )
    assert "draft/model.gguf has RoPE scaling" in refusal(tmp_path)


def test_and_an_unknown_pre_tokenizer(tmp_path):
    assert "'deepseek-llm'" in refusal(gguf_files.write(tmp_path, keys={"tokenizer.ggml.pre": "deepseek-llm"}))
