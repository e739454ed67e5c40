"""The stage that runs the source model, as it was published, on the samples."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy
import torch
import transformers
from PIL.Image import Image

from ovms_py.kinds import EMBEDDINGS, RERANK, TEXT, Kind
from ovms_py.model_files.layout import is_vision_export
from ovms_py.model_files.sentence_modules import read_modules
from ovms_py.repository.export.checks import samples
from ovms_py.repository.export.checks.samples import DOCUMENTS, QUERY, ImageReference, Reference
from ovms_py.repository.export.conversion import Conversion
from ovms_py.repository.export.source import original_tokenizer, source_model


def save_reference(conversion: Conversion) -> None:
    tokenizer = original_tokenizer.load(conversion)
    *ids, passage = original_tokenizer.encode(conversion, tokenizer, [*samples.TOKENIZER_TEXTS, samples.PASSAGE])
    reference = Reference(ids, passage)
    try:
        with source_model.LinearInFloat32():
            reference = _with_output(conversion, tokenizer, reference)
    except Exception as error:  # optimum converts some models that transformers cannot run on a CPU, such as GPTQ's
        reference = replace(reference, error=brief(error))
    reference.save(conversion)


def brief(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip()}".splitlines()[0][:200]


def _with_output(conversion: Conversion, tokenizer: Any, reference: Reference) -> Reference:
    model, absent = source_model.load(conversion)
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    reference = replace(reference, passage=reference.passage[:context])
    values = _OUTPUTS[conversion.kind](conversion, model, tokenizer, reference.passage).float().numpy()
    images = _on_images(conversion, model, tokenizer) if is_vision_export(conversion.output) else ImageReference()
    if numpy.isnan(values).any() or numpy.isnan(images.logprobs).any():
        return replace(reference, missing=absent, error="its own output is not a number")
    return replace(reference, values=values, images=images)


def _next_tokens(conversion: Conversion, model: Any, tokenizer: Any, passage: list[int]) -> Any:
    return model(torch.tensor([passage]), use_cache=False).logits[0]


def _vectors(conversion: Conversion, model: Any, tokenizer: Any, passage: list[int]) -> Any:
    modules = read_modules(conversion.output)
    cut = {"truncation": bool(modules.max_seq_length), "max_length": modules.max_seq_length}
    states = [model(**tokenizer(modules.prepared(text), return_tensors="pt", **cut))[0][0] for text in DOCUMENTS]
    return torch.nn.utils.rnn.pad_sequence(states, batch_first=True)


def _scores(conversion: Conversion, model: Any, tokenizer: Any, passage: list[int]) -> Any:
    logits = torch.cat([model(**tokenizer(QUERY, text, return_tensors="pt")).logits.float() for text in DOCUMENTS])
    return logits.sigmoid()[:, 0] if logits.shape[1] == 1 else logits.softmax(1)[:, 1]


_OUTPUTS: dict[Kind, Callable[[Conversion, Any, Any, list[int]], Any]] = {
    TEXT: _next_tokens,
    EMBEDDINGS: _vectors,
    RERANK: _scores,
}


def _on_images(conversion: Conversion, model: Any, tokenizer: Any) -> ImageReference:
    rows = []
    try:
        processor = load_processor(conversion.source, tokenizer)
        for image in samples.sample_images():
            inputs = model_inputs(processor, [("user", [image, samples.IMAGE_QUESTION])], samples.ANSWER_START)
            logits = model(**inputs.to(model.dtype), use_cache=False, logits_to_keep=1).logits
            rows.append(logits[0, -1].float().log_softmax(0))
    except Exception as error:  # its text is still compared
        return ImageReference(error=brief(error))
    return ImageReference(torch.stack(rows).numpy())


def load_processor(folder: Path, tokenizer: Any) -> Any:
    """For text and images. AutoProcessor needs torchvision, and this leaves out the video part and uses Pillow."""
    original = transformers.PROCESSOR_MAPPING[type(transformers.AutoConfig.from_pretrained(folder))]

    class Processor(original):  # type: ignore[misc, valid-type]
        def check_argument_for_proper_class(self, name: str, part: Any) -> None:
            """Lets a part be None."""

        def __repr__(self) -> str:  # which transformers logs, and makes from all parts
            return str(original.__name__)

    parts = {"tokenizer": tokenizer, "image_processor": _image_processor(folder)}
    settings, _ = original.get_processor_dict(folder)
    processor = Processor.from_args_and_dict(list(map(parts.get, original.get_attributes())), settings)
    processor.chat_template = processor.chat_template or tokenizer.chat_template
    return processor


def _image_processor(folder: Path) -> Any:
    """The Pillow variant of the class that the model's files name."""
    from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
    from transformers.models.smolvlm.image_processing_pil_smolvlm import SmolVLMImageProcessorPil

    # Without torchvision, transformers exports only placeholders for these, although they do not need it.
    withheld = {"Idefics3": Idefics3ImageProcessorPil, "SmolVLM": SmolVLMImageProcessorPil}
    settings, _ = transformers.ImageProcessingMixin.get_image_processor_dict(folder)
    family = settings["image_processor_type"].partition("ImageProcessor")[0]
    return (withheld.get(family) or getattr(transformers, f"{family}ImageProcessorPil")).from_dict(settings)


def model_inputs(processor: Any, turns: Sequence[tuple[str, Sequence[str | Image]]], reply_start: str = "") -> Any:
    """For a conversation, whose turns are each a role with its texts and images."""
    messages = [{"role": role, "content": list(map(_part, parts))} for role, parts in turns]
    prompt = processor.apply_chat_template(messages, add_generation_prompt=True) + reply_start
    images = [part for _, parts in turns for part in parts if isinstance(part, Image)]
    # The engine has no tiles for SmolVLM: see its adapter.
    untiled = {"do_image_splitting": False} if hasattr(processor.image_processor, "do_image_splitting") else {}
    has_bos = (bos := processor.tokenizer.bos_token) and prompt.startswith(bos)  # as apply_chat_template decides
    options = untiled | {"add_special_tokens": not has_bos, "return_tensors": "pt"}
    return processor(text=[prompt], images=[images] if images else None, **options)


def _part(part: str | Image) -> dict[str, str]:
    return {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
