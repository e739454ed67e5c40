"""A merged LoRA adapter, against the model that peft trained."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

from io_processing.conversation import Conversation, Message
from ovms_py.errors import SetupError
from ovms_py.kinds import EMBEDDINGS, RERANK, TEXT
from ovms_py.model_files.text import read_json
from ovms_py.processor import read_processor
from ovms_py.repository.export.conversion import Conversion
from ovms_py.repository.export.merge import merge
from ovms_py.repository.export.source import tekken
from ovms_py.repository.export.source.lora import CONFIG, Lora, read_lora, refuse_quantised_base
from ovms_py.repository.export.source.source_model import MODEL_CLASSES
from ovms_py.settings import ModelSettings
from scripts.support import miniature_mistral
from scripts.support.miniature_configs import CONFIGS
from scripts.support.miniature_lora import trained
from scripts.support.tekken_file import SMALL, write_tekken

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::UserWarning"),  # peft's, on the very cases that are tested
]
IDS = torch.tensor([[1, 7, *range(1500, 1530)]])
ATTENTION = ["q_proj", "v_proj"]


@pytest.fixture(scope="module")
def tied_base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    tekken.write(path := write_tekken(folder, 13), folder, folder)
    path.unlink()
    settings = CONFIGS["llama"] | {"vocab_size": SMALL, "tie_word_embeddings": True, "initializer_range": 0.1}
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(transformers.AutoConfig.for_model(**settings)).save_pretrained(folder)
    return folder


def loaded(folder, kind=TEXT, **options):
    return MODEL_CLASSES[kind].from_pretrained(folder, **options)


def merged(base, adapter, kind=TEXT):
    conversion = Conversion(kind, base, adapter.with_name("output"), [], adapter=adapter)
    conversion.scratch.mkdir()
    merge(conversion)
    return conversion.merged


def assert_is_like(model, adapted, base, ids=IDS):
    torch.testing.assert_close(model(ids)[0], adapted(ids)[0], atol=1e-4, rtol=1e-3)
    assert not torch.allclose(model(IDS)[0][..., :SMALL], base(IDS)[0], atol=1e-2)


@pytest.mark.parametrize(
    ("settings", "stays_tied"),
    [
        ({"target_modules": "all-linear"}, True),
        ({"target_modules": ATTENTION, "use_dora": True, "use_rslora": True, "rank_pattern": {"v_proj": 2}}, True),
        ({"target_modules": ATTENTION, "modules_to_save": ["norm"]}, True),
        ({"target_modules": ATTENTION, "trainable_token_indices": [7]}, True),
        ({"target_modules": ["lm_head"]}, False),
        ({"target_modules": ["embed_tokens"]}, False),
        ({"target_modules": ATTENTION, "modules_to_save": ["embed_tokens", "lm_head"]}, False),
    ],
    ids=str,
)
def test_the_merged_model_computes_what_the_trained_one_does(tied_base, tmp_path, settings, stays_tied):
    adapted = trained(loaded(tied_base), tmp_path / "adapter", task_type="CAUSAL_LM", **settings)
    model = loaded(merged(tied_base, tmp_path / "adapter"))
    assert_is_like(model, adapted, loaded(tied_base))
    assert model.config.tie_word_embeddings == stays_tied


@pytest.mark.parametrize("padding", [None, 64])
def test_added_tokens_and_the_adapters_template_are_kept(tied_base, tmp_path, padding):
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(tied_base), loaded(tied_base)
    tokenizer.add_special_tokens({"eos_token": "<|end|>"})
    tokenizer.chat_template = "{{ messages[0].content }}<|end|>"
    model.resize_token_embeddings(len(tokenizer), padding)
    adapted = trained(model, tmp_path / "adapter", target_modules=ATTENTION, modules_to_save=["embed_tokens"])
    tokenizer.save_pretrained(tmp_path / "adapter", save_jinja_files=bool(padding))

    folder = merged(tied_base, tmp_path / "adapter")
    assert_is_like(loaded(folder), adapted, loaded(tied_base), torch.tensor([[1, SMALL, 1500]]))
    assert read_processor(ModelSettings("m", folder)).render(Conversation([Message("user", "a")])).ids == [1097, SMALL]


def test_a_tokenizer_without_a_template_keeps_the_bases(tied_base, tmp_path):
    base = shutil.copytree(tied_base, tmp_path / "base", ignore=shutil.ignore_patterns("*.jinja"))
    trained(loaded(base), tmp_path / "adapter", target_modules=ATTENTION)
    (base / "tokenizer_config.json").write_text('{"chat_template": "old", "eos_token": "</s>"}')
    (tmp_path / "adapter/tokenizer_config.json").write_text('{"eos_token": "[INST]"}')
    settings = read_json(merged(base, tmp_path / "adapter") / "tokenizer_config.json")
    assert settings == {"chat_template": "old", "eos_token": "[INST]"}


@pytest.mark.parametrize(("kind", "task"), [(RERANK, "SEQ_CLS"), (EMBEDDINGS, "FEATURE_EXTRACTION")])
def test_an_adapter_may_make_another_kind_of_model(tied_base, tmp_path, kind, task):
    base = loaded(tied_base, kind, num_labels=1)
    adapted = trained(base, tmp_path / "adapter", task_type=task, target_modules=ATTENTION)
    assert read_lora(tmp_path / "adapter") == Lora(str(tied_base), None, kind)
    model = loaded(merged(tied_base, tmp_path / "adapter", kind), kind)
    assert_is_like(model, adapted, loaded(tied_base, kind, num_labels=1))


def test_an_old_pickled_adapter_is_merged_into_devstral_small_2(tmp_path):
    """Its base is in FP8, has a vision tower, and has a head of its own that its config calls tied."""
    miniature_mistral.build("devstral-small-2", base := tmp_path / "base")
    adapted = trained(miniature_mistral.load(base), adapter := tmp_path / "adapter", target_modules=ATTENTION)
    weights = load_file(adapter / "adapter_model.safetensors")
    renamed = {name.replace("model.model.", "model."): weight for name, weight in weights.items()}
    old = {name.replace("language_model.", "language_model.model."): weight for name, weight in renamed.items()}
    torch.save(old, adapter / "adapter_model.bin")
    (adapter / "adapter_model.safetensors").unlink()
    (adapter / CONFIG).write_text((adapter / CONFIG).read_text(), encoding="utf-8-sig")  # as Notepad saves it
    folder = merged(base, adapter)
    assert "quantization_config" not in read_json(folder / "config.json")
    rounding, effect = ((miniature_mistral.load(each)(IDS)[0] - adapted(IDS)[0]).norm() for each in (folder, base))
    assert rounding < effect / 20


@pytest.mark.parametrize("other", [{"hidden_size": 32}, {"num_hidden_layers": 1}, {"num_hidden_layers": 3}], ids=str)
def test_the_adapter_of_another_model_is_refused(tied_base, tmp_path, other):
    model = transformers.LlamaForCausalLM(transformers.AutoConfig.from_pretrained(tied_base, **other))
    trained(model, tmp_path / "adapter", target_modules=ATTENTION)
    with pytest.raises(SetupError, match="does not fit the base model"):
        merged(tied_base, tmp_path / "adapter")


def test_a_damaged_adapter_is_named(tied_base, tmp_path):
    trained(loaded(tied_base), adapter := tmp_path / "adapter", target_modules=ATTENTION)
    (adapter / "adapter_model.safetensors").write_text("version https://git-lfs")
    with pytest.raises(SetupError, match=r"adapter_model\.safetensors cannot be read"):
        merged(tied_base, adapter)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"peft_type": "PROMPT_TUNING"}, "Only LORA"),
        ({"task_type": "SEQ_2_SEQ_LM"}, "task_type"),
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"alora_invocation_tokens": [1]}, "only after certain tokens"),
        ({"layer_replication": [[0, 1]]}, "repeats layers"),
    ],
)
def test_what_cannot_be_merged_is_refused_from_its_config(tmp_path, change, complaint):
    (tmp_path / CONFIG).write_text(json.dumps({"peft_type": "LORA", "base_model_name_or_path": "a/b"} | change))
    with pytest.raises(SetupError, match=complaint):
        read_lora(tmp_path)


def test_a_quantised_base_is_refused_unless_it_is_fp8():
    refuse_quantised_base("a/b", {"quantization_config": {"quant_method": "fp8"}})
    with pytest.raises(SetupError, match="a/b, is quantised"):
        refuse_quantised_base("a/b", {"quantization_config": {"quant_method": "bitsandbytes"}})
