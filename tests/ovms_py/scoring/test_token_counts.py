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


def test_a_huge_query_is_cut_and_a_huge_document_split_without_being_encoded_whole(settings, processor, wary):
    document = "".join(f"Line {number}:  caf\u00e9s,\n\tand so on. " for number in range(2000))
    tasks, owners = RerankerInputs(settings, wary).tasks(HUGE, ["", document])
    empty, *rows = (list(row) for task in tasks for row in task.ids)
    half = processor.context_length // 2
    assert empty == processor.encode(HUGE[:99_999])[:half] and all(row[:half] == empty for row in rows)
    assert [token for row in rows for token in row[half:]] == processor.encode(document)
    assert owners == [0] + [1] * len(rows) and {len(row) for row in rows[:-1]} == {processor.context_length}


def test_each_chunk_ends_as_the_prompt_that_the_client_wrote_for_a_decoder(settings, processor):
    end = "<|im_end|>\n<|im_start|>assistant\n"
    (task,), _ = RerankerInputs(settings, replace(processor, context_length=20)).tasks("a", [" word" * 20 + end])
    assert [list(row) for row in task.ids] == [processor.encode("a" + " word" * count + end) for count in (13, 7)]


def test_too_many_chunks_are_refused_before_the_rest_is_encoded(settings, processor):
    encoded = []

    def encode(text, **options):
        encoded.append(text)
        return processor.encode(text, **options)

    inputs = RerankerInputs(replace(settings, max_allowed_chunks=3), replace(processor, encode=encode))
    assert inputs.tasks("a", ["b"] * 3)[1] == [0, 1, 2]
    for documents in (["b"] * 4, [HUGE]):
        with pytest.raises(InvalidRequest, match=r"more than 3 chunks.*--max_allowed_chunks"):
            inputs.tasks("a", documents)
    assert sum(map(len, encoded)) < len(HUGE) / 4


def test_a_huge_text_is_truncated_without_being_encoded_whole(settings, processor, wary):
    (task,) = EmbedderInputs(settings, wary).tasks([HUGE], truncate=True)
    assert list(task.ids[0]) == processor.encode(HUGE)[: processor.context_length]


def test_a_text_of_no_tokens_is_refused(settings, processor):
    with pytest.raises(InvalidRequest, match=r"input\[1\] has no tokens"):
        EmbedderInputs(settings, processor).tasks(["a", ""], truncate=False)
