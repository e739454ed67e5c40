"""Mistral's published layouts, against transformers' own reading of the same files."""

import json
from functools import cache

import numpy
import openvino
import openvino_genai
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from ovms_py.errors import SetupError
from ovms_py.kinds import TEXT
from ovms_py.model_files.text import read_json
from ovms_py.repository.export import architectures
from ovms_py.repository.export.architectures import fp8
from ovms_py.repository.export.checks.compare import compare
from ovms_py.repository.export.checks.reference import save_reference
from ovms_py.repository.export.conversion import Conversion, ExportSettings, optimum_arguments
from ovms_py.repository.export.source import checkpoint, source_model
from scripts.support import miniature_mistral
from scripts.support.tested_models import EXACT
from tests.support.miniatures import convert

IDS = torch.arange(1500, 1700)[None]


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    @cache
    def folder_of(name):
        folder = tmp_path_factory.mktemp("published")
        miniature_mistral.build(name, folder)
        return folder

    return folder_of


def adapted(source, target):
    config, weights = read_json(source / "config.json"), checkpoint.read(source)
    for adapter, taken in architectures.adaptations(config):
        weights = adapter.weights(taken, weights) if adapter.weights else weights
    checkpoint.write(source, target, architectures.exported_config(config), weights)
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(
        target, dtype=torch.float32, output_loading_info=True
    )
    assert not any(loading.values())
    return model


@pytest.mark.parametrize("name", ["mistral-small-3.2", "ministral-3", "devstral-small-2"])
def test_the_language_model_alone_computes_what_the_whole_does(published, name, tmp_path):
    whole = miniature_mistral.load(published(name))
    assert torch.equal(adapted(published(name), tmp_path / "text")(IDS).logits, whole(IDS).logits)


@pytest.mark.parametrize("old_names", [True, False])
def test_a_fine_tune_that_transformers_saved_is_read_too(published, old_names, tmp_path):
    whole = miniature_mistral.load(published("ministral-3"))
    whole.config.text_config.tie_word_embeddings = False  # only the outer config says so
    whole.save_pretrained(tmp_path / "saved", save_original_format=old_names)
    assert torch.equal(adapted(tmp_path / "saved", tmp_path / "text")(IDS).logits, whole(IDS).logits)


@pytest.mark.parametrize("model_type", ["qwen3", "qwen3_moe"])
def test_fp8_in_blocks_is_widened_for_the_export_and_for_its_reference(model_type, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 16, "vocab_size": 2000}
    sizes |= {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    config = transformers.AutoConfig.for_model(model_type, num_attention_heads=2, num_key_value_heads=1, **sizes)
    original = transformers.AutoModelForCausalLM.from_config(config)
    for weight in original.parameters():
        weight.data = torch.randint(-8, 9, weight.shape) / 32  # which FP8 holds exactly
    config.quantization_config = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 8]}
    original.save_pretrained(source := tmp_path / "source")
    weights = {name: weight.clone() for name, weight in load_file(source / "model.safetensors").items()}
    for name, weight in [item for item in weights.items() if item[0].endswith("_proj.weight")]:
        scale = weights[f"{name}_scale_inv"] = 0.5 ** torch.randint(1, 8, (len(weight) // 16, weight.shape[1] // 8))
        weights[name] = (weight / torch.kron(scale, torch.ones(16, 8))).to(torch.float8_e4m3fn)
    save_file(weights, source / "model.safetensors", {"format": "pt"})
    loaded, _ = source_model.load(Conversion(TEXT, source, tmp_path / "output", []))
    for model in (adapted(source, tmp_path / "wide"), loaded):
        torch.testing.assert_close(model(IDS).logits, original(IDS).logits)


def test_the_last_block_may_be_cut_short():
    config = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [2, 2]}}
    weights = {"weight": lambda: torch.ones(3, 3), "weight_scale_inv": lambda: torch.tensor([[1.0, 2], [3, 4]])}
    assert fp8.widen(config, weights)["weight"]().tolist() == [[1, 1, 2], [1, 1, 2], [3, 3, 4]]


def test_fp8_with_other_scales_is_refused():
    with pytest.raises(SetupError, match="no scales named weight_scale_inv"):
        fp8.widen({"quantization_config": {"quant_method": "fp8"}}, {"weight": None, "weight_scale": None})


@pytest.fixture(scope="module")
def conversion(published, tmp_path_factory):
    """Of Devstral Small 2, but with Devstral's lack of a tokenizer.json."""
    source, output = published("devstral-small-2"), tmp_path_factory.mktemp("converted") / "model"
    for path in source.glob("tokenizer*.json"):
        path.unlink()
    conversion = Conversion(TEXT, source, output, optimum_arguments(TEXT, ExportSettings("fp32")))
    convert(conversion)
    return conversion


def test_every_check_of_the_conversion_runs_and_passes(conversion):
    save_reference(conversion)
    assert [check.outcome for check in compare(conversion)] == ["passed"] * 3
    assert (conversion.output / "chat_template.jinja").exists()
    tokenizer = openvino_genai.Tokenizer(conversion.output)
    assert tokenizer.encode("[TOOL_CALLS][ARGS]").input_ids.data.tolist() == [[1, 9, 32]]


def test_batching_scales_attention_past_the_original_context(conversion):
    prompts = [reply["prompt"] for reply in json.loads((conversion.source / "replies.json").read_text())]
    original = miniature_mistral.load(conversion.source)
    expected = [miniature_mistral.continued(original, ids) for ids in prompts]
    original.config.text_config.rope_parameters["llama_4_scaling_beta"] = 0
    assert miniature_mistral.continued(original, prompts[-1]) != expected[-1]

    scheduler = openvino_genai.SchedulerConfig()
    scheduler.num_kv_blocks, scheduler.enable_prefix_caching = 64, True
    pipeline = openvino_genai.ContinuousBatchingPipeline(conversion.output, scheduler, "CPU", EXACT)
    greedy = openvino_genai.GenerationConfig(max_new_tokens=len(expected[0]), ignore_eos=True)
    for _ in ("cold", "cached"):
        results = pipeline.generate([openvino.Tensor(numpy.array([ids])) for ids in prompts], [greedy] * len(prompts))
        assert [result.m_generation_ids[0] for result in results] == expected


def test_positions_are_divided_before_they_become_floats(conversion):
    steps = openvino.Core().read_model(conversion.output / "openvino_model.xml").get_ops()
    floors = [step for step in steps if step.get_type_name() == "Floor"]
    assert floors
    for step in floors:
        while not step.input_value(0).get_element_type().is_integral():
            step = step.input_value(0).get_node()
        assert step.input_value(0).get_node().get_type_name() != "Parameter"
