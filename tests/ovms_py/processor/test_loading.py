import json
import struct

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from io_processing import Tool
from io_processing.conversation import Conversation, Message
from ovms_py.cli.inspection import inspect
from ovms_py.errors import InvalidRequest, SetupError
from ovms_py.kinds import EMBEDDINGS
from ovms_py.processor import read_processor
from ovms_py.settings import ModelSettings
from tests.io_processing.prompt.templates import PLAIN, with_tools
from tests.support.saved import ENCODINGS

END, TURN_END, PAD = 256, 257, 258
QUESTION = Conversation([Message("user", "Q")])
WITH_TOOL = Conversation([Message("user", "Q")], [Tool("tool")])
DEVSTRAL = with_tools("[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}")
THINKS_IN_A_MESSAGE = with_tools(extra="{% if m.reasoning_content %}<pad>{{ m.reasoning_content }}<|end|>{% endif %}")


def named(word):
    """A template that renders to `word`, and then to the tools, if any."""
    return word + "{{ tools | map(attribute='function.name') | join if tools }}"


@pytest.fixture
def load(tmp_path):
    """Writes files into a folder that has a tiny tokenizer, and loads it. None deletes a file."""
    letters = {letter: token for token, letter in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(letters, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>", "<|end|>", "<pad>", "<|turn|>"])
    tokenizer.enable_truncation(4)
    tokenizer.save(str(tmp_path / "tokenizer.json"))

    def load(files=(), using=read_processor, **flags):
        for name, content in dict(files).items():
            path = tmp_path / name
            path.parent.mkdir(exist_ok=True)
            text = json.dumps(content) if isinstance(content, dict) else content
            path.unlink() if text is None else path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return using(ModelSettings("model", tmp_path, **flags))

    return load


def test_templates_take_precedence_in_the_documented_order(load, tmp_path):
    listed = [{"name": name, "template": named(f"listed {name}")} for name in ("tool_use", "default")]
    steps = [
        (
            "openvino_tokenizer.xml",
            f'<net><rt_info><chat_template value="{named("xml")}"/></rt_info></net>',
            "xml",
            "xml",
        ),
        ("chat_template.json", {"chat_template": named("json")}, "json", "json"),
        ("tokenizer_config.json", {"chat_template": named("config")}, "config", "config"),
        ("tokenizer_config.json", {"chat_template": listed}, "listed default", "listed tool_use"),
        ("chat_template.jinja", named("file"), "file", "listed tool_use"),
        ("additional_chat_templates/tool_use.jinja", named("extra"), "file", "extra"),
    ]
    for name, content, plain, for_tools in steps:
        processor = load({name: content}, tool_parser="hermes3")
        assert (processor.render(QUESTION).text, processor.render(WITH_TOOL).text) == (plain, f"{for_tools}tool")
    processor = load({"mine.jinja": named("mine")}, chat_template=tmp_path / "mine.jinja", tool_parser="hermes3")
    assert (processor.render(QUESTION).text, processor.render(WITH_TOOL).text) == ("mine", "minetool")


@pytest.mark.parametrize("save", ENCODINGS.values(), ids=ENCODINGS)
def test_files_load_however_an_editor_saved_them(load, tmp_path, save):
    files = {
        "chat_template.jinja": "{% if true %}\nå\n{% endif %}\n{{ eos_token }}\n",
        "tokenizer_config.json": '{\n"eos_token": {"content": "<end>"}\n}',
        "config.json": '{\n"n_positions": 77\n}',
        "tokenizer.json": (tmp_path / "tokenizer.json").read_text(encoding="utf-8"),
    }
    processor = load({name: save(text) for name, text in files.items()})
    assert (processor.render(QUESTION).text, processor.context_length) == ("å\n<end>", 77)


def test_without_a_template_text_is_still_encoded_and_chat_says_what_to_do(load):
    processor = load()
    assert len(processor.encode("not truncated", add_special_tokens=True)) == 13
    with pytest.raises(InvalidRequest, match="--chat_template"):
        processor.render(QUESTION)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ raise_exception('Name both languages.') }}", "Name both languages"),
        ("{{ to_sounds(messages) }}", "to_sounds"),
    ],
)
def test_a_model_whose_template_is_not_for_chat_serves_completions(load, tmp_path, template, cause):
    processor = load({"chat_template.jinja": template})
    assert processor.render_text("Translate").ids
    with pytest.raises(InvalidRequest, match=f"only completions.*{cause}.*--chat_template"):
        processor.render(QUESTION)
    (tmp_path / "given.jinja").write_text(template)
    with pytest.raises(SetupError, match=cause):
        load(chat_template=tmp_path / "given.jinja")


