"""Pulls Kokoro from PyTorch weights, laid out as in hexgrad/Kokoro-82M, and has Whisper transcribe what it says.

Not every mirror has that repository. So the weights are taken out of the copy in ONNX's format, and put back into the
model of Kokoro's own package.
"""

import importlib
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import huggingface_hub
import numpy
import torch

from ovms_py.model_files.text import read_json
from ovms_py.packages import installer
from ovms_py.repository.export.conversion import ONNX_GRAPH
from ovms_py.repository.export.speech import kokoro
from scripts.support.command import ScriptError, argument_parser, run
from scripts.support.launcher import MODEL, serve_model
from scripts.support.tested_models import COMMAND, TESTED, pulled

_SENTENCE = "Please turn on the light in the kitchen."
_CONFIG = {
    "n_token": 178,
    "dim_in": 64,
    "max_conv_dim": 512,
    "multispeaker": True,
    "hidden_dim": 512,
    "style_dim": 128,
    "n_layer": 3,
    "n_mels": 80,
    "max_dur": 50,
    "dropout": 0.2,
    "text_encoder_kernel_size": 5,
    "plbert": {
        "hidden_size": 768,
        "num_attention_heads": 12,
        "intermediate_size": 2048,
        "max_position_embeddings": 512,
        "num_hidden_layers": 12,
        "dropout": 0.1,
    },
    "istftnet": {
        "upsample_initial_channel": 512,
        "upsample_kernel_sizes": [20, 12],
        "upsample_rates": [10, 6],
        "resblock_kernel_sizes": [3, 7, 11],
        "resblock_dilation_sizes": [[1, 3, 5]] * 3,
        "gen_istft_n_fft": 20,
        "gen_istft_hop_size": 5,
    },
}


def main(argv: Sequence[str]) -> int:
    parser = argument_parser("check kokoro", __doc__)
    parser.add_argument("--weight-format", default="fp16")
    weight_format = parser.parse_args(argv).weight_format
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        installer.run(installer.command("--target", scratch / "onnx", "--no-deps", "onnx"), scratch, "fetching onnx")
        sys.path += [str(scratch / "onnx"), str(kokoro.code("The check"))]
        save_source(scratch / "Kokoro")
        flags = ["--source_model", scratch / "Kokoro", "--model_repository_path", scratch / "models"]
        if subprocess.run([*COMMAND, "--pull", *map(str, flags), "--weight-format", weight_format]).returncode:
            return 1
        with serve_model(scratch / "models/Kokoro") as server:
            sound = server.openai.audio.speech.create(model=MODEL, voice="af_heart", input=_SENTENCE).content
    with serve_model(pulled("openai/whisper-base")) as server:  # tiny mishears short words
        heard = server.openai.audio.transcriptions.create(model=MODEL, file=("speech.mp3", sound)).text
    print(f"Whisper heard: {heard}")
    return 0 if heard.lower() == _SENTENCE.lower() else 1


def save_source(folder: Path) -> None:
    (folder / "voices").mkdir(parents=True)
    config = _CONFIG | {"vocab": read_json(pulled("speech") / "config.json")["vocab"]}
    (folder / "config.json").write_text(json.dumps(config))
    for voice in pulled("speech").glob("voices/*.bin"):
        torch.save(torch.tensor(numpy.fromfile(voice, "<f4")).view(-1, 1, 256), folder / f"voices/{voice.stem}.pt")
    with mock.patch("torch.load", return_value={}):
        wanted = kokoro.model_class()("Kokoro", config, "no weights").state_dict()
    found = dict(_weights(huggingface_hub.hf_hub_download(TESTED["speech"], ONNX_GRAPH)))
    parts: dict[str, dict[str, Any]] = {}
    for name in wanted:
        part, _, rest = name.partition(".")
        if name in found:
            parts.setdefault(part, {})[f"module.{rest}"] = found[name]
        elif not any(unused in name for unused in (".pooler.", ".norm.")):
            raise ScriptError(f"{ONNX_GRAPH} has no {name}.")
    torch.save(parts, folder / "kokoro-v1_0.pth")


def _weights(file: str) -> Iterator[tuple[str, Any]]:
    """Under PyTorch's names. The export kept those only for the weights that it did not change."""
    onnx = importlib.import_module("onnx")  # only this check installs it

    graph = onnx.load(file).graph
    stored = {each.name: torch.tensor(onnx.numpy_helper.to_array(each)) for each in graph.initializer}
    yield from ((name.partition(".")[2], tensor) for name, tensor in stored.items())
    for node in graph.node:
        module = ".".join(node.name.split("/")[2:-1])
        module = f"predictor.{module}" if module.startswith(("F0", "N", "shared")) else module
        weights = [stored[name] for name in node.input[1:] if name in stored]
        if weights and node.op_type == "MatMul":
            yield f"{module}.weight", weights[0].T.contiguous()
        elif weights and node.op_type.startswith("Conv"):  # its weight_norm was folded in
            module = node.input[2].partition(".")[2].removesuffix(".bias") if node.input[2:] else module
            yield from ((f"{module}.weight_v", weights[0]), (f"{module}.weight_g", torch.norm_except_dim(weights[0])))
        elif node.op_type == "LSTM":
            matrices = (*weights[:2], *weights[2].chunk(2, 1))
            for name, both in zip(("weight_ih", "weight_hh", "bias_ih", "bias_hh"), matrices, strict=True):
                for direction, gates in zip(("", "_reverse"), both, strict=True):
                    inward, outward, forget, cell = gates.chunk(4)
                    yield f"{module}.{name}_l0{direction}", torch.cat([inward, forget, cell, outward])


if __name__ == "__main__":
    run(main)
