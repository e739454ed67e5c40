import os
from dataclasses import replace
from functools import partial

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest

from ovms_py.engine.genai import configs, devices
from ovms_py.engine.genai.rewrites import int8_activations, store
from ovms_py.engine.process import run_in_subprocess
from ovms_py.engine.protocol import Generate, Sampling
from ovms_py.model_files.folder import ModelFolder
from ovms_py.settings import ModelSettings
from scripts.support.tested_models import EXACT, pulled
from tests.support.engine import batching, plan_of

WIDTH = 256
# Each form is right only on the CPUs that get it.
THIS_FORM = devices.Integers.AVX2 if devices.cpu_integers() is devices.Integers.AVX2 else devices.Integers.AVX512
rewrite = partial(int8_activations.rewrite, as_convolutions=THIS_FORM is devices.Integers.AVX2)


def table(storage, seed=0):
    rng = np.random.default_rng(seed)
    weights = rng.normal(0, 30, (WIDTH, WIDTH)).clip(-127, 127).round()
    weights[:, 7] = 0  # as in real models, the channel with huge activations carries little weight
    if storage == "symmetric":
        stored = ops.convert(weights.astype(np.int8), np.float16)
    elif storage == "asymmetric":
        zero = ops.convert(np.full((WIDTH, 1), 128, np.uint8), np.float16)
        stored = ops.subtract(ops.convert((weights + 128).astype(np.uint8), np.float16), zero)
    else:
        stored = ops.constant(weights.astype(np.float16))
    scaled = ops.multiply(stored, rng.uniform(0.001, 0.002, (WIDTH, 1)).astype(np.float16))
    return ops.convert(scaled, np.float32)


def layer(source, storage, seed=0):
    return ops.matmul(source, table(storage, seed), False, True)


def network(storage="symmetric"):
    source = ops.parameter([-1, -1, WIDTH], np.float32)
    difference = ops.subtract(layer(source, storage), layer(source, storage, seed=2))
    return ov.Model([layer(difference, storage)], [source])


def infer(model, values):
    return ov.Core().compile_model(model, "CPU", EXACT)(values)[0]


@pytest.mark.parametrize("storage", ["symmetric", "asymmetric"])
@pytest.mark.parametrize("shape", [(1, 9), (9, 1), (3, 3)])
def test_each_token_keeps_its_result_despite_outliers(storage, shape):
    tokens = np.random.default_rng(1).normal(size=(9, WIDTH)).astype(np.float32)
    tokens[:, 7] = 60  # rounded as it stands, this channel would cause an error of 14%
    tokens[0] *= 1000
    tokens[1] = 0
    values, model = tokens.reshape(*shape, WIDTH), network(storage)
    expected = infer(model, values)
    rewrite(model)
    assert [node.get_type_name() for node in model.get_ops()].count("FakeQuantize") == 1, "two layers share an input"
    error = np.linalg.norm(infer(model, values) - expected, axis=2)
    assert (error <= 0.07 * np.linalg.norm(expected, axis=2) + 1e-6).all()


def largest_error(as_convolutions):
    """Over steps of every length. OpenVINO has a kernel for each, and one of them has been wrong."""
    values, model = np.random.default_rng(1).normal(size=(300, 1, WIDTH)).astype(np.float32), network()
    expected = infer(model, values)
    int8_activations.rewrite(model, as_convolutions=as_convolutions)
    compiled = ov.Core().compile_model(model, "CPU", EXACT)
    errors = (np.linalg.norm(compiled(values[:count])[0] - expected[:count], axis=2) for count in range(1, 301))
    return max(error.max() for error in errors) / np.linalg.norm(expected, axis=2).mean()


@pytest.mark.parametrize(("instructions", "as_convolutions"), [("AVX2", True), ("AVX512_CORE", False)])
def test_each_form_is_right_for_any_number_of_tokens(monkeypatch, instructions, as_convolutions):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", instructions)
    assert run_in_subprocess(partial(largest_error, as_convolutions)) < 0.07


def test_a_huge_activation_on_a_huge_weight_is_not_clipped():
    """Language models depend on a few such pairs."""
    weights = np.zeros((WIDTH, WIDTH), np.int8)
    weights[:, 0] = 127
    source = ops.parameter([-1, -1, WIDTH], np.float32)
    first = ops.matmul(source, ops.multiply(ops.convert(weights, np.float32), np.float32(0.01)), False, True)
    model = ov.Model([ops.matmul(first, np.eye(WIDTH, dtype=np.float32), False, True)], [source])
    rewrite(model)
    assert infer(model, 1000 * np.eye(1, WIDTH, dtype=np.float32)[None]) == pytest.approx(1270, rel=0.02)


