"""An export that has only tokenizer.json, served from where huggingface_hub downloaded it."""

import json

import pytest

from scripts.support.launcher import MODEL, serve_model
from scripts.support.mock_hub import files_of, into_cache
from scripts.support.processes import clean_environment
from scripts.support.tested_models import EXACT

pytestmark = pytest.mark.slow

QUESTION = [{"role": "user", "content": "Name a city, as JSON. Grüße 12345 東京 🙂"}]
SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Zürich", "東京"]}}, "required": ["city"]}
GUIDED = {"type": "json_schema", "json_schema": {"name": "city", "schema": SCHEMA | {"additionalProperties": False}}}


def reply(server, **options):
    answer = server.openai.chat.completions.create(
        model=MODEL, messages=QUESTION, temperature=0, max_tokens=24, **options
    )
    return answer.choices[0].message.content, answer.choices[0].finish_reason


@pytest.mark.parametrize("pipeline_type", ["LM_CB", "LM"])
def test_it_answers_as_the_whole_export_does_and_the_cache_stays_as_it_is(
    small_model, batching_server, tmp_path, pipeline_type
):
    import transformers

    files = {name: content for name, content in files_of(small_model).items() if "tokenizer." not in name[9:]}
    del files["graph.pbtxt"]
    assert "tokenizer.json" in files and "openvino_detokenizer.xml" not in files
    entry = into_cache(tmp_path / "hub", "acme/chat", files).parent.parent
    before = sorted(entry.rglob("*"))
    own_cache = dict.fromkeys(("XDG_CACHE_HOME", "WIN_PD_OVERRIDE_LOCAL_APPDATA"), str(tmp_path / "own"))
    flags = ["--plugin_config", json.dumps(EXACT), "--pipeline_type", pipeline_type]
    with serve_model(entry, *flags, env=clean_environment() | own_cache) as server:
        assert reply(server) == reply(batching_server)
        content, finish_reason = reply(server, response_format=GUIDED)
        assert (content, finish_reason) == reply(batching_server, response_format=GUIDED)
        assert json.loads(content)["city"] in ("Zürich", "東京")
        text = QUESTION[0]["content"]
        ids = server.http.post("/v3/tokenize", json={"model": MODEL, "text": text}).json()["tokens"]
        assert ids == transformers.PreTrainedTokenizerFast.from_pretrained(small_model).encode(text)
        assert "WARNING" not in server.log
    assert sorted(entry.rglob("*")) == before