def test_a_refusal_names_the_field(load):
    with pytest.raises(InvalidRequest) as refusal:
        load({"chat_template.jinja": PLAIN}).render(Conversation(QUESTION.messages, [], {"messages": []}))
    assert refusal.value.param == "chat_template_kwargs"


@pytest.mark.parametrize(
    ("files", "ends"),
    [
        ({"generation_config.json": {"eos_token_id": [END, PAD]}, "config.json": {"eos_token_id": 5}}, {END, PAD}),
        ({"config.json": {"eos_token_id": END}}, {END}),
        ({"tokenizer_config.json": {"eos_token": "<end>"}}, {END}),
        ({"config.json": {"eos_token_id": END}, "chat_template.jinja": PLAIN}, {END, TURN_END}),
        ({"chat_template.jinja": PLAIN.replace("<|end|>", "{{ '<end>' if loop.last else '<|end|>' }}")}, {END}),
        ({"chat_template.jinja": THINKS_IN_A_MESSAGE}, set()),
    ],
)
def test_end_tokens(load, files, ends):
    assert load(files).output_format.end_tokens == ends


@pytest.mark.parametrize(
    ("config", "length"),
    [
        ({"sliding_window": 5, "max_position_embeddings": 9}, 9),
        ({"max_position_embeddings": None, "seq_length": 7}, 7),
        ({"text_config": {"max_position_embeddings": 8}}, 8),
        ({}, None),
    ],
)
def test_context_length(load, config, length):
    assert load({"config.json": config}).context_length == length


def test_a_huge_prompt_is_refused_only_if_it_cannot_fit(load):
    text = "a " * 300_000
    conversation = Conversation([Message("user", text)])
    files = {"chat_template.jinja": "{{ messages[0].content }}", "config.json": {"n_ctx": len(text)}}
    assert len(load(files).render(conversation).ids) == len(text)
    processor = load({"config.json": {"n_ctx": 1000}})
    for render, given, param in ((processor.render, conversation, "messages"), (processor.render_text, text, "prompt")):
        with pytest.raises(InvalidRequest, match="maximum context length is 1000") as refusal:
            render(given)
        assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", param)


def test_sampling_defaults(load):
    given = {"temperature": 0.6, "top_k": 0, "top_p": None, "do_sample": True, "num_beams": 4}
    assert load({"generation_config.json": given}).sampling_defaults == {"temperature": 0.6, "top_k": -1}


def test_an_embedding_model_needs_no_working_template(load):
    settings = {"model_max_length": 512, "pad_token": "<pad>", "chat_template": "{% broken"}
    files = {"config.json": {"max_position_embeddings": 514}, "tokenizer_config.json": settings}
    processor = load(files, kind=EMBEDDINGS)
    assert (processor.context_length, processor.pad_token) == (512, PAD)


def test_tokens_that_only_the_tokenizer_config_declares_count(load):
    processor = load(
        {"tokenizer_config.json": {"added_tokens_decoder": {"260": {"content": "<new>", "special": True}}}}
    )
    assert processor.encode("<new>", add_special_tokens=False) == [260]
    assert 260 in processor.vocabulary.special


def test_flags_override_detection_and_none_turns_a_parser_off(load, caplog):
    def parsers(**flags):
        format = load({"chat_template.jinja": "{# <think> #}" + PLAIN}, **flags).output_format
        return format.tool_parser, format.reasoning_parser

    with caplog.at_level("INFO"):
        assert parsers() == ("hermes3", "qwen3")
    assert "tool parser hermes3 (the model has no tool format" in caplog.text
    assert parsers(tool_parser="qwen3_coder", reasoning_parser="none") == ("qwen3coder", None)
    assert parsers(tool_parser="none", reasoning_parser="mistral") == (None, "mistral")
    with pytest.raises(SetupError, match="Did you mean devstral"):
        parsers(tool_parser="devstrel")


