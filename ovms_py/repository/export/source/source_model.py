"""The source of a conversion as transformers loads it on a CPU: FP8 weights widened, and any LoRA adapter attached."""

import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import transformers

from ovms_py.errors import SetupError
from ovms_py.kinds import EMBEDDINGS, RERANK, SPEECH_TO_TEXT, TEXT, TEXT_TO_SPEECH, Kind
from ovms_py.model_files.folder import ModelFolder
from ovms_py.model_files.text import read_json
from ovms_py.repository.export.architectures import fp8
from ovms_py.repository.export.architectures.adapter import Weights
from ovms_py.repository.export.conversion import Conversion
from ovms_py.repository.export.source import checkpoint, lora

MODEL_CLASSES: dict[Kind, Any] = {
    TEXT: transformers.AutoModelForCausalLM,
    EMBEDDINGS: transformers.AutoModel,
    RERANK: transformers.AutoModelForSequenceClassification,
    SPEECH_TO_TEXT: transformers.AutoModelForSpeechSeq2Seq,
    TEXT_TO_SPEECH: transformers.AutoModelForTextToSpectrogram,
}

_SCORING_HEADS = (".score.weight", ".classifier.weight", ".classifier.out_proj.weight")
_SPARE_COPIES = (".modules_to_save.weight", ".original_module.weight")  # of embeddings that were resized
# An adapter for a vision-language model may be older than today's names, or be trained on the language model alone.
_VISION_NAMES = {
    r"^(language_model\.)?model\.(?=layers|embed_tokens|norm)": "model.language_model.",
    r"^language_model\.(?=lm_head)": "",
    r"^(?=vision_tower|multi_modal_projector|visual)": "model.",
}


class LinearInFloat32(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Most CPUs multiply 16-bit matrices many times slower. Only a slice of one is widened at a time."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.linear(*args) if func is torch.nn.functional.linear and not kwargs else func(*args, **kwargs or {})

    def linear(self, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Any:
        wide = inputs.float()
        product = torch.cat([torch.nn.functional.linear(wide, rows.float()) for rows in weight.split(4096)], -1)
        return (product if bias is None else product + bias).to(inputs.dtype)


def load(conversion: Conversion) -> tuple[Any, list[str]]:
    """The model, and the names of the weights that its files lack."""
    folder = conversion.base or conversion.source
    config = ModelFolder(folder).config
    takes_images = "vision_config" in config and conversion.kind.writes_text
    options = _head_options(conversion.adapter) if conversion.adapter else {}
    if fp8.applies(config):
        folder, widening = _loadable_fp8(folder, conversion.scratch)
        options |= widening
    # In the precision in which it is stored: float32 could take twice the memory that the export does.
    loader = transformers.AutoModelForImageTextToText if takes_images else MODEL_CLASSES[conversion.kind]
    model, loading = loader.from_pretrained(
        folder, dtype="auto", trust_remote_code=conversion.trusts_code, output_loading_info=True, **options
    )
    model.requires_grad_(False)
    # transformers fills in absent weights at random. NaN in their place shows whether the output depends on them.
    absent = {name: weight for name, weight in model.named_parameters() if name in loading["missing_keys"]}
    for weight in absent.values():
        weight.fill_(torch.nan)
    if conversion.adapter:
        model = _attach_adapter(model, conversion.adapter)
    return model.requires_grad_(False), sorted(absent)


def _loadable_fp8(folder: Path, scratch: Path) -> tuple[Path, dict[str, Any]]:
    """A folder and options with which from_pretrained widens the weights."""
    weights = checkpoint.read(folder)
    if not any(".experts." in name for name in weights):
        return folder, widening_options()
    # transformers joins the experts' weights first, and then drops their scales.
    if not (copy := scratch / "widened").exists():
        config = ModelFolder(folder).config
        checkpoint.write(folder, copy, fp8.ADAPTER.config(config), fp8.widen(config, weights))
    return copy, {}


def widening_options() -> dict[str, Any]:
    # transformers imports Triton for kernels that widening never calls, and PyTorch for a CPU comes without it.
    if not importlib.util.find_spec("triton"):
        import transformers.modeling_utils as _  # first, since PyTorch itself must not see the stand-in

        sys.modules["triton"] = ModuleType("triton")
        try:
            import transformers.integrations.finegrained_fp8 as _  # noqa: F401
        finally:
            del sys.modules["triton"]
    return {"quantization_config": transformers.FineGrainedFP8Config(dequantize=True)}


def _head_options(folder: Path) -> dict[str, Any]:
    """For from_pretrained. A reranker's adapter brings a head of its own."""
    heads = [read for name, read in _adapter_weights(folder).items() if name.endswith(_SCORING_HEADS)]
    return {"num_labels": len(heads[0]()), "ignore_mismatched_sizes": True} if heads else {}


def _attach_adapter(model: Any, folder: Path) -> Any:
    """First gives the base model the shape in which the adapter was trained."""
    head = model.get_output_embeddings()
    is_tied = head is not None and head.weight is model.get_input_embeddings().weight
    # Resizing ties whatever the config says is tied, and Mistral 3's says so of a head with weights of its own.
    model.config.tie_word_embeddings = is_tied
    _resize_embeddings(model, folder)
    head = model.get_output_embeddings()
    try:
        adapted = _load_adapter(model, folder)
    except (KeyError, RuntimeError, TypeError, ValueError) as error:
        cause = " ".join(str(error).split())[:250]
        raise SetupError(f"The adapter does not fit the base model that its {lora.CONFIG} names: {cause}") from None
    if is_tied:  # or a change that is merged into one of the two would reach the other
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
    return adapted


def _load_adapter(model: Any, folder: Path) -> Any:
    """peft only warns of weights that it cannot place, and its strict mode refuses the spare copies that it saves."""
    import peft  # slow to import, and other conversions do not need it

    names = _VISION_NAMES if hasattr(model.config, "vision_config") else None
    options = {"key_mapping": names, "strict_adapter_check": "ignore", "torch_device": "cpu"}
    config = peft.LoraConfig.from_peft_type(**read_json(folder / lora.CONFIG))  # peft's reader takes no BOM
    adapted = peft.PeftModel.from_pretrained(model, str(folder), config=config, **options)
    report = adapted.load_adapter(str(folder), adapted.active_adapter, **options)
    if report.missing_keys:
        raise ValueError(f"it lacks {report.missing_keys[0]}")
    if unplaced := [name for name in report.unexpected_keys if not name.endswith(_SPARE_COPIES)]:
        raise ValueError(f"the base has no place for {unplaced[0]}")
    return adapted


def _adapter_weights(folder: Path) -> Weights:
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
    saved = [len(read()) for name, read in _adapter_weights(folder).items() if name.endswith(endings)]
    added = [entry["id"] + 1 for entry in read_json(folder / "tokenizer.json").get("added_tokens", ())]
    rows = len(tables[0].weight)
    if (wanted := saved[0] if saved else max([rows, *added])) != rows:
        torch.manual_seed(0)  # the merge and the reference must draw the same new rows
        model.resize_token_embeddings(wanted, mean_resizing=not saved)
