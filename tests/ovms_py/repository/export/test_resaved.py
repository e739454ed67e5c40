"""What a newer transformers saves, as an older one is shown it. `scripts/check miniatures` converts such models."""

import json

import pytest

pytestmark = pytest.mark.slow

YARN = {"rope_type": "yarn", "factor": 4.0}


@pytest.fixture
def readable(tmp_path):
    import torch
    from safetensors.torch import save_file

    from ovms_py.repository.export.source import checkpoint, resaved

    def translate(major, config=None, settings=None, weights=None):
        (source := tmp_path / "source").mkdir()
        (source / "config.json").write_text(json.dumps(config or {}))
        (source / "tokenizer_config.json").write_text(json.dumps(settings or {}))
        tensors = {name: torch.tensor(values) for name, values in (weights or {"w": [1]}).items()}
        save_file(tensors, source / "model.safetensors")
        folder = resaved.readable(source, tmp_path / "copy", major)
        files = (json.loads((folder / name).read_text()) for name in ("config.json", "tokenizer_config.json"))
        return (*files, {name: read().tolist() for name, read in checkpoint.read(folder).items()})

    return translate


def test_transformers_4_gets_rope_tokens_and_experts_in_its_own_form(readable):
    rope = {"rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.25, **YARN}}
    settings = {"extra_special_tokens": ["<a>"], "tokenizer_class": "TokenizersBackend"}
    weights = {"l.mlp.experts.gate_up_proj": [[[1], [2]], [[3], [4]]], "l.mlp.experts.down_proj": [[[5]], [[6]]]}
    config, settings, weights = readable(4, {"text_config": rope}, settings, weights)
    scaling = YARN | {"type": "yarn"}
    assert config == {"text_config": {"rope_theta": 1e7, "partial_rotary_factor": 0.25, "rope_scaling": scaling}}
    assert settings == {"additional_special_tokens": ["<a>"], "tokenizer_class": "PreTrainedTokenizerFast"}
    second = {name.split(".")[4]: values for name, values in weights.items() if ".experts.1." in name}
    assert second == {"gate_proj": [[3]], "up_proj": [[4]], "down_proj": [[6]]}


def test_every_release_gets_the_published_names(readable):
    names = ["backbone.embedding.w", "model.language_model.visual.w", "model.language_model.language_model.w"]
    config = {"mamba_expand": 2, "layer_types": ["linear_attention", "full_attention"]}
    config, _, weights = readable(5, config, weights=dict.fromkeys(names, (1,)))
    assert config["layer_types"] == ["mamba", "attention"]
    assert set(weights) == {"backbone.embeddings.w", "model.visual.w", "model.language_model.w"}
