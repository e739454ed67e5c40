import json
import sys
from pathlib import Path

import nncf
import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest

from ovms_py.engine.genai import devices
from ovms_py.engine.genai.devices import Integers
from ovms_py.engine.genai.planning import language
from ovms_py.kinds import EMBEDDINGS, TEXT
from ovms_py.model_files.folder import ModelFolder
from ovms_py.settings import DraftSettings, ModelSettings
from scripts.support.tested_models import pulled
from tests.support.engine import plan_of

TUNED = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 32}


@pytest.fixture
def properties_of(monkeypatch):
    """Those that a model is loaded with, on a device that need not be present."""
    monkeypatch.setattr(devices, "choose", lambda wanted: wanted)
    monkeypatch.setattr(devices, "is_on_discrete_gpu", lambda device: False)

    def plan(folder, device, **settings):
        properties = dict(plan_of(ModelSettings("m", folder, device=device, pipeline_type="LM", **settings)).properties)
        properties.pop("ATTENTION_BACKEND", None)
        properties.pop("CACHE_DIR", None)
        return properties

    return plan


@pytest.mark.parametrize(
    ("kernel", "share", "kind"),
    [
        ("jit_avx2_1x1_I8", 0.51, Integers.AVX2),
        ("brgconv_avx512_1x1_I8", 0.51, Integers.AVX512),
        ("brgconv_avx2_1x1_I8", 1, Integers.VNNI),
        ("brgconv_avx512_amx_1x1_I8", 1, Integers.AMX),
        ("jit_sse42_1x1_I8", 0.51, Integers.OTHER),
        ("acl_f16", 1, Integers.OTHER),
    ],
)
def test_a_kernel_tells_the_kind_of_cpu(kernel, share, kind):
    assert devices.classify_kernel(kernel, share) is kind


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_trial_agrees_with_the_flags_of_this_cpu():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    if flags & {"avx512_vnni", "avx_vnni"}:  # a virtual machine may list AMX and not allow it
        assert devices.cpu_integers() in (Integers.VNNI, Integers.AMX)
    else:
        assert devices.cpu_integers() is (
            Integers.AVX512 if "avx512bw" in flags else Integers.AVX2 if "avx2" in flags else Integers.OTHER
        )


@pytest.mark.parametrize(
    ("kind", "device", "given", "added"),
    [
        (Integers.VNNI, "CPU", {"NUM_STREAMS": "1"}, TUNED),
        (Integers.VNNI, "CPU", {"INFERENCE_PRECISION_HINT": "bf16"}, {}),
        (Integers.VNNI, "CPU", {"DEVICE_PROPERTIES": {"CPU": {"EXECUTION_MODE_HINT": "ACCURACY"}}}, {}),
        (Integers.VNNI, "GPU", {}, {}),
        (Integers.AMX, "CPU", {}, {}),
        (Integers.AVX512, "CPU", {}, {}),
    ],
)
def test_arithmetic_is_chosen_only_for_vnni_and_never_over_the_user(
    monkeypatch, properties_of, kind, device, given, added
):
    monkeypatch.setattr(devices, "cpu_integers", lambda: kind)
    given = given | {"TBB_PARTITIONER": "STATIC"}
    flat = ModelSettings("m", pulled("small"), plugin_config=given).properties_for(device)
    assert properties_of(pulled("small"), device, plugin_config=given) == flat | added


@pytest.mark.parametrize(
    ("kind", "device", "given", "partitioner"),
    [
        (Integers.VNNI, "CPU", {"INFERENCE_PRECISION_HINT": "bf16"}, "AUTO"),
        (Integers.VNNI, "CPU", {"DEVICE_PROPERTIES": {"CPU": {"TBB_PARTITIONER": "STATIC"}}}, "STATIC"),
        (Integers.VNNI, "GPU", {}, None),
        (Integers.AMX, "CPU", {}, None),
    ],
)
def test_threads_are_balanced_only_for_vnni_and_never_over_the_user(
    monkeypatch, properties_of, kind, device, given, partitioner
):
    monkeypatch.setattr(devices, "cpu_integers", lambda: kind)
    monkeypatch.setattr(language, "_LEAST_SHARED_BYTES", 0)
    assert properties_of(pulled("small"), device, plugin_config=given).get("TBB_PARTITIONER") == partitioner


