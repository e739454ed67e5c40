"""Conversations with pictures, and what transformers replies to them."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy
from PIL import Image

REPLY_TOKENS = 12
Part = str | Image.Image
Turn = tuple[str, Sequence[Part]]

# Several blocks of the cache long, and shared by all conversations.
_SYSTEM: Turn = ("system", [" ".join(f"Rule {number}: say what you see." for number in range(9))])


@dataclass(frozen=True)
class Case:
    turns: Sequence[Turn]

    @property
    def images(self) -> list[Image.Image]:
        return [part for _, parts in self.turns for part in parts if not isinstance(part, str)]

    def messages(self) -> list[dict[str, Any]]:
        """As a chat request has them."""
        return [{"role": role, "content": list(map(_sent, parts))} for role, parts in self.turns]


@dataclass(frozen=True)
class Reply:
    prompt_tokens: int
    text: str
    logprobs: Sequence[float]


def cases(sizes: Sequence[tuple[int, int]]) -> dict[str, Case]:
    one, other, second = _picture(1, sizes[0]), _picture(2, sizes[0]), _picture(3, sizes[-1])
    asked: Turn = ("user", ["What is this? ", one])
    return {
        "no image": Case([_SYSTEM, ("user", ["What is this?"])]),
        "no image, short": Case([("user", ["Hello"])]),
        "one image": Case([_SYSTEM, asked]),
        "another image": Case([_SYSTEM, ("user", ["What is this? ", other])]),
        "image first": Case([("user", [second, "Describe it."])]),
        "two images": Case([_SYSTEM, ("user", ["Is\n", one, " the same as ", second, "?"])]),
        "one image twice": Case([("user", [one, " and ", one, "How many?"])]),
        "a later question": Case([_SYSTEM, asked, ("assistant", ["A quilt."]), ("user", ["Are you sure?"])]),
        "a later image": Case([_SYSTEM, asked, ("assistant", ["A quilt."]), ("user", [second, "And this?"])]),
        "an odd size": Case([("user", [_picture(4, (611, 905)), "Describe it."])]),
    }


def _picture(seed: int, size: tuple[int, int]) -> Image.Image:
    colours = numpy.random.default_rng(seed).integers(0, 256, (3, 3, 3), numpy.uint8)
    return Image.fromarray(colours).resize(size[::-1], Image.Resampling.BILINEAR)


def _sent(part: Part) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    part.save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def replies_of_transformers(source: Path, asked: dict[str, Case]) -> dict[str, Reply]:
    import transformers

    from ovms_py.repository.export.checks.reference import load_processor, model_inputs

    model = transformers.AutoModelForImageTextToText.from_pretrained(source)
    processor = load_processor(source, transformers.AutoTokenizer.from_pretrained(source))
    replies = {}
    for name, case in asked.items():
        inputs = model_inputs(processor, case.turns)
        written = model.generate(
            **inputs, max_new_tokens=REPLY_TOKENS, do_sample=False, output_logits=True, return_dict_in_generate=True
        )
        length = inputs["input_ids"].shape[1]
        text = processor.tokenizer.decode(written.sequences[0, length:], skip_special_tokens=True)
        replies[name] = Reply(length, text, [float(logits.log_softmax(-1).max()) for logits in written.logits])
    return replies
