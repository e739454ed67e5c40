"""What models count before their engine is asked, and so without starting one."""

import asyncio
from dataclasses import replace

import pytest

from io_processing.conversation import Conversation, Message, Tool
from ovms_py.errors import InvalidRequest
from ovms_py.model_files.fingerprint import Fingerprint
from ovms_py.processor import read_processor
from ovms_py.scoring.inputs import EmbedderInputs, RerankerInputs
from ovms_py.serving.model import ModelVersion
from ovms_py.settings import ModelSettings, ServerSettings
from ovms_py.text.language_model import LanguageModel
from ovms_py.text.request import NamedTool, Request

HUGE = "word " * 200_000


@pytest.fixture(scope="module")
def settings(small_model):
    return ModelSettings("model", small_model)


@pytest.fixture(scope="module")
def processor(settings):
    return read_processor(settings)


def test_a_count_holds_only_the_tools_that_may_be_called(settings):
    version = ModelVersion.read(Fingerprint.take(settings))

    async def count_tokens(request):
        return await LanguageModel(version, ServerSettings()).count_tokens(request)

    def count(names, choice="auto"):
        conversation = Conversation([Message("user", "Hello")], [Tool(name) for name in names])
        return asyncio.run(count_tokens(Request(conversation, tool_choice=choice)))

    assert count("ab", "none") == count("") < count("ab", NamedTool("b")) == count("b") < count("ab")


@pytest.fixture
def wary(processor):
    def encode(text, **options):
        assert len(text) < len(HUGE)
        return processor.encode(text, **options)

    return replace(processor, encode=encode)


@pytest.mark.parametrize(("query", "document", "label"), [("a", HUGE, "documents"), (HUGE, "a", "query")], ids=[1, 2])
def test_a_huge_text_is_refused_without_being_encoded_whole(settings, wary, query, document, label):
    with pytest.raises(InvalidRequest, match=r"has \d+ characters") as raised:
        RerankerInputs(settings, wary).tasks(query, [document])
    assert (raised.value.param, raised.value.code) == (label, "context_length_exceeded")


def test_a_huge_text_is_truncated_without_being_encoded_whole(settings, processor, wary):
    (task,) = EmbedderInputs(settings, wary).tasks([HUGE], truncate=True)
    assert list(task.ids[0]) == processor.encode(HUGE)[: processor.context_length]


def test_a_text_of_no_tokens_is_refused(settings, processor):
    with pytest.raises(InvalidRequest, match=r"input\[1\] has no tokens"):
        EmbedderInputs(settings, processor).tasks(["a", ""], truncate=False)
