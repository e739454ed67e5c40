"""Scales that stay in 16 bits change no result."""

import shutil
from dataclasses import replace

import nncf
import numpy
import openvino
import openvino.opset15 as op
import pytest

from ovms_py.engine.genai import devices
from ovms_py.engine.genai.batching.loop import Batching
from ovms_py.engine.genai.rewrites import narrow_scales
from ovms_py.engine.protocol import Generate, Sampling
from ovms_py.settings import ModelSettings
from tests.support.engine import plan_of
from tests.support.miniatures import miniature

pytestmark = pytest.mark.skipif(
    devices.cpu_integers() in (devices.Integers.AMX, devices.Integers.OTHER), reason="this CPU's scales are left alone"
)


def compressed(graph, mode):
    return nncf.compress_weights(graph, mode=nncf.CompressWeightsMode(mode), group_size=16, all_layers=True)


@pytest.mark.parametrize("mode", ["int4_asym", "int4_sym"])
def test_the_plugin_holds_no_wide_copy_and_computes_the_same(mode):
    def run():
        compiled = openvino.Core().compile_model(graph, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        constants = (node for node in compiled.get_runtime_model().get_ops() if not node.get_input_size())
        return {node.get_element_type() for node in constants}, compiled(given)[0].tolist()

    random, tokens = numpy.random.default_rng(0), op.parameter([-1, 1, 64], numpy.float32)
    weights, given = (random.standard_normal(shape, numpy.float32) for shape in ((32, 64), (3, 1, 64)))
    graph = compressed(openvino.Model([op.matmul(tokens, weights, False, True)], [tokens]), mode)
    types, expected = run()
    narrow_scales.keep_narrow(graph.get_ops())
    assert openvino.Type.f16 not in types
    assert run() == (types | {openvino.Type.f16}, expected)


@pytest.mark.slow
@pytest.mark.parametrize("properties", [{}, {"DYNAMIC_QUANTIZATION_GROUP_SIZE": 16, "INFERENCE_PRECISION_HINT": "f32"}])
def test_a_batched_model_gives_the_same_log_probabilities_from_the_compile_cache_too(tmp_path, monkeypatch, properties):
    folder = shutil.copytree(miniature("llama"), tmp_path / "model", ignore=shutil.ignore_patterns(".*", "*_model.*"))
    graph = compressed(openvino.Core().read_model(miniature("llama") / "openvino_model.xml"), "int4_asym")
    openvino.save_model(graph, folder / "openvino_model.xml", compress_to_fp16=False)
    plan = plan_of(ModelSettings("m", folder, device="CPU", plugin_config=properties), 512)
    cached = replace(plan, properties={**plan.properties, "CACHE_DIR": str(tmp_path / "compiled")})
    task = Generate(range(500, 540), 8, 0, Sampling(logprobs=True))
    expected = Batching(replace(plan, batching=replace(plan.batching, narrow_scales=False))).complete([task])

    found, scales_of = [], narrow_scales._scales_of
    monkeypatch.setattr(narrow_scales, "_scales_of", lambda node: found.append(scales_of(node)) or found[-1])
    assert [Batching(each).complete([task]) for each in (plan, cached, cached)] == [expected] * 3
    assert any(found)
