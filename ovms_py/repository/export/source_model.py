"""The source of a conversion as transformers loads it, with its LoRA adapter if it has one."""

from typing import Any

import torch
import transformers

from ovms_py.model_files.text import read_json
from ovms_py.repository.export import fp8_source, peft_model
from ovms_py.repository.export.architectures import fp8
from ovms_py.repository.export.conversion import Conversion


class ProductsInFloat32(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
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
    config = read_json(folder / "config.json")
    sees = "vision_config" in config and conversion.kind.writes_text
    options = peft_model.base_options(conversion.adapter) if conversion.adapter else {}
    if fp8.applies(config):
        folder, widening = fp8_source.loadable(folder, conversion.scratch)
        options |= widening
    # In the precision in which it is stored: float32 could take twice the memory that the export does.
    loader = getattr(transformers, "AutoModelForImageTextToText" if sees else conversion.kind.source_class)
    model, loading = loader.from_pretrained(
        folder, dtype="auto", trust_remote_code=conversion.trusts_code, output_loading_info=True, **options
    )
    model.requires_grad_(False)
    # transformers fills in absent weights at random. NaN in their place shows whether the output depends on them.
    absent = {name: weight for name, weight in model.named_parameters() if name in loading["missing_keys"]}
    for weight in absent.values():
        weight.fill_(torch.nan)
    if conversion.adapter:
        model = peft_model.attach(model, conversion.adapter)
    return model.requires_grad_(False), sorted(absent)
