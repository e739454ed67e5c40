"""Tiny random models of real architectures, exported in fp32 and kept under models/ between runs."""

import hashlib
import shutil
import sys
import warnings
from pathlib import Path
from unittest import mock

from filelock import FileLock

from ovms_py.kinds import EMBEDDINGS, RERANK, TEXT
from ovms_py.repository.export.conversion import Conversion, ExportSettings, optimum_arguments
from scripts.support.checkout import ROOT
from scripts.support.miniature_configs import CONFIGS, SIZES
from scripts.support.tested_models import REPOSITORY, pulled

_XLM_ROBERTA = SIZES | {"model_type": "xlm-roberta", "hidden_size": 16, "max_position_embeddings": 514, "num_labels": 1}
_TOKENIZERS = {"xlm-roberta": "FacebookAI/xlm-roberta-base"}

# name -> kind, config
MINIATURES = {
    **{name: (TEXT, CONFIGS[name]) for name in ("llama", "granite-4", "granite-4-h", "qwen3")},
    "llama-embedder": (EMBEDDINGS, CONFIGS["llama"]),
    "qwen3-embedder": (EMBEDDINGS, CONFIGS["qwen3"]),
    "qwen3-classifier": (RERANK, CONFIGS["qwen3"] | {"num_labels": 1}),
    "classifier-with-other-padding": (RERANK, CONFIGS["qwen3"] | {"num_labels": 1, "pad_token_id": 0}),
    "xlm-roberta-classifier": (RERANK, _XLM_ROBERTA),
}


def miniature(name):
    """The OpenVINO folder. It is shared: copy it before changing it."""
    return built_once(name, "openvino", lambda folder: convert(conversion_of(name, folder)))


def miniature_source(name):
    """The PyTorch folder that it was exported from. A decoder's tokenizer is SmolLM2's, padding on the left."""
    return built_once(name, "source", lambda folder: _build(name, folder))


def conversion_of(name, output, weight_format="fp32", kind=None):
    kind = kind or MINIATURES[name][0]
    return Conversion(kind, miniature_source(name), output, optimum_arguments(kind, ExportSettings(weight_format)))


def convert(conversion):
    """The exporter's own stage, run in this process: importing optimum takes longer than exporting a miniature."""
    from ovms_py.repository.export.convert import convert

    conversion.scratch.mkdir(exist_ok=True)
    with mock.patch.object(sys, "argv"), warnings.catch_warnings(action="ignore"):
        convert(conversion)


def built_once(name, part, make):
    """Until one of the files that decide a miniature's content changes."""
    export = ROOT / "ovms_py/repository/export"
    modules = ("convert", "source/checkpoint", "source/original_tokenizer", "source/tekken")
    exporter = [export / f"{module}.py" for module in modules]
    adapters = sorted(path for path in (export / "architectures").iterdir() if path.suffix == ".py")
    files = (Path(__file__), ROOT / "scripts/support/miniature_configs.py", *exporter, *adapters)
    recipe = hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:12]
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

    from ovms_py.repository.export.source.source_model import MODEL_CLASSES

    kind, settings = MINIATURES[name]
    if published := _TOKENIZERS.get(settings["model_type"]):
        tokenizer = transformers.AutoTokenizer.from_pretrained(published)
    else:
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(pulled("small"), padding_side="left")
    # Weights ten times as wide as usual make attention sharp, so that a wrong position or state shows in the output.
    config = transformers.AutoConfig.for_model(**settings, vocab_size=len(tokenizer), initializer_range=0.2)
    torch.manual_seed(0)
    MODEL_CLASSES[kind].from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
