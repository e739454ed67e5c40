"""Each module and setting of sentence-transformers gives what that library gives, or is refused by name."""

import json
import shutil
from typing import get_args

import numpy
import pytest
import torch
from sentence_transformers.sentence_transformer.modules import Dropout, LayerNorm, Normalize

from ovms_py.engine.genai.scoring.backends import Embedder
from ovms_py.engine.genai.scoring.tensor_files import read_tensors
from ovms_py.errors import SetupError
from ovms_py.kinds import EMBEDDINGS
from ovms_py.model_files.sentence_modules import Activation, Mode, read_modules
from ovms_py.processor import read_processor
from ovms_py.scoring.inputs import EmbedderInputs
from ovms_py.settings import ModelSettings
from scripts.support.tested_models import EXACT, TESTED, pulled
from tests.support.embedders import TEXTS, WIDTH, add_modules, causal_embedder, dense, reference_vectors, write_json
from tests.support.engine import plan_of
from tests.support.saved import ENCODINGS

MEAN = {"pooling_mode": "mean"}
PROMPT = {"prompts": {"ask": "Find THIS:"}, "default_prompt_name": "ask"}
SWITCHES = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken")


@pytest.fixture
def folder(tmp_path):
    return causal_embedder(tmp_path / "model")


def served(folder, texts=TEXTS, **settings):
    model = ModelSettings("model", folder, EMBEDDINGS, device="CPU", plugin_config=EXACT, **settings)
    (task,) = EmbedderInputs(model, read_processor(model)).tasks(texts, truncate=False)
    return numpy.array(Embedder(plan_of(model)).score(task).rows)


def assert_agrees(folder, normalize=False):
    expected = reference_vectors(folder, normalize=normalize)
    assert served(folder, normalize=normalize) == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize(
    ("pooling", "settings"),
    [
        ({"pooling_mode": get_args(Mode)[::-1]}, {}),
        ({f"pooling_mode_{name}": True for name in SWITCHES[::-1]}, {}),
        ({"pooling_mode_cls_token": False}, {}),
        ({"pooling_mode": "max", "pooling_mode_cls_token": True}, {}),
        ({"pooling_mode": get_args(Mode), "include_prompt": False}, PROMPT),
        (MEAN, PROMPT | {"do_lower_case": True, "max_seq_length": 12, "truncate_dim": 10}),
        (MEAN, {"prompts": PROMPT["prompts"]}),
    ],
    ids=["names", "switches", "no switch", "name over switch", "prompt left out", "settings", "prompt not default"],
)
def test_pooling_and_settings(folder, pooling, settings):
    assert_agrees(add_modules(folder, pooling, **settings))


def test_a_tokenizer_that_cuts_on_the_left(folder):
    config = json.loads((folder / "tokenizer_config.json").read_text())
    write_json(folder / "tokenizer_config.json", config | {"truncation_side": "left"})
    assert_agrees(add_modules(folder, MEAN, max_seq_length=8))


def test_every_activation_and_layer(folder):
    norm = LayerNorm(24)
    for weight in norm.parameters():
        torch.nn.init.normal_(weight)
    # The residual connections carry each layer's part to the end.
    layers = [dense(24, 24, name, use_residual=True) for name in get_args(Activation)]
    add_modules(folder, MEAN, dense(bias=False, use_residual=True), Dropout(), Normalize(), norm, *layers)
    assert_agrees(folder)
    assert_agrees(folder, normalize=True)


@pytest.mark.slow
def test_a_real_model_reads_what_it_was_trained_to_unless_max_context_is_set():
    text = ["Cats sleep on sofas. " * 55 + "The central bank raised interest rates again. " * 15]
    expected = reference_vectors(TESTED["embeddings"], text)[0]
    assert served(pulled("embeddings"), text)[0] @ expected > 0.995  # 8-bit weights
    assert served(pulled("embeddings"), text, max_context=512)[0] @ expected < 0.98


def test_normalize_can_be_turned_off_for_a_model_that_ends_in_it(folder, tmp_path):
    plain = add_modules(causal_embedder(tmp_path / "plain"), MEAN)
    assert served(add_modules(folder, MEAN, Normalize()), normalize=False) == pytest.approx(
        served(plain, normalize=False)
    )


@pytest.mark.parametrize("element", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("layout", ["safetensors", "zip", "stream"])
def test_weights_are_read_without_pytorch(tmp_path, layout, element):
    import safetensors.torch

    state = dense().to(element).state_dict()
    path = tmp_path / ("model.safetensors" if layout == "safetensors" else "pytorch_model.bin")
    if layout == "safetensors":
        safetensors.torch.save_file(state, path)
    else:
        state["view"] = state["linear.weight"].T[3:]
        torch.save(state, path, _use_new_zipfile_serialization=layout == "zip")
    assert {name: tensor.tolist() for name, tensor in read_tensors(path).items()} == {
        name: tensor.tolist() for name, tensor in state.items()
    }
    whole = path.read_bytes()
    for missing in (1, 100, *(tensor.untyped_storage().nbytes() for tensor in state.values())):
        path.write_bytes(whole[:-missing])
        with pytest.raises(SetupError, match="cannot be read as weights"):
            read_tensors(path)


def test_a_checkpoint_runs_no_code(tmp_path):
    class Maker:
        def __reduce__(self):
            return shutil.copyfile, (__file__, str(tmp_path / "made"))

    torch.save({"linear.weight": Maker()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(SetupError, match=r"shutil\.copyfile"):
        read_tensors(tmp_path / "pytorch_model.bin")
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("file", "changes", "said"),
    [
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "median"),
        ("2_Dense/config.json", {"activation_function": "torch.nn.modules.activation.PReLU"}, "PReLU"),
        ("2_Dense/config.json", {"activation_function": "custom.Tanh"}, "custom.Tanh"),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}, "token_embeddings"),
        ("sentence_bert_config.json", {"transformer_task": "fill-mask"}, "fill-mask"),
        ("sentence_bert_config.json", {"modality_config": {"text": {}, "message": {}}}, "chat template"),
        ("config_sentence_transformers.json", {"default_prompt_name": "ask"}, "not in prompts"),
        ("modules.json", {"type": "pylate.models.Dense.Dense"}, "pylate.models.Dense.Dense"),
        ("modules.json", {"path": "../other"}, "not the name of a folder"),
    ],
)
def test_what_cannot_be_computed_is_named(folder, file, changes, said):
    content = json.loads((add_modules(folder, MEAN, dense()) / file).read_text())
    (content[-1] if isinstance(content, list) else content).update(changes)
    write_json(folder / file, content)
    with pytest.raises(SetupError, match=said):
        read_modules(folder)


def test_a_pooling_that_does_not_fit_the_dense_layer_is_refused(folder):
    add_modules(folder, {"pooling_mode": ["cls", "max"]}, dense(2 * WIDTH))
    with pytest.raises(SetupError, match="vectors of 128 numbers, but these have 64"):
        served(folder, pooling="MEAN")


@pytest.mark.parametrize("encode", ENCODINGS.values(), ids=ENCODINGS)
def test_files_as_editors_save_them(folder, encode):
    expected = read_modules(add_modules(folder, {"pooling_mode": "max"}, dense(), **PROMPT))
    for file in (folder / "modules.json", *folder.glob("*sentence*.json"), *folder.glob("*/config.json")):
        file.write_bytes(encode(file.read_text()))
    assert read_modules(folder) == expected
