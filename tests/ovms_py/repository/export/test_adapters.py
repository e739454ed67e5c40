import subprocess
import sys

import pytest
import torch
import transformers
from openvino.frontend.pytorch import patch_model
from safetensors.torch import save_file

from ovms_py.model_files.text import read_json
from ovms_py.repository.export import architectures
from ovms_py.repository.export.architectures.experts import SparseExperts
from ovms_py.repository.export.source import checkpoint
from scripts.support.miniature_configs import CONFIGS


def test_the_table_is_read_without_pytorch():
    code = "import sys, ovms_py.repository.export.architectures; print({'torch', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize(
    ("name", "exported_as", "by_us"),
    [
        ("llama", "llama", False),
        ("granite-4", "granite", False),
        ("granite-4-h", "granitemoehybrid", False),
        ("nemotron-3", "nemotron_h", True),
        ("glm-4.7-flash", "glm4_moe_lite", True),
    ],
)
def test_a_config_tells_how_its_model_is_exported(name, exported_as, by_us):
    shown = architectures.exported_config(CONFIGS[name])
    assert (shown["model_type"], architectures.has_own_exporter(CONFIGS[name])) == (exported_as, by_us)
    assert "auto_map" not in shown


def test_a_pickle_with_tied_weights_is_rewritten_in_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "_SHARD_BYTES", 100)
    tied = torch.arange(16.0)
    weights = {"in": tied, "out": tied, "turned": torch.arange(6.0).view(2, 3).T}
    (source := tmp_path / "source").mkdir()
    torch.save(weights, source / "pytorch_model.bin")
    (source / "tokenizer.json").write_text("{}")

    checkpoint.write(source, copy := tmp_path / "copy", {"model_type": "other"}, checkpoint.read(source))
    shards = {"model-0.safetensors", "model-1.safetensors", "model.safetensors.index.json"}
    assert {path.name for path in copy.iterdir()} == {"config.json", "tokenizer.json", *shards}
    assert read_json(copy / "config.json") == {"model_type": "other"}
    torch.testing.assert_close({name: read() for name, read in checkpoint.read(copy).items()}, weights)


def test_another_config_leaves_the_source_as_it_was_and_its_weights_readable(tmp_path):
    (source := tmp_path / "source").mkdir()
    save_file({"weight": torch.ones(2)}, source / "model.safetensors")
    (source / "config.json").write_text('{"old": 1}')
    checkpoint.write(source, tmp_path / "copy", {"new": 1}, None)
    assert read_json(source / "config.json") == {"old": 1}
    assert checkpoint.read(tmp_path / "copy")["weight"]().tolist() == [1, 1]


def test_experts_are_not_widened_for_tracing():
    class Patcher:
        def __enter__(self):
            pass

    config = transformers.AutoConfig.for_model(**CONFIGS["glm-4.5"], vocab_size=16)
    patcher = type("Both", (SparseExperts, Patcher), {})()
    model = patcher._model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    patcher.__enter__()
    getattr(patch_model, "__make_16bit_traceable")(model)
    try:
        block = model.model.layers[1].mlp
        assert (block.gate.weight.dtype, block.experts.down_proj.dtype) == (torch.float32, torch.bfloat16)
    finally:
        patch_model.unpatch_model(model, "_openvino_module_extension_patch_orig_forward")
