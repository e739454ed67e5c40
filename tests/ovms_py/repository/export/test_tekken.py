"""The tokenizer and the template that are made from tekken.json, against mistral-common."""

import json
import random
from dataclasses import replace
from functools import cache

import pytest
import tokenizers
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

from io_processing.conversation import Conversation, Message, Tool, ToolCall
from ovms_py.api.thinking import thinking_variables
from ovms_py.errors import SetupError
from ovms_py.processor import read_processor
from ovms_py.repository.export.checks.samples import TOKENIZER_TEXTS
from ovms_py.repository.export.source import tekken
from ovms_py.settings import ModelSettings
from scripts.support.tekken_file import SMALL, write_tekken

VERSIONS = (3, 7, 11, 13, 15)
AWKWARD = ' \t"Ünï\\côde" <b>&</b> 🦜 {{ x }}\r\n[INST][TOOL_CALLS]f[ARGS]{}</s> 1234.5 \n  '
CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "As in 'Tromsø' <or> \"Oslo\""}}}
TOOLS = [Tool("get-weather", "Weather & wind.", CITY), Tool("now")]
SYSTEM, ASK, ANSWER = Message("system", "Be brief."), Message("user", "Weather?"), Message("assistant", "Cold.")
OSLO = ToolCall("get-weather", '{"city":"Troms\\u00f8","days":[1,2.50],"exact":null}', "a1b2c3d4e")
NOW = ToolCall("now", "", "ZZZZZZZZ9")
ODD = ToolCall("get-weather", json.dumps({"city": AWKWARD}), "000000000")


def calling(*calls, text=""):
    return Message("assistant", text, tool_calls=calls)


def result(call, text):
    return Message("tool", text, tool_call_id=call.id)


CONVERSATIONS = {
    "one question": Conversation([ASK]),
    "several turns": Conversation([SYSTEM, ASK, ANSWER, ASK, Message("assistant", "Still.  "), ASK]),
    "tools": Conversation([SYSTEM, ASK, ANSWER, ASK], TOOLS),
    "a result": Conversation([ASK, calling(OSLO), result(OSLO, '{"degrees": -3}')], TOOLS),
    "results out of order": Conversation([ASK, calling(OSLO, NOW), result(NOW, "12"), result(OSLO, "Cold")], TOOLS),
    "an agent's loop": Conversation(
        [SYSTEM, ASK, calling(NOW), result(NOW, ""), calling(OSLO), result(OSLO, "[1, 2]"), ANSWER, ASK], TOOLS
    ),
    "a user after a result": Conversation([ASK, calling(NOW), result(NOW, "Noon"), ASK], TOOLS),
    "text beside a call": Conversation([ASK, calling(OSLO, text="Checking. "), result(OSLO, "Cold")], TOOLS),
    "repeated roles": Conversation([SYSTEM, SYSTEM, ASK, ASK, ANSWER, ANSWER, ASK]),
    "a late system message": Conversation([SYSTEM, ASK, ANSWER, ASK, Message("system", "In French.")]),
    "the assistant first": Conversation([ANSWER, ASK]),
    "an empty question": Conversation([Message("user")]),
    "a prefill": Conversation([ASK, Message("assistant", "It is")], prefill=True),
    "awkward text": Conversation(
        [
            *(Message(role, AWKWARD) for role in ("system", "user", "assistant", "user")),
            calling(ODD),
            result(ODD, AWKWARD),
        ],
        [Tool("get-weather", AWKWARD, CITY)],
    ),
}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    @cache
    def of_version(version):
        source, target = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("target")
        path = write_tekken(source, version)
        tekken.write(path, source, target)
        return read_processor(ModelSettings("model", target)), MistralTokenizer.from_file(path)

    return of_version


def mistrals_ids(mistral, conversation, **fields):
    messages = []
    for message in conversation.messages:
        calls = [{"id": c.id, "function": {"name": c.name, "arguments": c.arguments}} for c in message.tool_calls]
        parts = [{"type": "thinking", "thinking": message.reasoning}, {"type": "text", "text": message.content}]
        optional = {"tool_calls": calls, "tool_call_id": message.tool_call_id}
        optional = {key: value for key, value in optional.items() if value}
        messages.append({"role": message.role, "content": parts if message.reasoning else message.content} | optional)
    if conversation.prefill:
        messages[-1]["prefix"] = True
    tools = [{"name": t.name, "description": t.description, "parameters": t.parameters} for t in conversation.tools]
    request = ChatCompletionRequest(messages=messages, tools=[{"function": each} for each in tools] or None, **fields)
    # Not encode_chat_completion, which refuses some orders of turns that the server has to take.
    normal = mistral._instruct_request_normalizer.from_chat_completion_request(request)
    return mistral.instruct_tokenizer.encode_instruct(normal).tokens


@pytest.mark.parametrize("name", CONVERSATIONS)
@pytest.mark.parametrize("version", VERSIONS)
def test_a_prompt_has_the_ids_that_mistral_common_gives(converted, version, name):
    processor, mistral = converted(version)
    conversation = plain = CONVERSATIONS[name]
    if (version, name) == (3, "text beside a call"):  # which that version cannot hold
        plain = Conversation([ASK, calling(OSLO), result(OSLO, "Cold")], TOOLS)
    if version < 11 and name == "results out of order":  # the server sorts them for every model
        plain = replace(plain, messages=[*plain.messages[:2], *plain.messages[:1:-1]])
    assert processor.render(conversation).ids == mistrals_ids(mistral, plain)


