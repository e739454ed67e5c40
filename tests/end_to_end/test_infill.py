"""Code completion, against transformers, and checked schemas on granite-4.0-350m."""

import json
import shutil

import ollama
import pytest
from pydantic import AnyUrl, BaseModel, HttpUrl

from scripts.support import playback
from scripts.support.launcher import MODEL, serve_model
from scripts.support.tested_models import TESTED, pulled
from tests.conftest import SAME_ON_ANY_CPU

pytestmark = pytest.mark.slow

PREFIX, SUFFIX = "def area(width, height):\n    result =", "\n    return result\n"
WRITTEN = f"<|fim_prefix|>{PREFIX}<|fim_suffix|>{SUFFIX}<|fim_middle|>"
GREEDY = {"temperature": 0, "num_predict": 24}


@pytest.fixture(scope="module")
def server():
    with serve_model(pulled("granite"), *SAME_ON_ANY_CPU) as server:
        yield server


@pytest.fixture(scope="module")
def reference():
    """The number of the prompt's tokens, and the middle."""
    from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

    # AutoTokenizer puts GPT-2's rule for words in place of the one in the model's tokenizer.json.
    tokenizer = PreTrainedTokenizerFast.from_pretrained(TESTED["granite"])
    model = AutoModelForCausalLM.from_pretrained(TESTED["granite"], dtype="float32")
    [ids] = prompt = tokenizer(WRITTEN, return_tensors="pt").input_ids
    # transformers 5.5 fails with a cache for a Granite that has no Mamba layer.
    *middle, end = model.generate(prompt, max_new_tokens=24, use_cache=False)[0, len(ids) :].tolist()
    assert end == tokenizer.eos_token_id
    return len(ids), tokenizer.decode(middle)


def complete(server, **fields):
    return server.openai.completions.create(model=MODEL, temperature=0, max_tokens=24, **fields)


@pytest.mark.parametrize("fields", [{"prompt": PREFIX, "suffix": SUFFIX}, {"prompt": WRITTEN}], ids=["suffix", "raw"])
def test_the_middle_is_that_of_transformers(server, reference, fields):
    reply = complete(server, **fields)
    assert (reply.usage.prompt_tokens, reply.choices[0].text, reply.choices[0].finish_reason) == (*reference, "stop")
    client = ollama.Client(server.url, trust_env=False)
    chunks = list(client.generate(MODEL, **fields, raw="suffix" not in fields, options=GREEDY, stream=True))
    assert (chunks[-1].prompt_eval_count, "".join(chunk.response for chunk in chunks)) == reference
    assert "insert" in client.show(MODEL).capabilities


@pytest.mark.parametrize(
    ("fields", "token"),
    [
        ({"prompt": "", "suffix": SUFFIX}, "<|fim_pad|>"),
        ({"prompt": WRITTEN}, "<|filename|>"),
        ({"prompt": PREFIX, "stop": ["<|start_of_role|>"]}, "<|start_of_role|>"),
    ],
)
def test_a_token_that_ends_a_middle_stops_it_unseen(server, fields, token):
    [[forced]] = server.http.post("/v3/tokenize", json={"model": MODEL, "text": [token]}).json()["tokens"]
    reply = complete(server, **fields, logit_bias={forced: 100})
    assert (reply.choices[0].text, reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("", "stop", 1)


def test_a_model_that_only_has_the_tokens_for_reasoning_answers_in_its_format(server):
    class Library(BaseModel):
        page: HttpUrl

    client, schema = ollama.Client(server.url, trust_env=False), Library.model_json_schema()
    for seed in range(4):
        reply = client.generate(
            MODEL, "Name a library's web page.", format=schema, options={"seed": seed, "num_predict": 3}
        )
        assert reply.response.startswith("{") and not reply.thinking
    reply = client.generate(MODEL, "Give Wikipedia's URL as JSON.", format=schema, options={"temperature": 0})
    assert reply.done_reason == "stop" and AnyUrl(json.loads(reply.response)["page"])  # the schema names no scheme


def test_a_base_model_continues_a_prompt_that_is_not_marked_raw(tmp_path):
    play = playback.build({"code": " = 1"}, after_cue="")
    folder = shutil.copytree(play.folder, tmp_path / "base")
    (folder / "chat_template.jinja").write_text("{{ raise_exception('Not for chat.') }}")  # its tokenizer has one too
    with serve_model(folder) as server:
        assert ollama.Client(server.url, trust_env=False).generate(MODEL, play.cue("code")).response == " = 1"
