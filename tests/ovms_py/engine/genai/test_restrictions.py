"""What a back end states, as a request meets it."""

from pathlib import Path

import pytest

from ovms_py.engine.genai.planning.restrictions import restricted
from ovms_py.engine.protocol import Limits, Sampling
from ovms_py.errors import InvalidRequest
from ovms_py.settings import DraftSettings
from ovms_py.text.plan import check_features
from ovms_py.text.request import Request

JSON = {"type": "json_object"}


@pytest.mark.parametrize(("device", "draft_device"), [("NPU", None), ("CPU", "NPU")])
def test_a_draft_on_an_npu_rules_out_grammars_and_nothing_else(device, draft_device):
    limits = restricted(Limits(device, "stateful", speculation="draft"), DraftSettings(Path(), draft_device))
    check_features(Request("Hi"), limits, guided=False)
    for response_format, param in ((JSON, "response_format"), (None, "tools")):
        with pytest.raises(InvalidRequest, match="draft model on an NPU") as raised:
            check_features(Request("Hi", response_format=response_format), limits, guided=True)
        assert raised.value.param == param


def test_features_that_conflict_are_each_served_alone():
    limits, beams = restricted(Limits("CPU", "batching"), None), Sampling(best_of=2)
    check_features(Request("Hi", beams), limits, guided=False)
    check_features(Request("Hi", stream=True), limits, guided=True)
    for request, guided in ((Request("Hi", beams, stream=True), False), (Request("Hi", beams), True)):
        with pytest.raises(InvalidRequest, match=r"^best_of: "):
            check_features(request, limits, guided=guided)


def test_a_draft_makes_guided_replies_greedy_and_an_eagle_all():
    drafts = (None, DraftSettings(Path()), DraftSettings(Path(), eagle3_mode=True))
    stated = [restricted(Limits("CPU", "batching"), draft).greedy for draft in drafts]
    assert stated == ["on request", "guided", "always"]


def test_an_eagle3_draft_is_spared_what_would_break_its_pipeline():
    limits = restricted(Limits("CPU", "batching"), DraftSettings(Path(), eagle3_mode=True))
    for feature in ("grammar", "repetition_penalty", "frequency_penalty", "presence_penalty", "min_tokens"):
        assert "EAGLE3" in limits.conflicts[feature,]
    assert limits.min_prompt == 2
