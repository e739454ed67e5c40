"""Settings that change speed and not the reply, so that no end-to-end test would miss them."""

import openvino_genai
import pytest

from ovms_py.engine.genai import configs
from ovms_py.engine.protocol import Generate, Sampling
from ovms_py.settings import DraftSettings, ModelSettings, SchedulerSettings
from tests.support.engine import plan_of


def fields_of(config, names):
    return {name: getattr(config, name) for name in names}


def test_the_scheduler_gets_its_sizes_and_switches():
    given = {"max_num_seqs": 3, "max_num_batched_tokens": 64, "cache_size": 2, "cache_interval_multiplier": 5}
    for switch in (False, True):
        given |= {"enable_prefix_caching": switch, "dynamic_split_fuse": not switch}
        config = configs.scheduler_config(SchedulerSettings(**given), None)
        assert fields_of(config, given) == given
        assert not config.use_cache_eviction and not config.use_sparse_attention


def test_cache_eviction():
    given = {"start_size": 32, "recent_size": 64, "max_cache_size": 256, "aggregation_mode": "SUM"}
    given |= {"apply_rotation": True, "snapkv_window_size": 4}
    given["kv_crush_config"] = {"budget": 2, "anchor_point_mode": "MEAN", "rng_seed": 7}
    config = configs.scheduler_config(SchedulerSettings(cache_eviction_config=given), None)
    eviction, crush = config.cache_eviction_config, config.cache_eviction_config.kvcrush_config
    assert config.use_cache_eviction
    assert (eviction.get_start_size(), eviction.get_recent_size(), eviction.get_max_cache_size()) == (32, 64, 256)
    assert (eviction.aggregation_mode.name, eviction.apply_rotation, eviction.snapkv_window_size) == ("SUM", True, 4)
    assert (crush.budget, crush.anchor_point_mode.name, crush.rng_seed) == (2, "MEAN", 7)


@pytest.mark.parametrize(("mode", "expected"), [({}, "TRISHAPE"), ({"mode": "XATTENTION"}, "XATTENTION")])
def test_sparse_attention(mode, expected):
    given = {
        "num_last_dense_tokens_in_prefill": 10,
        "num_retained_start_tokens_in_cache": 32,
        "num_retained_recent_tokens_in_cache": 96,
        "xattention_threshold": 0.5,
        "xattention_block_size": 128,
        "xattention_stride": 16,
    }
    config = configs.scheduler_config(SchedulerSettings(sparse_attention_config=given | mode), None)
    assert config.use_sparse_attention and config.sparse_attention_config.mode.name == expected
    assert fields_of(config.sparse_attention_config, given) == given


@pytest.mark.parametrize(("value", "is_on"), [(True, True), ("true", True), (False, False), ("false", False)])
def test_prompt_lookup_reaches_the_pipeline_only_as_true(small_model, value, is_on):
    plan = plan_of(ModelSettings("m", small_model, device="CPU", plugin_config={"prompt_lookup": value}))
    given = plan.pipeline_options().get("prompt_lookup", "absent")
    assert (plan.limits.speculation, given) == (("lookup", True) if is_on else (None, "absent"))


def test_a_draft_model_gets_its_folder_device_and_scheduler(small_model, monkeypatch):
    # The engine's own draft_model returns an object that cannot be looked into.
    monkeypatch.setattr(openvino_genai, "draft_model", lambda *arguments, **options: (arguments, options))
    plan = plan_of(ModelSettings("m", small_model, device="CPU", draft=DraftSettings(small_model)))
    assert (plan.limits.speculation, plan.pipeline_options()["draft_model"]) == ("draft", ((small_model, "CPU"), {}))
    draft = DraftSettings(small_model, "CPU", True, SchedulerSettings(cache_size=3))
    (_, device), options = plan_of(ModelSettings("m", small_model, device="AUTO", draft=draft)).pipeline_options()[
        "draft_model"
    ]
    assert (device, options["eagle3_mode"], options["scheduler_config"].cache_size) == ("CPU", True, 3)


@pytest.mark.parametrize(
    ("speculation", "asked", "expected"),
    [
        (None, {"num_assistant_tokens": 7, "max_ngram_size": 2}, (0, 0, 0)),
        ("draft", {}, (5, 0, 0)),
        ("draft", {"num_assistant_tokens": 7, "max_ngram_size": 2}, (7, 0, 0)),
        ("draft", {"assistant_confidence_threshold": 0.5}, (0, 0.5, 0)),
        ("lookup", {"assistant_confidence_threshold": 0.5}, (5, 0, 3)),
        ("lookup", {"num_assistant_tokens": 7, "max_ngram_size": 2}, (7, 0, 2)),
    ],
)
def test_a_request_speculates_as_its_pipeline_can(speculation, asked, expected):
    config = configs.generation_config(Generate([0], 1, 0, Sampling(**asked)), speculation)
    assert (config.num_assistant_tokens or 0, config.assistant_confidence_threshold, config.max_ngram_size) == expected
