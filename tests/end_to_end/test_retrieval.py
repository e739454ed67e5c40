"""Embeddings, reranking and tokenizing, against the original models in PyTorch."""

import json
import os

import numpy
import pytest

from scripts.support.launcher import serve
from scripts.support.tested_models import TESTED, pulled

pytestmark = pytest.mark.slow

TEXTS = ["A cat sleeps on the sofa.", "Interest rates rose in Zürich.", "Kittens like warm places to nap."] * 7
QUERY = "Where do cats sleep?"
FILLER = "Interest rates rose in May, and the markets fell. "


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


def test_shorter_embeddings_are_those_of_sentence_transformers(server):
    from sentence_transformers import SentenceTransformer

    expected = SentenceTransformer(TESTED["embeddings"], truncate_dim=64).encode(TEXTS[:3], normalize_embeddings=True)
    body = {"model": "embeddings", "input": TEXTS[:3], "dimensions": 64}
    vectors = numpy.array([item.embedding for item in server.openai.embeddings.create(**body).data])
    assert numpy.linalg.norm(vectors, axis=1) == pytest.approx(1)
    assert (vectors * expected).sum(1) == pytest.approx(1, abs=0.005)
    assert vectors == pytest.approx(numpy.array(server.http.post("/api/embed", json=body).json()["embeddings"]))


def logits_of_chunks(query, document):
    """transformers splits the document itself, as the tokens that overflow a pair."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(TESTED["rerank"])
    model = transformers.AutoModelForSequenceClassification.from_pretrained(TESTED["rerank"]).requires_grad_(False)
    options = {"truncation": "only_second", "return_overflowing_tokens": True, "padding": True, "return_tensors": "pt"}
    inputs = tokenizer(query, document, **options)
    inputs.pop("overflow_to_sample_mapping")
    return model(**inputs).logits.flatten().tolist(), int(inputs["attention_mask"].sum())


def rerank(server, documents, query=QUERY, **fields):
    """The logits in the documents' order, and the tokens that were read."""
    body = {"model": "rerank", "query": query, "documents": documents, "raw_scores": True} | fields
    reply = server.http.post("/v1/rerank", json=body).json()
    results = sorted(reply["results"], key=lambda result: result["index"])
    return [result["relevance_score"] for result in results], reply["usage"]["total_tokens"]


def test_a_long_document_gets_the_score_of_its_best_chunk(server):
    document = FILLER * 46 + "Cats sleep on sofas and in other warm places. " * 5 + FILLER * 50
    (first, best, last), tokens = logits_of_chunks(QUERY, document)
    assert best > max(first, last) + 3
    (before, after), beside = rerank(server, TEXTS[:2])
    scores, read = rerank(server, [TEXTS[0], document, TEXTS[1]])
    assert scores == pytest.approx([before, best, after], abs=0.4)  # 8-bit weights
    assert read == tokens + beside
    assert rerank(server, [document], max_chunks_per_doc=1) == (pytest.approx([first], abs=0.4), 512)
    assert rerank(server, [TEXTS[0] + " " + document], max_tokens_per_doc=7) == rerank(server, TEXTS[:1])


def test_a_long_query_is_cut_to_half_the_context(server):
    assert rerank(server, TEXTS[:1], "cats sleep " * 600) == rerank(server, TEXTS[:1], "cats sleep " * 128)
    assert rerank(server, [""], "cats sleep " * 600)[1] == 256 + 3


@pytest.mark.parametrize("base", ["", "/v1", "/v3"])
def test_coheres_clients(server, base):
    import cohere

    for client in (cohere.Client, cohere.ClientV2):
        reply = client("unused", base_url=server.url + base).rerank(model="rerank", query=QUERY, documents=TEXTS[:2])
        assert [result.index for result in reply.results] == [0, 1] and reply.results[0].relevance_score > 0.5


@pytest.mark.parametrize("provider", ["cohere", "jina_ai", "huggingface", "hosted_vllm", "infinity"])
def test_litellm(server, provider):
    os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
    import litellm

    documents, place = TEXTS[1::-1], {"api_base": server.url, "api_key": "unused"}
    reply = litellm.rerank(f"{provider}/rerank", QUERY, documents, top_n=1, return_documents=False, **place)
    assert [result["index"] for result in reply.results] == [1]
    if provider == "jina_ai":
        assert reply.meta["billed_units"]["total_tokens"] == rerank(server, documents)[1]


def test_a_client_of_tei_names_no_model_and_gets_a_bare_list(server):
    body = {"query": QUERY, "texts": TEXTS[1::-1], "truncate": True, "truncation_direction": "Right"}
    best, worst = server.http.post("/rerank", json=body).json()
    assert (best.keys(), best["index"]) == ({"index", "score"}, 1) and 1 > best["score"] > worst["score"] > 0
    ranks = server.http.post("/rerank", json=body | {"return_text": True}).json()
    assert [rank["text"] for rank in ranks] == TEXTS[:2]
    assert len(server.http.post("/rerank", json=body | {"documents": TEXTS[:1]}).json()["results"]) == 1


@pytest.mark.parametrize(
    ("route", "body", "param", "cause"),
    [
        ("embeddings", {"input": ["fine", "word " * 600]}, "input", "input[1] takes 602 tokens"),
        ("embeddings", {"input": [[1, 2]]}, "input", "not token ids"),
        ("embeddings", {"input": "fine", "dimensions": 385}, "dimensions", "384"),
        ("embeddings", {"input": "fine", "dimensions": 0}, "dimensions", "1"),
        ("rerank", {"query": "q", "documents": []}, "documents", "at least one"),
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
