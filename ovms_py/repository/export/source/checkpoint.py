"""Reading a PyTorch folder's weights one at a time, and writing a changed copy of it shard by shard."""

import json
import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from ovms_py.model_files.filesystem import link_or_copy
from ovms_py.model_files.text import read_json
from ovms_py.repository.export.architectures.adapter import Config, Weights

_SHARD_BYTES = 2**30
_WEIGHT_FILES = ("*.safetensors", "*.bin", "*.pt", "*.pth", "*.gguf", "*.index.json")


def read(folder: Path) -> Weights:
    """From the files that transformers would choose."""
    for unsharded in ("model.safetensors", "pytorch_model.bin"):
        if (folder / unsharded).exists():
            return read_file(folder / unsharded)
        if weight_map := read_json(folder / f"{unsharded}.index.json").get("weight_map"):
            shards = map(read_file, (folder / file for file in sorted(set(weight_map.values()))))
            return {name: tensor for shard in shards for name, tensor in shard.items()}
    raise FileNotFoundError(f"{folder} has no model.safetensors or pytorch_model.bin, and no index of their shards")


def read_file(path: Path) -> Weights:
    if path.suffix != ".safetensors":
        return {name: tensor.detach for name, tensor in torch.load(path, "cpu", weights_only=True, mmap=True).items()}
    with safe_open(path, "pt") as file:
        return {name: partial(_tensor, path, name) for name in file.keys()}  # noqa: SIM118


def _tensor(path: Path, name: str) -> torch.Tensor:
    with safe_open(path, "pt") as file:
        return file.get_tensor(name)


def write(source: Path, target: Path, config: Config, weights: Weights | None) -> None:
    """Makes `target` a copy of `source` with another config, and other weights unless they are None."""
    shutil.copytree(source, target, ignore=shutil.ignore_patterns(".*", "config.json", *_WEIGHT_FILES))
    (target / "config.json").write_text(json.dumps(config))
    if weights is None:
        for path in (path for pattern in _WEIGHT_FILES for path in source.glob(pattern)):
            link_or_copy(path.resolve(), target / path.name)
        return
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(_shards(weights)):
        file = f"model-{number}.safetensors"
        save_file(shard, target / file, {"format": "pt"})
        weight_map |= dict.fromkeys(shard, file)
        shard.clear()
    (target / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def _shards(weights: Weights) -> Iterator[dict[str, torch.Tensor]]:
    shard, size = {}, 0
    for name, tensor in weights.items():
        # A copy, since safetensors refuses views, and tied weights that share memory.
        shard[name] = tensor().clone(memory_format=torch.contiguous_format)
        size += shard[name].nbytes
        if size >= _SHARD_BYTES:
            yield shard
            shard, size = {}, 0
    if shard:
        yield shard
