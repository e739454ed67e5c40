"""Ollama's API, through its own client and LiteLLM, and on the wire."""

import base64
import json
import math
import shutil
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import reduce

import ollama
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from scripts.support.launcher import MODEL, serve
from scripts.support.processes import wait_until
from scripts.support.tested_models import pulled
from tests.end_to_end.api.protocols import prompt_of, user
from tests.end_to_end.api.script import ANSWER, CHAT_TOOLS, DIGITS, FORGERY, REPLIES, SCHEMA
from tests.end_to_end.api.test_bodies import ODDITIES, places
from tests.support.fuzzing import fuzzed
from tests.support.pictures import quarters, saved

LATEST = f"{MODEL}:latest"


@pytest.fixture(scope="module")
def client(server):
    with ollama.Client(server.url, trust_env=False) as client:
        yield client


def post(server, route, **body):
    return server.http.post(f"/api/{route}", json={"model": MODEL, "stream": False} | body)


def prompt(server, route="chat", **body):
    response = post(server, route, **body)
    assert response.status_code == 200, response.text
    return prompt_of(response.json())


def lines(server, route, **body):
    response = server.http.post(f"/api/{route}", json={"model": MODEL} | body)
    assert response.headers["content-type"] == "application/x-ndjson" and response.text.endswith("\n")
    return [json.loads(line, parse_float=Decimal) for line in response.text.splitlines()]


def test_a_tool_loop_as_home_assistant_runs_it(client, play, server):
    asked = {"tools": CHAT_TOOLS, "keep_alive": "-1s", "options": {"num_ctx": 8192.0}, "think": True}
    history = [ollama.Message(role="user", content=play.cue("everything"))]
    *chunks, last = client.chat(LATEST, history, stream=True, **asked)
    whole = client.chat(LATEST, history, **asked)
    assert [chunk.done for chunk in chunks] == [False] * len(chunks) and last.done and last.model == LATEST
    assert "".join(chunk.message.thinking or "" for chunk in chunks) == whole.message.thinking == "Two cities."
    assert "".join(chunk.message.content for chunk in chunks) == whole.message.content == "Let me look."
    assert [call for chunk in chunks for call in chunk.message.tool_calls or ()] == whole.message.tool_calls
    assert [call.function.arguments for call in whole.message.tool_calls] == [{"city": "Oslo"}, {"city": "Lima"}]
    for end in (last, whole):
        assert (end.done_reason, end.eval_count) == ("stop", play.lengths["everything"] + 1)
        durations = end.load_duration, end.prompt_eval_duration, end.eval_duration
        assert min(durations) > 0 and sum(durations) == end.total_duration
    same = server.openai.chat.completions.create(
        model=LATEST,
        messages=play.messages("everything"),
        tools=CHAT_TOOLS,
        extra_body={"chat_template_kwargs": {"enable_thinking": True}},
    )
    assert whole.prompt_eval_count == same.usage.prompt_tokens

    history += [whole.message, *(ollama.Message(role="tool", content=text) for text in ("Rain", play.cue("answer")))]
    assert client.chat(LATEST, history, **asked).message.content == ANSWER


