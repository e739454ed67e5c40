"""Asks the real engine what a grammar allows, with SmolLM2's vocabulary and models that have no weights."""

import tempfile
from functools import cache
from itertools import accumulate
from pathlib import Path

import numpy as np
import openvino as ov
import openvino.opset13 as op
import openvino_genai as genai

from io_processing.grammar.demand import Demand, build
from scripts.support.tested_models import pulled

END = 2


def json_grammar(schema):
    wrapper = {"name": "reply", "schema": schema}
    return build(Demand(response_format={"type": "json_schema", "json_schema": wrapper})).text


def allowed(grammar, texts):
    """Those of the texts that a model gets to write, and to end its turn after."""
    scripts = [[*_tokenizer().encode(text).input_ids.data[0].tolist(), END] if text else [END] for text in texts]
    table = op.constant(np.array([token for script in scripts for token in script]))
    pipeline = _pipeline(lambda position: op.one_hot(op.gather(table, position, 0), len(_pieces()), 1.0, 0.0, -1))
    starts = accumulate(map(len, scripts), initial=1)
    replies = (_generate(pipeline, grammar, next(starts), max_new_tokens=len(script)) for script in scripts)
    return [text for text, script, reply in zip(texts, scripts, replies, strict=True) if reply == script]


def samples(grammar, count):
    """What a model that writes at random comes to finish."""
    options = {"max_new_tokens": 400, "do_sample": True, "top_k": 30}
    replies = (_generate(_babbler(), grammar, 1, rng_seed=seed, **options) for seed in range(count))
    return [
        b"".join(_pieces()[token] for token in ids[:-1]).decode(errors="replace") for ids in replies if ids[-1] == END
    ]


@cache
def _tokenizer():
    return genai.Tokenizer(pulled("small"))


@cache
def _pieces():
    return sorted(vocabulary := _tokenizer().get_vocab(), key=vocabulary.get)


@cache
def _babbler():
    """It leans to what closes a value, and to other tokens that might get past a grammar. Its whims vary by place."""
    liking = [4 * bool(set(piece) & set(b'"]}),\\\n')) + 3 * (len(piece) == 1) for piece in _pieces()]
    liking[END] = 6
    whims = op.constant(np.float32(liking + np.random.default_rng(0).gumbel(size=(31, len(liking)))))
    return _pipeline(lambda position: op.gather(whims, op.mod(position, np.int64(31)), 0))


def _pipeline(logits_at):
    inputs = [op.parameter([-1, -1], np.int64, name=name) for name in ("input_ids", "attention_mask", "position_ids")]
    inputs.append(op.parameter([-1], np.int32, name="beam_idx"))
    for node in inputs:
        node.output(0).set_names({node.friendly_name})
    logits = op.convert(logits_at(op.gather(inputs[2], [-1], 1)), np.float32)
    logits.output(0).set_names({"logits"})
    with tempfile.TemporaryDirectory() as folder:
        ov.save_model(ov.Model([op.result(logits)], inputs), Path(folder, "m.xml"), compress_to_fp16=False)
        xml, weights = Path(folder, "m.xml").read_text(), np.fromfile(Path(folder, "m.bin"), np.uint8)
    return genai.LLMPipeline(
        xml, ov.Tensor(weights), _tokenizer(), "CPU", ATTENTION_BACKEND="SDPA", INFERENCE_NUM_THREADS=1
    )


def _generate(pipeline, grammar, prompt_length, **options):
    guide = genai.StructuredOutputConfig(structural_tags_config=grammar)
    config = genai.GenerationConfig(eos_token_id=END, stop_token_ids={END}, structured_output_config=guide, **options)
    return pipeline.generate(ov.Tensor(np.zeros((1, prompt_length), np.int64)), config).tokens[0]
