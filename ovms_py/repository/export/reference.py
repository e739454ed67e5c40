"""The stage that runs the source model, as it was published, on the samples."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy
import torch

from ovms_py.kinds import EMBEDDINGS, RERANK, TEXT, Kind
from ovms_py.model_files.layout import is_vision_export
from ovms_py.model_files.sentence_modules import read_modules
from ovms_py.repository.export import original_tokenizer, source_model
from ovms_py.repository.export.conversion import Conversion
from ovms_py.repository.export.expected import Expected, Seen
from ovms_py.repository.export.samples import (
    ANSWER_START,
    DOCUMENTS,
    PASSAGE,
    PICTURE_QUESTION,
    QUERY,
    VARIED,
    pictures,
)
from ovms_py.repository.export.still_images import load_processor, model_inputs


def run(conversion: Conversion) -> None:
    tokenizer = original_tokenizer.load(conversion)
    *ids, passage = original_tokenizer.encode(conversion, tokenizer, [*VARIED, PASSAGE])
    expected = Expected(ids, passage)
    try:
        with source_model.ProductsInFloat32():
            expected = _with_output(conversion, tokenizer, expected)
    except Exception as error:  # optimum converts some models that transformers cannot run on a CPU, such as GPTQ's
        expected = replace(expected, obstacle=_brief(error))
    conversion.leave("expected", expected)


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip()}".splitlines()[0][:200]


def _with_output(conversion: Conversion, tokenizer: Any, expected: Expected) -> Expected:
    model, absent = source_model.load(conversion)
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    expected = replace(expected, passage=expected.passage[:context])
    values = _OUTPUTS[conversion.kind](conversion, model, tokenizer, expected.passage).float().numpy()
    seen = _seen(conversion, model, tokenizer) if is_vision_export(conversion.output) else Seen()
    if numpy.isnan(values).any() or numpy.isnan(seen.logprobs).any():
        return replace(expected, missing=absent, obstacle="its own output is not a number")
    return replace(expected, values=values, seen=seen)


def _seen(conversion: Conversion, model: Any, tokenizer: Any) -> Seen:
    rows = []
    try:
        processor = load_processor(conversion.source, tokenizer)
        for picture in pictures():
            inputs = model_inputs(processor, [("user", [picture, PICTURE_QUESTION])], ANSWER_START).to(model.dtype)
            rows.append(model(**inputs, use_cache=False, logits_to_keep=1).logits[0, -1].float().log_softmax(0))
    except Exception as error:  # its text is still compared
        return Seen(obstacle=_brief(error))
    return Seen(torch.stack(rows).numpy())


def next_tokens(conversion: Conversion, model: Any, tokenizer: Any, passage: list[int]) -> Any:
    return model(torch.tensor([passage]), use_cache=False).logits[0]


def vectors(conversion: Conversion, model: Any, tokenizer: Any, passage: list[int]) -> Any:
    modules = read_modules(conversion.output)
    cut = {"truncation": bool(modules.max_seq_length), "max_length": modules.max_seq_length}
    states = [model(**tokenizer(modules.prepared(text), return_tensors="pt", **cut))[0][0] for text in DOCUMENTS]
    return torch.nn.utils.rnn.pad_sequence(states, batch_first=True)


def scores(conversion: Conversion, model: Any, tokenizer: Any, passage: list[int]) -> Any:
    logits = torch.cat([model(**tokenizer(QUERY, text, return_tensors="pt")).logits.float() for text in DOCUMENTS])
    return logits.sigmoid()[:, 0] if logits.shape[1] == 1 else logits.softmax(1)[:, 1]


_OUTPUTS: dict[Kind, Callable[[Conversion, Any, Any, list[int]], Any]] = {
    TEXT: next_tokens,
    EMBEDDINGS: vectors,
    RERANK: scores,
}
