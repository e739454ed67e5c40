"""A LoRA adapter put on its base model, once the base has the shape in which the adapter was trained."""

from pathlib import Path
from typing import Any

import torch

from ovms_py.errors import SetupError
from ovms_py.model_files.text import read_json
from ovms_py.repository.export import checkpoint, lora
from ovms_py.repository.export.architectures.adapter import Weights

_SCORING_HEADS = (".score.weight", ".classifier.weight", ".classifier.out_proj.weight")
_SPARE_COPIES = (".modules_to_save.weight", ".original_module.weight")  # of embeddings that were resized
# An adapter for a vision-language model may be older than today's names, or be trained on the language model alone.
_VISION_NAMES = {
    r"^(language_model\.)?model\.(?=layers|embed_tokens|norm)": "model.language_model.",
    r"^language_model\.(?=lm_head)": "",
    r"^(?=vision_tower|multi_modal_projector|visual)": "model.",
}


def base_options(folder: Path) -> dict[str, Any]:
    """For from_pretrained. A reranker's adapter brings a head of its own."""
    heads = [read for name, read in _weights(folder).items() if name.endswith(_SCORING_HEADS)]
    return {"num_labels": len(heads[0]()), "ignore_mismatched_sizes": True} if heads else {}


def attach(model: Any, folder: Path) -> Any:
    head = model.get_output_embeddings()
    is_tied = head is not None and head.weight is model.get_input_embeddings().weight
    # Resizing ties whatever the config says is tied, and Mistral 3's says so of a head with weights of its own.
    model.config.tie_word_embeddings = is_tied
    _resize_embeddings(model, folder)
    head = model.get_output_embeddings()
    try:
        adapted = _loaded(model, folder)
    except (KeyError, RuntimeError, TypeError, ValueError) as error:
        cause = " ".join(str(error).split())[:250]
        raise SetupError(f"The adapter does not fit the base model that its {lora.CONFIG} names: {cause}") from None
    if is_tied:  # or a change that is merged into one of the two would reach the other
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
    return adapted


def _loaded(model: Any, folder: Path) -> Any:
    """peft only warns of weights that it cannot place, and its strict mode refuses the spare copies that it saves."""
    import peft  # seconds that other conversions need not spend

    names = _VISION_NAMES if hasattr(model.config, "vision_config") else None
    options = {"key_mapping": names, "strict_adapter_check": "ignore", "torch_device": "cpu"}
    config = peft.LoraConfig.from_peft_type(**read_json(folder / lora.CONFIG))  # as whichever editor saved it
    adapted = peft.PeftModel.from_pretrained(model, str(folder), config=config, **options)
    report = adapted.load_adapter(str(folder), adapted.active_adapter, **options)
    if report.missing_keys:
        raise ValueError(f"it lacks {report.missing_keys[0]}")
    if unplaced := [name for name in report.unexpected_keys if not name.endswith(_SPARE_COPIES)]:
        raise ValueError(f"the base has no place for {unplaced[0]}")
    return adapted


def _weights(folder: Path) -> Weights:
    for name in lora.WEIGHT_FILES:
        if (folder / name).exists():
            try:
                return checkpoint.read_file(folder / name)
            except Exception as error:  # neither format's reader raises anything narrower
                cause = str(error).partition("\n")[0][:200]
                raise SetupError(f"The adapter's {name} cannot be read: {cause}") from None
    raise SetupError(f"The adapter has no {' or '.join(lora.WEIGHT_FILES)}.")


def _resize_embeddings(model: Any, folder: Path) -> None:
    """To the size of the adapter's own tables, which may be padded, or else to hold the tokens that it adds."""
    tables = (model.get_input_embeddings(), model.get_output_embeddings())
    parts = [name.rpartition(".")[2] for name, module in model.named_modules() if module in tables]
    endings = tuple(f".{part}{inner}.weight" for part in parts for inner in ("", ".base_layer"))
    saved = [len(read()) for name, read in _weights(folder).items() if name.endswith(endings)]
    added = [entry["id"] + 1 for entry in read_json(folder / "tokenizer.json").get("added_tokens", ())]
    rows = len(tables[0].weight)
    if (wanted := saved[0] if saved else max([rows, *added])) != rows:
        torch.manual_seed(0)  # the merge and the reference must draw the same new rows
        model.resize_token_embeddings(wanted, mean_resizing=not saved)
