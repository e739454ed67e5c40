"""Log-probabilities that the small model and the CPU never give. tests/end_to_end/api/test_sampling.py has the rest."""

import asyncio
import math
from types import SimpleNamespace

import pytest

from io_processing import Vocabulary
from ovms_py.api import limits
from ovms_py.api.logprobs import bounded
from ovms_py.api.openai.completions import CompletionReply, CompletionRequest
from ovms_py.engine.protocol import Limits
from ovms_py.errors import InvalidRequest
from ovms_py.text.request import PromptLogprobs, TokenLogprob


def scores_of(echo, *events):
    reply = CompletionReply(CompletionRequest(model="m", prompt=echo, echo=True, logprobs=3), [echo])
    reply.generation = SimpleNamespace(processor=SimpleNamespace(vocabulary=Vocabulary.of_bytes(["<s>"])))
    for event in events:
        list(reply.add(0, event))
    return reply.all_logprobs(0)


def test_offsets_leave_out_what_the_text_lacks():
    rest = [TokenLogprob(piece, -1) for piece in (b" a", b" ", b"\xc3", b"\xa9", b"<s>", b" b")]
    written = [TokenLogprob(piece, -1) for piece in (b"<s>", b"c", b"d")]
    scores = scores_of("a é<s> b", PromptLogprobs(b"<s>", rest), *written)
    assert scores["text_offset"] == [0, 0, 1, 2, 2, 3, 6, 8, 8, 9]


def test_a_token_never_hides_a_likelier_one_that_is_spelled_alike():
    top = [TokenLogprob(*each) for each in ((b"a", -1), (b"\xc3", -2), (b"\xc4", -math.inf))]
    scores = scores_of("a", TokenLogprob(b"a", -5, top))
    assert scores["top_logprobs"] == [{"a": -1, "bytes:\\xc3": -2, "bytes:\\xc4": -9999}]


def test_without_alternatives_only_a_plain_logprobs_of_1_is_served():
    lacking = Limits("GPU", "batching", conflicts={("prompt_logprobs",): "not here", ("top_logprobs",): "not here"})
    model = SimpleNamespace(engine=SimpleNamespace(available=lambda: SimpleNamespace(limits=lacking)))

    def prepared(**fields):
        body = CompletionRequest(model="m", prompt="a", **fields)
        return asyncio.run(CompletionReply(body, ["a"]).prepare(model, body.translate()))[0].sampling

    sampling = prepared(logprobs=1)
    assert (sampling.logprobs, sampling.top_logprobs) == (True, 0)
    with pytest.raises(InvalidRequest, match=r"^logprobs: not here"):
        prepared(logprobs=2)
    with pytest.raises(InvalidRequest, match=r"^echo: not here"):
        prepared(logprobs=1, echo=True)


MOST = limits.LOGPROBS // (20 * 100)


@pytest.mark.parametrize(
    ("asked", "context", "given"),
    [(None, None, MOST), (None, 8192, MOST), (9999, 8192, MOST), (None, 200, None), (5, None, 5), (0, None, 0)],
)
def test_choices_end_where_their_alternatives_reach_the_limit(asked, context, given):
    body = CompletionRequest(model="m", prompt=["a", "b"], n=50, logprobs=20, echo=True, max_tokens=asked)
    assert [request.sampling.max_tokens for request in bounded(body.translate(), context)] == [given] * 2
