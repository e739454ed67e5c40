"""Embeddings, reranking and tokenizing, against the original models in PyTorch."""

import json

import pytest

from scripts.support.launcher import serve
from scripts.support.tested_models import TESTED, pulled

TEXTS = ["A cat sleeps on the sofa.", "Interest rates rose in Zürich.", "Kittens like warm places to nap."] * 7
QUERY = "Where do cats sleep?"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    config = tmp_path_factory.mktemp("repository") / "config.json"
    entries = [{"config": {"name": role, "base_path": str(pulled(role))}} for role in ("embeddings", "rerank")]
    config.write_text(json.dumps({"model_config_list": entries}))
    with serve("--config_path", config) as server:
        yield server


def original(role, kind, *texts):
    import transformers

    inputs = transformers.AutoTokenizer.from_pretrained(TESTED[role])(*texts, padding=True, return_tensors="pt")
    model = getattr(transformers, kind).from_pretrained(TESTED[role]).requires_grad_(False)
    return model(**inputs), inputs["attention_mask"]


@pytest.mark.parametrize("encoding", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_embeddings_match_the_original(server, encoding):
    output, mask = original("embeddings", "AutoModel", TEXTS)
    expected = (output.last_hidden_state * mask[..., None]).sum(1)
    reply = server.openai.embeddings.create(model="embeddings", input=TEXTS, **encoding)
    for item, wanted in zip(reply.data, expected, strict=True):
        assert float(wanted.new_tensor(item.embedding) @ wanted / wanted.norm()) == pytest.approx(1, abs=0.005)
    assert reply.usage.prompt_tokens == mask.sum()


def test_reranking_matches_the_original(server):
    output, _ = original("rerank", "AutoModelForSequenceClassification", [QUERY] * len(TEXTS), TEXTS)
    body = {"model": "rerank", "query": QUERY, "documents": TEXTS}
    results = server.http.post("/v3/rerank", json=body).json()["results"]
    scores = [result["relevance_score"] for result in sorted(results, key=lambda result: result["index"])]
    assert scores == pytest.approx(output.logits.sigmoid().flatten().tolist(), abs=0.03)  # 8-bit weights

    (best,) = server.http.post("/v3/rerank", json=body | {"top_n": 1, "return_documents": True}).json()["results"]
    assert best["document"] == {"text": TEXTS[0]}


@pytest.mark.parametrize(
    ("route", "body", "param", "cause"),
    [
        ("embeddings", {"input": ["fine", "word " * 600]}, "input", "input[1] takes 602 tokens"),
        ("embeddings", {"input": [[1, 2]]}, "input", "not token ids"),
        ("embeddings", {"input": "fine", "dimensions": 8}, "dimensions", "384"),
        ("rerank", {"query": "q", "documents": ["d"]}, "model", "is for embeddings"),
        ("completions", {"prompt": "Hi"}, "model", "is for embeddings"),
    ],
)
def test_refusals_name_the_cause(server, route, body, param, cause):
    response = server.http.post(f"/v1/{route}", json={"model": "embeddings"} | body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
    assert cause in response.json()["error"]["message"]


@pytest.mark.parametrize("text", ['""', r'"\u0000"', r'"\ud800 x"'])
def test_odd_text_is_embedded(server, text):
    response = server.http.post("/v1/embeddings", content=f'{{"model": "embeddings", "input": {text}}}')
    assert len(response.json()["data"][0]["embedding"]) == 384


@pytest.mark.parametrize(
    ("options", "tokens"),
    [
        ({"text": "hello world"}, [101, 7592, 2088, 102]),
        ({"text": "hello world", "add_special_tokens": False, "max_length": 1}, [7592]),
        ({"text": ["hello", ""], "pad_to_max_length": True, "padding_side": "left"}, [[101, 7592, 102], [0, 101, 102]]),
        ({"text": "hello", "pad_to_max_length": True, "max_length": 4}, [101, 7592, 102, 0]),
    ],
)
def test_tokenize(server, options, tokens):
    assert server.http.post("/v3/tokenize", json={"model": "embeddings"} | options).json() == {"tokens": tokens}
