"""Tiny random models of real architectures, exported in fp32 and kept under models/ between runs."""

import hashlib
import shutil
import sys
import warnings
from pathlib import Path
from unittest import mock

from filelock import FileLock

from ovms_py.kinds import EMBEDDINGS, RERANK, TEXT
from ovms_py.repository.export.conversion import Conversion
from ovms_py.repository.export.stages import ExportSettings, optimum_arguments
from scripts.support.checkout import ROOT
from scripts.support.tested_models import REPOSITORY, pulled

_SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
# Weights ten times as wide as usual make attention sharp, so that a wrong position or state shows in the output.
_COMMON = _SIZES | {"initializer_range": 0.2, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2}
_DECODER = {"num_key_value_heads": 2, "tie_word_embeddings": False}
_GRANITE = _DECODER | {"num_local_experts": 0, "shared_intermediate_size": 96, "attention_multiplier": 0.25}
_GRANITE |= {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 16, "mamba_chunk_size": 16}
_ROTARY = {"layer_types": ["attention", "attention"], "position_embedding_type": "rope"}
_QWEN = _DECODER | {"head_dim": 16}

# name -> kind, model type, settings
MINIATURES = {
    "llama": (TEXT, "llama", _DECODER),
    "granite-4": (TEXT, "granitemoehybrid", _GRANITE | _ROTARY),
    "granite-4-h": (TEXT, "granitemoehybrid", _GRANITE | {"layer_types": ["mamba", "attention"]}),
    "qwen3": (TEXT, "qwen3", _QWEN),
    "qwen3-embedder": (EMBEDDINGS, "qwen3", _QWEN),
    "qwen3-classifier": (RERANK, "qwen3", _QWEN | {"num_labels": 1}),
    "classifier-with-other-padding": (RERANK, "qwen3", _QWEN | {"num_labels": 1, "pad_token_id": 0}),
}


def miniature(name):
    """The OpenVINO folder. It is shared: copy it before changing it."""
    return _kept(name, "openvino", lambda folder: convert(conversion_of(name, folder)))


def miniature_source(name):
    """The PyTorch folder that it was exported from. Its tokenizer is SmolLM2's, padding on the left."""
    return _kept(name, "source", lambda folder: _build(name, folder))


def conversion_of(name, output, weight_format="fp32", kind=None):
    kind = kind or MINIATURES[name][0]
    return Conversion(kind, miniature_source(name), output, optimum_arguments(kind, ExportSettings(weight_format)))


def convert(conversion):
    """The exporter's own stage, run in this process: importing optimum takes longer than exporting a miniature."""
    from ovms_py.repository.export import convert

    conversion.scratch.mkdir(exist_ok=True)
    with mock.patch.object(sys, "argv"), warnings.catch_warnings(action="ignore"):
        convert.run(conversion)


def _kept(name, part, make):
    parts = ("convert", "checkpoint", "original_tokenizer", "architectures/**/*")
    exporter = [path for part in parts for path in sorted(ROOT.glob(f"ovms_py/repository/export/{part}.py"))]
    recipe = hashlib.sha256(b"".join(path.read_bytes() for path in (Path(__file__), *exporter))).hexdigest()[:12]
    folder = REPOSITORY / ".miniatures" / recipe / name / part
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            staging = folder.with_suffix(".partial")
            shutil.rmtree(staging, ignore_errors=True)
            staging.mkdir()
            make(staging / part)
            (staging / part).rename(folder)
            shutil.rmtree(staging)
    return folder


def _build(name, folder):
    import torch
    import transformers

    kind, model_type, settings = MINIATURES[name]
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(pulled("small"), padding_side="left")
    config = transformers.AutoConfig.for_model(model_type, vocab_size=len(tokenizer), **(_COMMON | settings))
    torch.manual_seed(0)
    getattr(transformers, kind.source_class).from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
