import numpy
import openvino
import openvino_genai
import pytest
import torch
import transformers

from ovms_py.model_files.text import read_json
from ovms_py.repository.export.architectures import dense_granite
from tests.support.miniatures import miniature, miniature_source

pytestmark = pytest.mark.slow

EXACT = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}


def test_batching_continues_prompts_as_the_original_architecture_does():
    prompts = [list(range(300, 309)), list(range(1000, 1070))]
    original = transformers.AutoModelForCausalLM.from_pretrained(miniature_source("granite-4"))
    assert original.config.model_type == "granitemoehybrid"
    expected = [list(prompt) for prompt in prompts]
    for ids in expected * 8:
        ids.append(int(original(torch.tensor([ids]), use_cache=False).logits[0, -1].argmax()))

    scheduler = openvino_genai.SchedulerConfig()
    scheduler.num_kv_blocks = 16
    pipeline = openvino_genai.ContinuousBatchingPipeline(miniature("granite-4"), scheduler, "CPU", EXACT)
    greedy = openvino_genai.GenerationConfig(max_new_tokens=8, ignore_eos=True)
    results = pipeline.generate([openvino.Tensor(numpy.array([ids])) for ids in prompts], [greedy] * 2)
    assert [result.m_generation_ids[0] for result in results] == [ids[-8:] for ids in expected]


@pytest.mark.parametrize(
    "difference",
    [
        {"layer_types": ["mamba", "attention"]},
        {"layer_types": None},  # which means Mamba throughout
        {"num_local_experts": 4},
        {"position_embedding_type": "nope"},
        {"quantization_config": {"quant_method": "gptq"}},
    ],
)
def test_a_model_that_is_not_dense_granite_is_left_alone(difference):
    config = read_json(miniature_source("granite-4") / "config.json")
    assert dense_granite.applies(config)
    assert not dense_granite.applies(config | difference)