def test_the_nemotron_flag_brings_a_template_only_to_a_folder_without_one(load):
    assert load(tool_parser="nemotron_nano_v2").render(QUESTION).text.startswith("<SPECIAL_10>System")
    assert load({"chat_template.jinja": "own"}, tool_parser="nemotron_nano_v2").render(QUESTION).text == "own"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.json", None, "neither tokenizer.json nor openvino_tokenizer.xml"),
        ("tokenizer.json", "{}", "tokenizer.json is not a valid tokenizer"),
        ("config.json", '{\n"a": }', "config.json:2"),
        ("config.json", "[]", "config.json must hold a JSON object"),
        ("config.json", "[" * 100_000, "config.json"),
        ("generation_config.json", {"eos_token_id": "2"}, "generation_config.json: eos_token_id"),
        ("generation_config.json", {"top_p": "high"}, "generation_config.json: top_p"),
        ("tokenizer_config.json", {"chat_template": 5}, "tokenizer_config.json: chat_template"),
        ("tokenizer_config.json", {"added_tokens_decoder": [1]}, "tokenizer_config.json: added_tokens_decoder"),
        ("openvino_tokenizer.xml", "<net>", "openvino_tokenizer.xml"),
        ("chat_template.jinja", b"caf\xe9", "chat_template.jinja:1: this is not valid UTF-8"),
        ("chat_template.jinja", " \n", "chat_template.jinja: the chat template is empty"),
        ("chat_template.jinja", "\n\n{% if %}", "chat_template.jinja, line 3"),
        ("chat_template.jinja", "{{ 1 | nonesuch }}", "chat_template.jinja, line 1.*nonesuch"),
        ("chat_template.jinja", "{{ missing.key }}", "chat_template.jinja.*'missing' is undefined"),
        ("chat_template.jinja", DEVSTRAL, r"\[TOOL_CALLS\] must be a single special token.*is devstral"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_broken_file_is_named_with_the_cause(load, name, content, message):
    with pytest.raises(SetupError, match=message):
        load({name: content})


def test_a_missing_model_or_template_is_named(load, tmp_path):
    with pytest.raises(SetupError, match=r"no model at .*absent"):
        read_processor(ModelSettings("model", tmp_path / "absent"))
    with pytest.raises(SetupError, match=r"Cannot read .*absent\.jinja"):
        load(chat_template=tmp_path / "absent.jinja")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version https://git-lfs", "does not start with GGUF"),
        (b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 2**60), "cut short"),
        (b"GGUF" + struct.pack("<IQQ", 3, 0, 0), "lacks tokenizer.ggml.model"),
    ],
)
def test_a_broken_gguf_file_is_named_with_the_cause(tmp_path, content, message):
    (tmp_path / "model.gguf").write_bytes(content)
    with pytest.raises(SetupError, match=f"model.gguf .*{message}"):
        read_processor(ModelSettings("model", tmp_path / "model.gguf"))


def test_inspect_shows_parsers_tags_and_a_sample(load):
    think = {"added_tokens_decoder": {"260": {"content": "<think>", "special": False}}}
    report = " ".join(load({"chat_template.jinja": PLAIN, "tokenizer_config.json": think}, using=inspect).split())
    assert "Tool parser hermes3 (" in report
    assert "Reasoning parser qwen3 (the vocabulary has <think>)" in report
    assert "<think> added token 260" in report
    assert "</think> text, in the pieces ['<', '/', 't'," in report
    assert "⟦<|turn|>⟧user:How warm is it in Oslo?⟦<|end|>⟧" in report


def test_inspect_shows_a_learned_format_as_a_plug_in(load):
    files = {"chat_template.jinja": with_tools("<pad>{{ c.function.name }} => {{ c.function.arguments | tojson }}")}
    source = load(files, using=inspect).partition("as a plug-in would say it\n")[2].partition("\n\nWhat the")[0]
    exec(source, module := {})
    assert module["TOOLS"] == load().output_format.family
    assert module["TOOLS"].tokens == ("<pad>",)
