"""How a reranker's graph arrives at a score, which decides how its batches may be padded."""

from pathlib import Path
from typing import Any, Literal

import openvino
import openvino_genai

from ovms_py.errors import SetupError
from ovms_py.text_files import read_json

_WITHOUT_A_SCORING_HEAD = ("ForCausalLM", "Model", "ForMaskedLM")


def padding_side(folder: Path) -> Literal["left", "right"] | None:
    """None if any padding would change a score. Raises SetupError if the scores would mean nothing."""
    config = read_json(folder / "config.json")
    if len(openvino.Core().read_model(folder / "openvino_model.xml").output(0).partial_shape) == 3:
        if config.get("model_type") != "qwen3":
            raise SetupError(f"{folder} holds a language model, and the engine can rerank only with those of Qwen3.")
        return "left"  # the engine reads the logits of "yes" and "no" in a batch's last column
    if architecture := _headless(config):
        raise SetupError(
            f"{folder} was converted from a {architecture}, which has no scoring head, so its scores are random. "
            "Pull a reranker that is published for sequence classification in its place."
        )
    # A classifier on a decoder scores the last token that is not its config's padding, which the tokenizer must use.
    return "right" if openvino_genai.Tokenizer(folder).get_pad_token_id() == config.get("pad_token_id") else None


def _headless(config: dict[str, Any]) -> str | None:
    """The exported config still names the class that the weights were trained in."""
    names = config.get("architectures")
    if not (isinstance(names, list) and names) or "AutoModelForSequenceClassification" in str(config.get("auto_map")):
        return None
    return str(names[0]) if str(names[0]).endswith(_WITHOUT_A_SCORING_HEAD) else None