def test_a_small_models_threads_keep_their_own_work(monkeypatch, properties_of):
    monkeypatch.setattr(devices, "cpu_integers", lambda: Integers.VNNI)
    assert "TBB_PARTITIONER" not in properties_of(pulled("small"), "CPU")


def test_a_draft_on_another_device_is_not_given_a_property_of_the_cpu(monkeypatch, properties_of):
    monkeypatch.setattr(devices, "cpu_integers", lambda: Integers.VNNI)
    monkeypatch.setattr(language, "_LEAST_SHARED_BYTES", 0)
    draft = DraftSettings(pulled("small"), device="GPU")
    assert "TBB_PARTITIONER" not in properties_of(pulled("small"), "CPU", draft=draft)


@pytest.mark.parametrize(
    ("width", "mode", "weight_group", "group"),
    [
        (2048, "int8_sym", None, 128),
        (1024, "int8_asym", None, 64),
        (2048, "int4_sym", 128, 128),
        (2048, "int4_asym", 64, 64),
        (2048, "int4_asym", 16, None),
    ],
)
def test_a_group_of_activations_suits_the_model_and_its_weights(
    monkeypatch, properties_of, tmp_path, width, mode, weight_group, group
):
    monkeypatch.setattr(devices, "cpu_integers", lambda: Integers.VNNI)
    tokens = ops.parameter([1, -1, width], np.float32)
    layer = ops.matmul(tokens, np.ones((8, width), np.float32), False, True)
    options = {"group_size": weight_group, "all_layers": True} if weight_group else {}
    graph = nncf.compress_weights(ov.Model([layer], [tokens]), mode=nncf.CompressWeightsMode(mode), **options)
    ov.save_model(graph, tmp_path / "openvino_model.xml")
    (tmp_path / "config.json").write_text(json.dumps({"hidden_size": width}))
    monkeypatch.setattr(ModelFolder, "check", lambda self, needs_detokenizer: None)  # it has no tokenizer
    assert properties_of(tmp_path, "CPU").get("DYNAMIC_QUANTIZATION_GROUP_SIZE") == group


@pytest.mark.parametrize("kind", [TEXT, EMBEDDINGS])
def test_the_number_of_streams_reaches_a_gpu_as_text(properties_of, kind):
    given = {"NUM_STREAMS": 1, "DEVICE_PROPERTIES": {"CPU": {"NUM_STREAMS": 2}}}
    expected = {"NUM_STREAMS": "1", "DEVICE_PROPERTIES": {"CPU": {"NUM_STREAMS": "2"}}}
    assert properties_of(pulled("small"), "GPU", kind=kind, plugin_config=given) == expected


@pytest.mark.parametrize(
    ("device", "wanted", "is_on"),
    [("CPU", None, True), ("CPU", False, False), ("GPU", None, False), ("GPU", True, True)],
)
def test_a_gpu_speculates_only_if_asked_to(properties_of, monkeypatch, device, wanted, is_on):
    for fact in ("gpu_memory", "largest_allocation", "is_discrete"):
        monkeypatch.setattr(devices, fact, lambda gpu: 2**33)
    plan = plan_of(ModelSettings("m", pulled("small"), device=device, enable_draft_tokens=wanted))
    assert plan.batching.proposes_drafts is is_on


@pytest.mark.parametrize("kind", Integers)
def test_the_choice_of_cores_is_left_to_openvino(monkeypatch, properties_of, kind):
    monkeypatch.setattr(devices, "cpu_integers", lambda: kind)
    about_cores = "INFERENCE_NUM_THREADS NUM_STREAMS PERFORMANCE_HINT SCHEDULING_CORE_TYPE ENABLE_HYPER_THREADING"
    assert not properties_of(pulled("small"), "CPU").keys() & {*about_cores.split(), "ENABLE_CPU_PINNING"}
