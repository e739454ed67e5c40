"""A model's processor for text and still images. AutoProcessor also loads that for video, which needs torchvision."""

from pathlib import Path
from typing import Any

import transformers


def load_processor(folder: Path, tokenizer: Any) -> Any:
    whole = transformers.PROCESSOR_MAPPING[type(transformers.AutoConfig.from_pretrained(folder))]

    class Processor(whole):  # type: ignore[misc, valid-type]
        def check_argument_for_proper_class(self, name: str, part: Any) -> None:
            """Lets a part be None."""

        def __repr__(self) -> str:  # which transformers logs, and makes from all parts
            return str(whole.__name__)

    images = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    parts = [{"tokenizer": tokenizer, "image_processor": images}.get(name) for name in whole.get_attributes()]
    processor = Processor.from_args_and_dict(parts, whole.get_processor_dict(folder)[0])
    processor.chat_template = processor.chat_template or tokenizer.chat_template
    return processor
