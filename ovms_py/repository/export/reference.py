"""The stage that runs the source model, as it was published, on the samples."""

from dataclasses import replace
from pkgutil import resolve_name
from typing import Any

import tokenizers
import torch
import transformers

from ovms_py.repository.export import original_tokenizer
from ovms_py.repository.export.conversion import Conversion
from ovms_py.repository.export.expected import Expected
from ovms_py.repository.export.samples import DOCUMENTS, PASSAGE, QUERY, VARIED


class _ProductsInFloat32(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Most CPUs multiply 16-bit matrices many times slower. Only a slice of one is widened at a time."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.nn.functional.linear or kwargs:
            return func(*args, **(kwargs or {}))
        inputs, weight, *rest = args
        bias = rest[0] if rest else None
        product = torch.cat([func(inputs.float(), rows.float()) for rows in weight.split(4096)], -1)
        return (product if bias is None else product + bias).to(inputs.dtype)


def run(conversion: Conversion) -> None:
    tokenizer = original_tokenizer.load(conversion)
    *ids, passage = _encode(conversion, tokenizer, [*VARIED, PASSAGE])
    expected = Expected(ids, passage)
    try:
        with _ProductsInFloat32():
            expected = _with_output(conversion, tokenizer, expected)
    except Exception as error:  # optimum converts some models that transformers cannot run on a CPU, such as GPTQ's
        expected = replace(expected, obstacle=f"{type(error).__name__}: {error}".splitlines()[0][:200])
    conversion.leave("expected", expected)


def _encode(conversion: Conversion, tokenizer: Any, texts: list[str]) -> list[list[int]]:
    """Without transformers wherever that is possible, since it is transformers that changes tokenizers."""
    if not (path := conversion.source / "tokenizer.json").exists():
        return [tokenizer.encode(text) for text in texts]
    original = tokenizers.Tokenizer.from_file(str(path))
    original.no_padding()
    original.no_truncation()
    return [original.encode(text).ids for text in texts]


def _with_output(conversion: Conversion, tokenizer: Any, expected: Expected) -> Expected:
    # In the precision in which it is stored: float32 could take twice the memory that the export does.
    model, loading = getattr(transformers, conversion.kind.source_class).from_pretrained(
        conversion.source, dtype="auto", trust_remote_code=conversion.trusts_code, output_loading_info=True
    )
    model.requires_grad_(False)
    # transformers fills in absent weights at random. NaN in their place shows whether the output depends on them.
    absent = {name: weight for name, weight in model.named_parameters() if name in loading["missing_keys"]}
    for weight in absent.values():
        weight.fill_(torch.nan)
    expected = replace(expected, passage=expected.passage[: getattr(model.config, "max_position_embeddings", None)])
    values = resolve_name(conversion.kind.reference)(model, tokenizer, expected.passage)
    if not values.isnan().any():
        return replace(expected, values=values.float().numpy())
    return replace(expected, missing=sorted(absent), obstacle="its own output is not a number")


def next_tokens(model: Any, tokenizer: Any, passage: list[int]) -> Any:
    return model(torch.tensor([passage]), use_cache=False).logits[0]


def vectors(model: Any, tokenizer: Any, passage: list[int]) -> Any:
    return torch.cat([model(**tokenizer(text, return_tensors="pt"))[0].float().mean(1) for text in DOCUMENTS])


def scores(model: Any, tokenizer: Any, passage: list[int]) -> Any:
    logits = torch.cat([model(**tokenizer(QUERY, text, return_tensors="pt")).logits.float() for text in DOCUMENTS])
    return logits.sigmoid()[:, 0] if logits.shape[1] == 1 else logits.softmax(1)[:, 1]
