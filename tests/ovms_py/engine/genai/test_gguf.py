"""A converted GGUF file computes what llama.cpp does, from the file's own values, and is converted once."""

import logging
import math
from dataclasses import replace

import gguf
import numpy as np
import openvino as ov
import openvino.opset13 as op
import pytest
from filelock import FileLock

from ovms_py.engine.genai.batching.loop import Batching
from ovms_py.engine.genai.gguf import store
from ovms_py.engine.genai.gguf.architectures import ARCHITECTURES
from ovms_py.engine.genai.gguf.weights import Weights
from ovms_py.engine.genai.loading import expected_plan
from ovms_py.engine.genai.planning.planner import plan_load
from ovms_py.engine.genai.reference import ReferenceModel
from ovms_py.engine.protocol import Generate, Load, Sampling
from ovms_py.errors import SetupError
from ovms_py.model_files.folder import ModelFolder
from ovms_py.model_files.gguf import FOUR_BIT_TYPES, TYPES, converted_size, read_header, widened_types
from ovms_py.progress import Cancelled, watching
from ovms_py.settings import ModelSettings
from scripts.support import gguf_miniatures
from scripts.support.gguf_miniatures import CASES, PROMPTS
from scripts.support.tested_models import EXACT
from tests.support import gguf_files

Type = gguf.GGMLQuantizationType
FOUR_BITS = {"blk": "Q4_1"}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "user_cache", lambda: tmp_path / "cache")
    return tmp_path / "cache" / "converted"


def load_of(file):
    return Load.alone(ModelSettings("model", file, device="CPU", plugin_config=EXACT), 512)


def conversion(file):
    return store.with_conversions(load_of(file), makes_them=True).folder.path


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_each_architecture_computes_what_llama_cpp_does(tmp_path, name):
    folder = store.converted(ModelFolder(file := gguf_miniatures.write(name, tmp_path / "model.gguf")))
    expected, stateful, best = (
        pytest.approx(CASES[name]["logprobs"], abs=0.01),
        ReferenceModel(folder.path, "CPU", EXACT),
        [],
    )
    for prompt in PROMPTS:
        stateful.reset()
        stateful.read(prompt[:-2])
        best.append(stateful.read(prompt[-2:]).max())
    assert best == expected
    plan = plan_load(replace(load_of(file), folder=folder))
    assert bool(plan.batching) == (CASES[name]["architecture"] not in ("gemma2", "mamba"))
    if plan.batching:
        replies = Batching(plan).complete([Generate(prompt, 1, 0, Sampling(logprobs=True)) for prompt in PROMPTS])
        assert [reply.logprobs[0] for reply in replies] == expected


def test_no_architecture_and_no_type_is_left_out():
    assert {case["architecture"] for case in CASES.values()} == set(ARCHITECTURES)
    read = [Type.F32, Type.F16, *gguf.quants._type_traits]
    assert {kind.value: (kind.name, *gguf.GGML_QUANT_SIZES[kind]) for kind in read} == TYPES


@pytest.mark.parametrize("kind", [name for name, _, _ in TYPES.values()])
def test_each_type_keeps_its_values_and_stays_compressed(tmp_path, monkeypatch, kind):
    monkeypatch.setattr("ovms_py.engine.genai.gguf.weights._PIECE", 5000)
    random, out = np.random.default_rng(0), gguf.GGUFWriter(file := tmp_path / "a.gguf", "llama")
    out.add_tensor("w", stored := gguf_files.random_matrix(random, (64, 512), Type[kind]), raw_dtype=Type[kind])
    gguf_miniatures.finish(out)
    weights, given, rows = Weights([header := read_header(file)]), op.parameter([1, -1, 512]), random.permutation(64)
    products = [weights.product(given, "w", rows), op.matmul(given, weights.matrix("w", rows), False, True)]
    weights.save(ov.Model(products, [given, *weights.stand_ins]), [file], tmp_path / "a.xml")

    compiled = ov.Core().compile_model(tmp_path / "a.xml", "CPU", EXACT)
    exact = gguf.dequantize(stored, Type[kind])[rows].T
    found = compiled(np.eye(512, dtype=np.float32)[None]).values()
    errors = [np.linalg.norm(each[0] - exact) / np.linalg.norm(exact) for each in found]
    is_exact = not widened_types([header]) or kind in ("Q5_0", "Q5_1", "Q5_K", "IQ4_NL", "IQ4_XS", "MXFP4")
    assert errors[0] < (0.001 if is_exact else 0.007) and errors[1] < (0.007 if widened_types([header]) else 0.001)
    constants = [node for node in compiled.get_runtime_model().get_ops() if not node.get_input_size()]
    matrices = [
        it for it in constants if it.get_output_partial_shape(0).is_static and math.prod(it.shape) == exact.size
    ]
    bits = 4 if kind in FOUR_BIT_TYPES else {"F32": 32, "F16": 16, "BF16": 16}.get(kind, 8)
    assert {it.get_element_type().bitwidth for it in matrices} == {bits}
    assert weights.size == pytest.approx(2 * converted_size([header]), rel=0.03)


def test_a_file_is_converted_once_and_again_when_it_or_its_copy_changes(tmp_path, cache, caplog):
    file = gguf_files.write(tmp_path / "mine", types=FOUR_BITS)
    assert "converted copy" in str(expected_plan(load_of(file)).decisions) and not cache.exists()
    with caplog.at_level(logging.INFO, "ovms_py"):
        first = conversion(file)
        assert conversion(file) == first == expected_plan(load_of(file)).load.folder.path
        assert caplog.text.count("Converted") == 1
    (first / "openvino_model.bin").write_bytes(b"")
    assert (conversion(file) / "openvino_model.bin").stat().st_size
    second = conversion(gguf_files.write(tmp_path / "mine", types=FOUR_BITS, keys={"{}.rope.freq_base": 99.0}))
    assert second != first and not first.exists() and list(file.parent.iterdir()) == [file]


def test_a_conversion_goes_when_its_file_has_gone(tmp_path):
    gone, kept, new = (gguf_files.write(tmp_path, types=FOUR_BITS, name=name) for name in ("gone", "kept", "new"))
    folders = [conversion(gone), conversion(kept)]
    gone.unlink()
    conversion(new)
    assert [folder.exists() for folder in folders] == [False, True]


def test_deleting_a_file_leaves_the_conversion_of_another_to_finish(tmp_path):
    (partial := tmp_path / ".converted" / "partial").mkdir(parents=True)
    with FileLock(partial.with_name("lock")):
        store.discard_conversion(tmp_path / "gone.gguf")
        assert partial.exists()
    store.discard_conversion(tmp_path / "gone.gguf")
    assert not partial.exists()


def test_a_conversion_that_stops_or_has_no_place_leaves_nothing(tmp_path, cache):
    def cancel(progress):
        raise Cancelled

    file = gguf_files.write(tmp_path, types=FOUR_BITS)
    with pytest.raises(Cancelled), watching(cancel):
        conversion(file)
    assert not any(path.is_dir() for path in cache.iterdir())
    with pytest.raises(SetupError, match=r"(?s)cannot be written.*--cache_dir"):
        store.converted(ModelFolder(file), str(file))
