"""Code completion on granite-4.0-350m, against transformers."""

import ollama
import pytest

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
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(TESTED["granite"])
    model, ids = AutoModelForCausalLM.from_pretrained(TESTED["granite"], dtype="float32"), tokenizer(WRITTEN).input_ids
    *middle, end = model.generate(**tokenizer(WRITTEN, return_tensors="pt"), max_new_tokens=24)[0, len(ids) :].tolist()
    assert end == tokenizer.eos_token_id
    return len(ids), tokenizer.decode(middle)


def complete(server, **fields):
    return server.openai.completions.create(model=MODEL, **{"temperature": 0, "max_tokens": 24} | fields)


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
