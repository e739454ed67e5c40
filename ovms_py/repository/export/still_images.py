"""A model's processor for text and still images. It uses Pillow, where AutoProcessor needs torchvision."""

from collections.abc import Sequence
from pathlib import Path
from pkgutil import iter_modules, resolve_name
from typing import Any

import transformers
from PIL.Image import Image


def load_processor(folder: Path, tokenizer: Any) -> Any:
    whole = transformers.PROCESSOR_MAPPING[type(transformers.AutoConfig.from_pretrained(folder))]

    class Processor(whole):  # type: ignore[misc, valid-type]
        def check_argument_for_proper_class(self, name: str, part: Any) -> None:
            """Lets a part be None."""

        def __repr__(self) -> str:  # which transformers logs, and makes from all parts
            return str(whole.__name__)

    parts = {"tokenizer": tokenizer, "image_processor": _image_processor(folder)}
    settings, _ = whole.get_processor_dict(folder)
    processor = Processor.from_args_and_dict(list(map(parts.get, whole.get_attributes())), settings)
    processor.chat_template = processor.chat_template or tokenizer.chat_template
    return processor


def _image_processor(folder: Path) -> Any:
    """From its own module, since transformers withholds some that do not need torchvision as if they did."""
    settings, _ = transformers.ImageProcessingMixin.get_image_processor_dict(folder)
    name = settings["image_processor_type"].partition("ImageProcessor")[0]
    packages = {module.name.replace("_", ""): module.name for module in iter_modules(transformers.models.__path__)}
    package = packages[name.replace("_", "").lower()]
    module = f"transformers.models.{package}.image_processing_pil_{package}"
    return resolve_name(f"{module}:{name}ImageProcessorPil").from_dict(settings)


def model_inputs(processor: Any, turns: Sequence[tuple[str, Sequence[str | Image]]], reply_start: str = "") -> Any:
    """For a conversation, whose turns are each a role with its texts and images."""
    messages = [{"role": role, "content": list(map(_part, parts))} for role, parts in turns]
    prompt = processor.apply_chat_template(messages, add_generation_prompt=True) + reply_start
    images = [part for _, parts in turns for part in parts if isinstance(part, Image)]
    # The engine has no tiles for SmolVLM: see its adapter.
    whole = {"do_image_splitting": False} if hasattr(processor.image_processor, "do_image_splitting") else {}
    return processor(
        text=[prompt], images=[images] if images else None, add_special_tokens=False, return_tensors="pt", **whole
    )


def _part(part: str | Image) -> dict[str, str]:
    return {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