def test_litellm_calls_a_tool_and_generates(server, play, monkeypatch):
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")
    monkeypatch.setenv("OLLAMA_API_BASE", server.url)
    import litellm

    asked = {"model": f"ollama_chat/{MODEL}", "api_base": server.url, "tools": CHAT_TOOLS, "max_tokens": 200}
    history = play.messages("call")
    whole = litellm.completion(messages=history, **asked)
    streamed = litellm.stream_chunk_builder(list(litellm.completion(messages=history, stream=True, **asked)))
    for choice in (whole.choices[0], streamed.choices[0]):
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.reasoning_content) == ("tool_calls", "I need the weather.")
        assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Oslo"})
    history += [choice.message.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": play.cue("answer")}]
    assert litellm.completion(messages=history, **asked).choices[0].message.content == ANSWER

    generated = litellm.text_completion(model=f"ollama/{MODEL}", api_base=server.url, prompt=play.cue("text"))
    assert generated.choices[0].text == REPLIES["text"]
    about = litellm.get_model_info(f"ollama/{MODEL}", api_base=server.url)
    assert about["supports_function_calling"] and about["max_input_tokens"] > 1000


def test_a_line_holds_any_text_and_a_calls_own_digits(server, play):
    assert (
        "".join(line["message"]["content"] for line in lines(server, "chat", messages=play.messages("forgery")))
        == FORGERY
    )
    asked = {"messages": play.messages("digits"), "tools": CHAT_TOOLS}
    (call,) = [call for line in lines(server, "chat", **asked) for call in line["message"].get("tool_calls", ())]
    assert call["id"] and call["function"]["arguments"] == json.loads(DIGITS, parse_float=Decimal)
    assert "1.10" in post(server, "chat", **asked).text
    both = lines(server, "chat", messages=play.messages("everything"), tools=CHAT_TOOLS)
    assert [call["function"]["index"] for line in both for call in line["message"].get("tool_calls", ())] == [0, 1]


@pytest.mark.parametrize(
    ("ids", "results"),
    [
        (["", ""], [{"content": "1"}, {"content": "2"}]),
        (["", ""], [{"content": "2", "tool_name": "g"}, {"content": "1", "tool_name": "f"}]),
        (["a", "b"], [{"content": "2", "tool_call_id": "b"}, {"content": "1", "tool_call_id": "a"}]),
        ([None, None], [{"content": "1", "tool_call_id": "x"}, {"content": "2", "tool_call_id": "y"}]),
    ],
    ids=["by order", "by name", "by id", "ids on results alone"],
)
def test_results_find_their_calls(server, ids, results):
    calls = [{"id": id, "function": {"name": name, "arguments": {"é": 1}}} for id, name in zip(ids, "fg", strict=True)]
    turn = {"role": "Assistant", "thinking": "Hm", "tool_calls": calls}
    text = prompt(server, messages=[*user("Hi"), turn, *({"role": "tool"} | result for result in results)])
    assert '(Hm) {"name": "f", "arguments": {"é": 1}}' in text and text.endswith("tool: 1\ntool: 2\nassistant:\n")


def test_a_last_message_of_the_assistant_is_continued(server):
    assert prompt(server, messages=[*user("Hi"), {"role": "assistant", "content": "It is"}]).endswith(
        "assistant: It is"
    )
    assert prompt(server, messages=[*user("Hi"), {"role": "assistant"}]) == "user: Hi\nassistant:\n"


@pytest.mark.parametrize(
    ("think", "shown"), [(True, "Thinking: True"), (False, "Thinking: False"), ("low", "True low")]
)
def test_think_reaches_the_template(server, think, shown):
    assert shown in prompt(server, messages=user("Hi"), think=think)


def test_options(client, play):
    def said(**options):
        reply = client.generate(MODEL, play.cue("text"), options=options)
        return reply.response, reply.done_reason

    assert said(num_predict=3) == ("One, two", "length")
    assert said(stop=[" three"]) == ("One, two,", "stop")
    usual = {"temperature": 0, "top_k": 0, "top_p": 0.9, "min_p": 0, "seed": -1}
    assert said(num_predict=-2, num_gpu=99, mirostat=0, use_mmap=True, **usual) == (REPLIES["text"], "stop")
    assert said(repeat_penalty=2, temperature=0)[0].count(",") < REPLIES["text"].count(",")


def test_format_is_enforced(client, play):
    schema = SCHEMA | {"properties": {"city": {"enum": ["Lima"]}}, "additionalProperties": False}
    assert json.loads(client.chat(MODEL, play.messages("json"), format="json").message.content) == {"city": "Oslo"}
    assert json.loads(client.generate(MODEL, play.cue("json"), format=schema).response) == {"city": "Lima"}
    assert client.generate(MODEL, play.cue("text"), format="").response == REPLIES["text"]


def test_logprobs_cover_each_token_once(client, play):
    whole = client.chat(MODEL, play.messages("call"), tools=CHAT_TOOLS, logprobs=True)
    chunks = client.chat(MODEL, play.messages("call"), tools=CHAT_TOOLS, logprobs=True, stream=True)
    assert [each.token for chunk in chunks for each in chunk.logprobs or ()] == [each.token for each in whole.logprobs]
    assert len(whole.logprobs) == whole.eval_count


def test_generate_goes_on_from_its_context(client, server, play):
    chunks = list(client.generate(MODEL, f"Grüße 🌦 {play.cue('answer')}", system="Be brief.", stream=True))
    assert "".join(chunk.thinking or "" for chunk in chunks) == "Now I know."
    assert "".join(chunk.response for chunk in chunks) == ANSWER
    rest = f"user: Grüße 🌦 {play.cue('answer')}\nassistant: {ANSWER}\nuser: More\nassistant:\n"
    asked = {"prompt": "More", "context": chunks[-1].context, "options": {"num_predict": 1}}
    assert prompt(server, "generate", **asked) == f"system: Be brief.\n{rest}"
    assert prompt(server, "generate", system="Be long.", **asked) == f"system: Be long.\n{rest}"


def test_a_raw_prompt_skips_the_template(server):
    reply = post(server, "generate", prompt="Once", raw=True, template="", suffix="").json()
    assert prompt_of(reply) == "Once" and "context" not in reply


def test_images_take_the_path_of_the_other_protocols(server):
    shown = {"role": "user", "content": "What is it?", "images": [base64.b64encode(saved(quarters())).decode()]}
    assert "messages[0].images[0]" in post(server, "chat", messages=[shown]).json()["error"]
    assert "images[0]" in post(server, "generate", images=shown["images"]).json()["error"]
    assert "image" in prompt(server, messages=[shown, {"role": "assistant", "content": "Red"}, *user("Sure?")]).lower()


@pytest.mark.parametrize(
    ("route", "body", "status", "words"),
    [
        ("chat", {"model": "other:latest", "messages": user("Hi"), "stream": True}, 404, "Served here: model"),
        ("chat", {"model": "other"}, 404, "does not exist"),
        ("generate", {"model": "other", "keep_alive": 0}, 404, "does not exist"),
        ("show", {"model": "other"}, 404, "does not exist"),
        ("chat", {"messages": [{"role": "robot"}]}, 400, "messages[0].role"),
        ("generate", {"prompt": "Hi", "format": "yaml"}, 400, "format"),
        ("generate", {"prompt": "Hi", "keep_alive": "soon"}, 400, "keep_alive: give a number of seconds"),
        ("generate", {"prompt": "Hi", "options": {"top_p": 2}}, 400, "options.top_p"),
        ("generate", {"prompt": "Hi", "context": [1, 2, 3]}, 400, "context"),
        ("generate", {"prompt": "Hi", "raw": True, "system": "Be brief."}, 400, "system"),
        ("generate", {"prompt": "Hi", "suffix": "}"}, 400, "has no fill-in-the-middle tokens"),
        ("embed", {"input": "Hi"}, 400, "not embeddings"),
        ("nothing", {}, 404, "Not Found"),
    ],
)
def test_a_refusal_is_one_string(server, route, body, status, words):
    response = post(server, route, **body)
    assert response.status_code == status and list(response.json()) == ["error"] and words in response.json()["error"]


def test_the_repository_cannot_be_changed(client, tmp_path):
    (tmp_path / "blob").write_bytes(b"weights")
    for change in (
        lambda: list(client.pull("acme/other", stream=True)),
        lambda: client.push(MODEL),
        lambda: client.copy(MODEL, "other"),
        lambda: client.create("other", from_=MODEL),
        lambda: client.create_blob(tmp_path / "blob"),
        lambda: client.delete(MODEL),
    ):
        with pytest.raises(ollama.ResponseError, match=r"(cannot be changed over HTTP|neither makes nor uploads).*403"):
            change()


def test_a_pull_of_a_served_model_succeeds_where_pulling_is_off(client):
    assert client.pull(LATEST.upper()).status == "success"
    assert [line.status for line in client.pull(MODEL, stream=True)] == ["pulling manifest", "success"]


def test_a_foreign_page_is_kept_out(server):
    response = server.http.post("/api/chat", json={"model": MODEL}, headers={"Origin": "https://app.example"})
    assert response.status_code == 403 and "--allowed_origins" in response.json()["error"]


def test_the_probes_of_apps(server):
    assert [server.http.head(path).status_code for path in ("/", "/health", "/api/tags", "/api/version")] == [200] * 4
    assert tuple(map(int, server.http.get("/api/version").json()["version"].split("."))) > (0, 13, 4)


@pytest.mark.parametrize(
    ("path", "meant", "client"),
    [
        ("/chat/completions", "/v1/chat/completions", "OpenAI"),
        ("/v1/v1/responses", "/v1/responses", "OpenAI"),
        ("/v1//models", "/v1/models", "OpenAI"),
        ("/api/v1/chat/completions", "/v1/chat/completions", "OpenAI"),
        ("/v1/chat/completions/chat/completions", "/v1/chat/completions", "OpenAI"),
        ("/v1/v1/messages", "/v1/messages", "Anthropic"),
        ("/v1/api/chat", "/api/chat", "Ollama"),
        ("/api/api/tags", "/api/tags", "Ollama"),
    ],
)
def test_a_wrong_base_url_is_told_what_to_use(server, path, meant, client):
    response = server.http.post(path, json={})
    error = response.json()["error"]
    assert response.status_code == 404
    assert f"Did you mean {meant}? The base URL of an {client}" in (error if client == "Ollama" else error["message"])


SEEDS = {
    "chat": {
        "messages": [
            *user("Hi"),
            {"role": "assistant", "thinking": "Hm", "tool_calls": [{"function": {"name": "f", "arguments": {"a": 1}}}]},
            {"role": "tool", "tool_name": "f", "content": "b", "images": ["AAAA"]},
        ],
        "tools": CHAT_TOOLS,
    },
    "generate": {"prompt": "Hi", "system": "Be brief.", "context": [], "raw": False, "think": "low", "format": ""},
}
OPTIONS = {"num_predict": 3, "temperature": 1, "top_k": 5, "top_p": 1, "seed": 1, "stop": ["x"], "repeat_penalty": 1}


@fuzzed(60)
@given(st.data())
def test_a_damaged_request_gets_a_reply_that_the_client_reads_or_a_4xx(server, data):
    route = data.draw(st.sampled_from(sorted(SEEDS)))
    body = json.loads(json.dumps({"model": MODEL, "options": OPTIONS, "logprobs": True} | SEEDS[route]))
    *path, last = data.draw(st.sampled_from(places(body)))
    reduce(lambda value, key: value[key], path, body)[last] = data.draw(st.sampled_from(ODDITIES))
    response = server.http.post(f"/api/{route}", content=json.dumps(body | {"stream": False}))
    assert response.status_code in (200, 400, 404), response.text
    if response.is_error:
        assert isinstance(response.json()["error"], str)
    else:
        shape, answer = SHAPES[route]
        reply = shape.model_validate_json(response.text, strict=True)
        assert None not in (reply.model, reply.created_at, reply.done, reply[answer])
        assert reply.done_reason in ("stop", "length", "load", "unload")


SHAPES = {"chat": (ollama.ChatResponse, "message"), "generate": (ollama.GenerateResponse, "response")}
CONTEXT = 256


@pytest.fixture(scope="module")
def shelf(play, tmp_path_factory):
    """A server that loads on demand: a language model with a short context, an embedder and a reranker."""
    root = tmp_path_factory.mktemp("shelf")
    config = shutil.copytree(play.folder, root / "short") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": CONTEXT}))
    paths = {MODEL: root / "short", "acme/minilm:v2": pulled("embeddings"), "ranker": pulled("rerank")}
    entries = [{"config": {"name": name, "base_path": str(path)}} for name, path in paths.items()]
    (root / "config.json").write_text(json.dumps({"model_config_list": entries}))
    with serve("--config_path", root / "config.json", "--load_on_demand", "--verbose_response") as server:
        server.ollama = ollama.Client(server.url, trust_env=False)
        yield server


@pytest.mark.slow
def test_models_are_described_without_a_load(shelf, client, play):
    chat, embedder = shelf.ollama.list().models
    assert (chat.model, embedder.model) == (LATEST, "acme/minilm:v2") and chat.digest != embedder.digest
    assert embedder.size > (pulled("embeddings") / "openvino_model.bin").stat().st_size
    assert embedder.details.family == "bert" and embedder.details.quantization_level
    assert shelf.ollama.show(embedder.model).capabilities == ["embedding"]
    shown = shelf.ollama.show(chat.model)
    assert shown.modelinfo[f"{shown.modelinfo['general.architecture']}.context_length"] == CONTEXT
    assert shown.template == (play.folder / "chat_template.jinja").read_text()
    assert post(shelf, "show", model="", name=LATEST).json()["template"] == shown.template
    assert client.show(MODEL).capabilities == ["completion", "tools", "thinking"]
    assert shelf.workers("acme/minilm:v2") == []


@pytest.mark.slow
def test_embeddings(shelf):
    name, texts, long = "acme/minilm:v2", ["A cat.", "Zürich"], "word " * 2000
    expected = shelf.openai.embeddings.create(model=name, input=texts)
    reply = shelf.ollama.embed(name, texts)
    assert reply.embeddings == [pytest.approx(each.embedding, abs=1e-5) for each in expected.data]
    assert reply.prompt_eval_count == expected.usage.prompt_tokens
    assert (
        shelf.ollama.embeddings(name, texts[0]).embedding
        == shelf.openai.embeddings.create(model=name, input=texts[0]).data[0].embedding
    )
    cut, start = shelf.ollama.embed(name, texts, dimensions=8).embeddings[0], reply.embeddings[0][:8]
    assert cut == pytest.approx([value / math.hypot(*start) for value in start], abs=1e-5)
    assert shelf.ollama.embed(name, long).embeddings == shelf.ollama.embed(name, long + "more").embeddings
    with pytest.raises(ollama.ResponseError, match="maximum context length"):
        shelf.ollama.embed(name, long, truncate=False)
    assert shelf.ollama.embed(name, "", keep_alive=0).embeddings == []
    wait_until(lambda: name not in [model.model for model in shelf.ollama.ps().models])


@pytest.mark.slow
def test_the_oldest_turns_make_room(shelf):
    turns = [{"role": role, "content": f"{role} {n}"} for n in range(100) for role in ("user", "assistant")]
    messages = [{"role": "system", "content": "Be brief."}, *turns, *user("Last")]
    reply = post(shelf, "chat", messages=messages).json()
    assert prompt_of(reply).startswith("system: Be brief.\nuser: user ")
    assert prompt_of(reply).endswith("assistant: assistant 99\nuser: Last\nassistant:\n")
    assert CONTEXT * 7 / 8 - 20 < reply["prompt_eval_count"] <= CONTEXT * 7 / 8
    for body in ({"messages": messages, "truncate": False}, {"messages": [*turns, *user("word " * CONTEXT)]}):
        assert "maximum context length" in post(shelf, "chat", **body).json()["error"]


@pytest.mark.slow
def test_the_oldest_calls_of_one_turn_make_room(shelf):
    messages = [{"role": "system", "content": "Be brief."}, *user("Old"), {"role": "assistant"}, *user("Count")]
    for n in range(50):
        calls = [{"function": {"name": name, "arguments": {"n": n}}} for name in "fg"]
        messages += [
            {"role": "assistant", "tool_calls": calls},
            *({"role": "tool", "content": f"{it}{n}"} for it in "fg"),
        ]
    reply = post(shelf, "chat", messages=messages).json()
    kept = prompt_of(reply)
    assert kept.startswith('system: Be brief.\nuser: Count\nassistant: {"name": "f"')
    assert kept.endswith("tool: f49\ntool: g49\nassistant:\n") and kept.count('"name"') == kept.count("tool: ") > 2
    assert reply["prompt_eval_count"] <= CONTEXT * 7 / 8
    messages[-1]["content"] = "word " * CONTEXT
    assert "maximum context length" in post(shelf, "chat", messages=messages).json()["error"]


@pytest.mark.slow
def test_a_name_matches_in_any_letter_case(shelf):
    assert shelf.ollama.chat("Model:LATEST", user("Hi"), options={"num_predict": 1}).model == "Model:LATEST"
    assert shelf.ollama.show("ACME/MiniLM:V2").capabilities == ["embedding"]


@pytest.mark.slow
def test_an_empty_request_loads_or_unloads(shelf):
    def expiry():
        return {model.model: model.expires_at - datetime.now(UTC) for model in shelf.ollama.ps().models}.get(LATEST)

    assert shelf.ollama.generate(LATEST, keep_alive="1h30m").done_reason == "load"
    assert timedelta(minutes=80) < expiry() <= timedelta(minutes=90)
    shelf.ollama.chat(MODEL, user("Hi"), keep_alive=-1)
    assert expiry() > timedelta(days=36500)
    worker = psutil.Process(shelf.workers()[-1])
    assert shelf.ollama.chat(LATEST, keep_alive=0).done_reason == "unload"
    assert expiry() is None and not worker.is_running()


@pytest.mark.slow
def test_a_silence_has_empty_lines_and_a_failure_ends_the_stream(shelf):
    shelf.ollama.generate(MODEL)
    worker = psutil.Process(shelf.workers()[-1])
    worker.suspend()
    chunks = shelf.ollama.chat(MODEL, user("Hi"), stream=True)
    first = next(chunks)
    assert (first.message.content, first.done) == ("", False)
    worker.kill()
    with pytest.raises(ollama.ResponseError):
        list(chunks)
