"""Alternative tokens, logit_bias and a prompt's logprobs from real servers, against transformers."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from scripts.correctness.differential import TOLERANCE
from scripts.support.launcher import MODEL, serve_model
from tests.conftest import SAME_ON_ANY_CPU
from tests.support.chat import post_chat, stream_chat
from tests.support.miniatures import miniature, miniature_source
from tests.support.pictures import data_url, quarters, saved
from tests.support.vision import vision_miniature

TEXT = " ".join(f"On day {day} the river rose by {day * 7 % 23} centimetres." for day in range(20))


class Transformers:
    def __init__(self, folder):
        import transformers

        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self._model = transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)

    def rows(self, ids, last=0):
        import torch

        return self._model(torch.tensor([ids]), logits_to_keep=last).logits[0].log_softmax(-1)

    def reply(self, prompt, length, bias):
        """The greedy one, with each token's row before the bias."""
        ids, rows = list(prompt), []
        for _ in range(length):
            rows += self.rows(ids, last=1)
            biased = rows[-1].clone()
            for token, amount in bias.items():
                biased[int(token)] += amount
            ids.append(int(biased.argmax()))
        return ids[len(prompt) :], rows


@pytest.fixture(scope="module")
def reference():
    return Transformers(miniature_source("llama"))


@pytest.fixture(scope="module")
def server():
    """Its KV cache is so small that a long reply pauses."""
    flags = ("--target_device", "CPU", "--max_context", 1024, "--cache_size", 0.001)
    with serve_model(miniature("llama"), *SAME_ON_ANY_CPU, *flags) as server:
        yield server


def complete(server, prompt, **fields):
    body = {"model": MODEL, "prompt": prompt, "temperature": 0, "ignore_eos": True} | fields
    response = server.http.post("/v1/completions", json=body)
    assert response.status_code == 200, response.text
    return [choice["logprobs"] for choice in response.json()["choices"]]


def assert_echoed(reference, logprobs, ids):
    rows = reference.rows(ids)[:-1]
    assert (logprobs["token_logprobs"][0], logprobs["top_logprobs"][0]) == (None, None)
    assert logprobs["token_logprobs"][1:] == pytest.approx(rows[range(len(rows)), ids[1:]].tolist(), abs=TOLERANCE)
    best = [sorted(top.values(), reverse=True)[:3] for top in logprobs["top_logprobs"][1:]]
    assert best == [pytest.approx(values, abs=TOLERANCE) for values in rows.topk(3).values.tolist()]


@pytest.mark.slow
def test_prompts_are_scored_though_cached_and_beside_other_replies(server, reference):
    ids = reference.tokenizer.encode(TEXT)
    assert len(ids) > 256  # more than a step takes
    complete(server, ids, max_tokens=1)
    prompts = [ids, ids[:40], ids[:40], ids[:1], ids[5:9]]
    with ThreadPoolExecutor() as pool:
        neighbour = pool.submit(complete, server, ids[:7], max_tokens=100, logprobs=0)
        for prompt, logprobs in zip(
            prompts, complete(server, prompts, echo=True, logprobs=3, max_tokens=0), strict=True
        ):
            assert_echoed(reference, logprobs, prompt)
    reply, rows = reference.reply(ids[:7], 100, {})
    expected = [float(row[token]) for token, row in zip(reply, rows, strict=True)]
    assert neighbour.result()[0]["token_logprobs"] == pytest.approx(expected, abs=TOLERANCE)


@pytest.mark.slow
def test_a_reply_that_pauses_keeps_its_bias_and_scores_its_prompt_once(server, reference):
    prompt = reference.tokenizer.encode(TEXT)[:33]
    reply, _ = reference.reply(prompt, 80, bias := {"700": 6})
    assert 700 in reply[-10:]
    for logprobs in complete(server, prompt, echo=True, logprobs=3, max_tokens=80, n=2, logit_bias=bias):
        assert_echoed(reference, logprobs, prompt + reply)


@pytest.mark.slow
def test_a_chat_lists_the_models_own_likeliest_tokens_streamed_or_not(server, reference):
    messages = [{"role": "user", "content": "Hello"}]
    prompt = reference.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    reply, rows = reference.reply(prompt, 6, bias := {"700": 100})
    fields = {"logprobs": True, "top_logprobs": 20, "logit_bias": bias, "max_tokens": 6, "temperature": 1}
    whole = post_chat(server, "Hello", **fields).json()["choices"][0]["logprobs"]["content"]
    with stream_chat(server, "Hello", **fields) as events:
        parts = [choice["logprobs"] for event in events for choice in event["choices"]]
    for tokens in (whole, [token for part in filter(None, parts) for token in part["content"]]):
        for token, expected, row in zip(tokens, reply, rows, strict=True):
            values, ids = row.topk(20)
            assert token["token"] == reference.tokenizer.decode([expected])
            assert token["logprob"] == pytest.approx(float(row[expected]), abs=TOLERANCE)
            assert token["top_logprobs"][0]["token"] == reference.tokenizer.decode(ids[:1])
            assert [other["logprob"] for other in token["top_logprobs"]] == pytest.approx(values, abs=TOLERANCE)


@pytest.mark.slow
def test_a_reply_to_an_image_gets_its_own_rows():
    """test_vision.py holds a plain reply to transformers'."""
    content = [{"type": "image_url", "image_url": {"url": data_url(saved(quarters()))}}, {"type": "text", "text": "Hi"}]
    flags = ("--target_device", "CPU", "--max_context", 1024)
    with serve_model(vision_miniature("gemma3"), *SAME_ON_ANY_CPU, *flags) as server, ThreadPoolExecutor() as pool:

        def tokens(fields):
            response = post_chat(server, content, logprobs=True, max_tokens=20, ignore_eos=True, **fields)
            return response.json()["choices"][0]["logprobs"]["content"]

        plain = tokens({})
        biased, listed = pool.map(tokens, [{"logit_bias": {"700": 100}}, {"top_logprobs": 2}])
        refusal = server.http.post(
            "/v1/completions", json={"model": MODEL, "prompt": "Hi", "echo": True, "logprobs": 0}
        )
    assert len({token["token"] for token in biased}) == 1 < len({token["token"] for token in plain})
    best = [token["top_logprobs"][0]["logprob"] for token in listed]
    assert best == pytest.approx([token["logprob"] for token in plain], abs=TOLERANCE)
    assert refusal.status_code == 400 and "--text_only" in refusal.text


@pytest.mark.parametrize(
    ("route", "fields", "param"),
    [
        ("chat/completions", {"top_logprobs": 2}, "top_logprobs"),
        ("chat/completions", {"logit_bias": {"5": 1}}, "logit_bias"),
        ("completions", {"logprobs": 2}, "logprobs"),
        ("completions", {"logprobs": 0, "echo": True}, "echo"),
    ],
)
def test_a_back_end_without_the_hook_names_the_field_that_it_refuses(stateful_server, route, fields, param):
    prompt = {"prompt": "Hi"} if route == "completions" else {"messages": [{"role": "user", "content": "Hi"}]}
    response = stateful_server.http.post(f"/v1/{route}", json={"model": MODEL} | prompt | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
    assert "stateful" in response.json()["error"]["message"]