@pytest.mark.parametrize("version", [13, 15])
def test_past_reasoning_is_kept(converted, version):
    processor, mistral = converted(version)
    thinking = [replace(calling(NOW), reasoning="Ask first."), result(NOW, "12"), replace(ANSWER, reasoning=AWKWARD)]
    conversation = Conversation([ASK, *thinking, ASK], TOOLS)
    assert processor.render(conversation).ids == mistrals_ids(mistral, conversation)


@pytest.mark.parametrize(("asked", "meant"), [("none", "none"), ("high", "high"), ("low", "high")])
def test_an_effort_becomes_one_that_the_model_knows(converted, asked, meant):
    processor, mistral = converted(15)
    conversation = Conversation([ASK], TOOLS, thinking_variables(asked))
    assert processor.render(conversation).ids == mistrals_ids(mistral, conversation, reasoning_effort=meant)


@pytest.mark.parametrize(
    ("version", "tools", "reasoning"),
    [(3, "mistral", None), (7, "mistral", None), (11, "devstral", None), (13, "devstral", "mistral")],
)
def test_the_parsers_are_detected(converted, version, tools, reasoning):
    processor, _ = converted(version)
    assert (processor.tool_parser.name, processor.reasoning_parser.name) == (tools, reasoning)


def test_another_servers_call_id_becomes_nine_characters(converted):
    processor, mistral = converted(11)
    call = replace(NOW, id="toolu_01A09q90qw90lq917835lq9")
    prompt = processor.render(Conversation([ASK, calling(call), result(call, "12")], TOOLS))
    short = replace(NOW, id=prompt.text.partition("[CALL_ID]")[2][:9])
    assert prompt.ids == mistrals_ids(mistral, Conversation([ASK, calling(short), result(short, "12")], TOOLS))


def test_the_whole_vocabulary_cuts_text_as_mistral_common_does(tmp_path):
    tekken.write(tekken.packaged(), tmp_path, tmp_path)
    ours, mistral = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")), tekken.read(tekken.packaged())
    draw = random.Random(0)
    glued = ["".join(map(mistral.id_to_piece, draw.choices(range(1000, 131072), k=12))) for _ in range(1000)]
    runs = ["".join(draw.choices(letters, k=40)) for letters in ("a", "aA", " \n", "=-", "/*\r\n\t 1") * 50]
    for text in [*TOKENIZER_TEXTS, *glued, *runs]:
        assert ours.encode(text).ids == mistral.encode(text, bos=True, eos=False), text


def with_wrong_pattern(path):
    content = json.loads(path.read_text(encoding="utf-8"))
    content["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] = r" ?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+|\s+"
    return content


def test_the_wrong_pattern_is_recognised_without_tekken_json_in_mistrals_vocabulary_alone(tmp_path, monkeypatch):
    small = write_tekken(tmp_path / "package", 3)
    monkeypatch.setattr(tekken, "packaged", lambda: small)
    tekken.write(small, tmp_path, tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "mistral3"}')
    assert tekken.find(tmp_path) is None
    content = with_wrong_pattern(tmp_path / "tokenizer.json")
    (tmp_path / "tokenizer.json").write_text(json.dumps(content))
    assert tekken.find(tmp_path) == small
    content["model"]["vocab"]["the"] += 1
    (tmp_path / "tokenizer.json").write_text(json.dumps(content))
    assert tekken.find(tmp_path) is None


def test_a_borrowed_tokenizer_is_mended_and_keeps_what_a_fine_tune_added(tmp_path):
    old, source, target = (tmp_path / name for name in ("old", "source", "target"))
    tekken.write(write_tekken(old, 7), old, old)
    path = write_tekken(source, 13)
    borrowed = tokenizers.Tokenizer.from_str(json.dumps(with_wrong_pattern(old / "tokenizer.json")))
    borrowed.add_special_tokens(["<|end|>"])
    borrowed.save(str(source / "tokenizer.json"))
    settings = {"eos_token": "<|end|>", "chat_template": "{{ messages[0].content }}"}
    (source / "tokenizer_config.json").write_text(json.dumps(settings))
    target.mkdir()
    tekken.write(path, source, target)

    processor, mistral = read_processor(ModelSettings("model", target)), tekken.read(path)
    expected = [mistral.encode(text, bos=True, eos=False) for text in TOKENIZER_TEXTS]
    assert [borrowed.encode(text).ids for text in TOKENIZER_TEXTS] != expected
    assert [processor.encode(text, add_special_tokens=True) for text in TOKENIZER_TEXTS] == expected
    assert processor.encode("[TOOL_CALLS][ARGS]<|end|>") == [9, 32, SMALL]
    assert processor.render(Conversation([ASK])).text == ASK.content


@pytest.mark.parametrize("text", ["", "[]", "version https://git-lfs", '{"config": {"version": "v99"}}'])
def test_a_tekken_json_that_cannot_be_read_is_named(tmp_path, text):
    (tmp_path / "tekken.json").write_text(text)
    with pytest.raises(SetupError, match=r"cannot read tekken\.json"):
        tekken.read(tmp_path / "tekken.json")
