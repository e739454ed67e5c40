"""A short run of the soak's random traffic, against the model without any cache."""

import pytest

from scripts.correctness.differential import COMPILED, DEVICE, compare
from scripts.support.tested_models import pulled
from tests.support.miniatures import miniature

ALWAYS_SEEN = ("forks", "follow-ups", "n", "grammars", "penalties", "stop strings", "steered replies compared")


@pytest.mark.parametrize(("setup", "requests"), [("plain", 25), ("copies", 12)])
@pytest.mark.slow
def test_real_weights(small_model, setup, requests):
    report = compare(small_model, setup, requests, seed=0)
    assert report.mismatches == []
    assert report.counts["tokens compared"] > 40


@pytest.mark.slow
def test_tool_calls_on_real_weights():
    report = compare(pulled("granite"), "tools", 8, seed=0)
    assert report.mismatches == []
    assert report.counts["calls"] >= 4 and report.counts["follow-ups"]


@pytest.mark.parametrize("setup", ["lookup", "draft"])
@pytest.mark.slow
def test_speculation(setup):
    report = compare(miniature("llama"), setup, 60, seed=0)
    assert report.mismatches == []
    assert report.counts["tokens compared"] > 60


@pytest.mark.parametrize("name", ["llama", "granite-4-h"])
def test_miniatures(name):
    report = compare(miniature(name), "plain", 150, seed=0)
    assert report.mismatches == []
    assert all(report.counts[kind] for kind in (*ALWAYS_SEEN, "cancellations", "pauses", "beams"))


@pytest.mark.skipif(DEVICE == "CPU", reason="`scripts/check gpu` runs it")
@pytest.mark.parametrize(("precision", "tolerance"), [("f16", 0.2), ("i8", 0.4)])
def test_a_gpu_s_own_arithmetic(precision, tolerance):
    # The plugin would reuse a model that it compiled for another precision of the cache.
    arithmetic = {"KV_CACHE_PRECISION": precision, "CACHE_DIR": str(COMPILED / precision)}
    report = compare(miniature("llama"), "plain", 150, seed=0, arithmetic=arithmetic, tolerance=tolerance)
    assert report.mismatches == []
    assert report.counts["tokens compared"] > 150