@pytest.mark.slow
def test_the_embedding_and_the_head_stay_at_8_bits(tmp_path):
    """Widened to floats, they would take four times the memory, and a sixth of each step."""
    model = ov.Core().read_model(pulled("small") / "openvino_model.xml")
    rewrite(model)
    ov.save_model(model, tmp_path / "model.xml", compress_to_fp16=False)
    running = ov.Core().compile_model(tmp_path / "model.xml", "CPU").get_runtime_model()
    constants = [node for node in running.get_ops() if node.get_rt_info()["layerType"].astype(str) == "Const"]
    tables = [node for node in constants if list(node.get_output_shape(0)) == [49152, 576]]
    assert {node.get_output_element_type(0).get_type_name() for node in tables} == {"i8"}


@pytest.mark.parametrize("storage", ["symmetric", "asymmetric", "float"])
def test_an_embedding_keeps_its_rows(storage):
    ids = ops.parameter([-1, -1], np.int64)
    model = ov.Model([ops.gather(table(storage), ids, 0)], [ids])
    expected = infer(model, np.array([[3, 0, 255]]))
    rewrite(model)
    assert infer(model, np.array([[3, 0, 255]])) == pytest.approx(expected, rel=1e-3)


@pytest.fixture
def suitable_cpu(monkeypatch):
    monkeypatch.setattr(devices, "cpu_integers", lambda: THIS_FORM)
    monkeypatch.setattr(int8_activations, "SMALLEST_REWRITTEN", 0)
    monkeypatch.setattr(ModelFolder, "check", lambda self, needs_detokenizer: None)  # these have no tokenizer


def loaded_from(model, device="CPU"):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(devices, "choose", lambda wanted: wanted)
        patch.setattr(devices, "is_on_discrete_gpu", lambda device: False)
        plan = plan_of(replace(model, device=device, pipeline_type="LM"))
    return plan.graph_folder()


def saved(folder, storage="symmetric", **plugin_config):
    ov.save_model(network(storage), folder / "openvino_model.xml", compress_to_fp16=False)
    (folder / "config.json").write_text("{}")
    return ModelSettings("m", folder, plugin_config=plugin_config)


@pytest.mark.usefixtures("suitable_cpu")
class TestTheCopy:
    def test_is_made_once(self, tmp_path):
        model = saved(tmp_path)
        graph = loaded_from(model) / "openvino_model.xml"
        assert "FakeQuantize" in graph.read_text()
        os.utime(graph, (1, 1))
        assert loaded_from(model) == graph.parent
        assert graph.stat().st_mtime == 1

    def test_follows_the_model(self, tmp_path):
        model = saved(tmp_path)
        loaded_from(model)
        (tmp_path / "config.json").write_text('{"new": 1}')
        assert (loaded_from(model) / "config.json").read_text() == '{"new": 1}'

    def test_is_made_again_if_damaged(self, tmp_path):
        model = saved(tmp_path)
        weights = loaded_from(model) / "openvino_model.bin"
        whole = weights.read_bytes()
        weights.write_bytes(whole[:100])
        loaded_from(model)
        assert weights.read_bytes() == whole

    def test_goes_under_the_cache_dir_if_there_is_one(self, tmp_path):
        model = saved(tmp_path, CACHE_DIR=str(tmp_path / "cache"))
        assert loaded_from(model).is_relative_to(tmp_path / "cache")

    def test_gives_way_to_the_model_if_it_cannot_be_written(self, tmp_path, caplog):
        model = saved(tmp_path, CACHE_DIR=str(tmp_path / "config.json"))
        assert loaded_from(model) == tmp_path
        assert "--cache_dir" in caplog.text

    def test_gives_way_to_the_model_if_its_maker_is_killed(self, tmp_path, caplog, monkeypatch):
        monkeypatch.setattr(store._Copy, "write", partial(os._exit, 1))
        assert loaded_from(saved(tmp_path)) == tmp_path
        assert "killed" in caplog.text

    @pytest.mark.parametrize(
        ("device", "options"),
        [
            ("GPU", {}),
            ("CPU", {"storage": "float"}),
            ("CPU", {"DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}),
            ("CPU", {"DEVICE_PROPERTIES": {"CPU": {"EXECUTION_MODE_HINT": "ACCURACY"}}}),
        ],
    )
    def test_is_not_made_for(self, tmp_path, device, options):
        assert loaded_from(saved(tmp_path, **options), device) == tmp_path

    @pytest.mark.slow
    def test_of_a_real_model_answers(self, tmp_path):
        options = {"CACHE_DIR": str(tmp_path), "INFERENCE_NUM_THREADS": 1}
        backend = batching(ModelSettings("m", pulled("small"), device="CPU", plugin_config=options), 512)
        assert list(tmp_path.glob("*/model/openvino_model.bin"))
        task = Generate(prompt=[], max_tokens=3, seed=0, sampling=Sampling())
        [reply] = backend.pipeline.generate(["Monday, Tuesday, Wednesday,"], [configs.generation_config(task, None)])
        assert reply.m_generation_ids == [" Thursday, Friday"]
