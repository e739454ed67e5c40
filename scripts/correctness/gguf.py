"""Check the conversion of GGUF files.

    scripts/check gguf perplexity TEXT_FILE GGUF_FILE ...
    scripts/check gguf record LLAMA_SERVER

`perplexity` serves each file with the default settings, and then the same values as the `gguf` package reads them,
computed in float32. The two perplexities of the text must be within 1%.

`record` has llama.cpp compute each miniature, and stores the results that the tests compare with.
"""

import json
import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import gguf

from scripts.support import gguf_miniatures
from scripts.support.command import argument_parser, run
from scripts.support.launcher import MODEL, serve, serve_model
from scripts.support.tested_models import EXACT

_TOLERANCE = 0.01


def main(argv: Sequence[str]) -> int:
    parser = argument_parser("check gguf", __doc__)
    parser.add_argument("action", choices=("perplexity", "record"))
    parser.add_argument("paths", type=Path, nargs="+")
    given = parser.parse_args(argv)
    first, *files = given.paths
    if given.action == "record":
        _record(first)
        return 0
    return sum(not _is_close(file, first.read_text(encoding="utf-8")) for file in files)


def _is_close(file: Path, text: str) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        ours = _perplexity(file, text, "--cache_dir", scratch)
        wide = _widened(file, Path(scratch, "wide.gguf"))
        exact = _perplexity(wide, text, "--cache_dir", scratch, "--plugin_config", json.dumps(EXACT))
    print(f"{file.name}: {ours:.2f}, and {exact:.2f} read exactly ({ours / exact - 1:+.2%})", flush=True)
    return abs(ours / exact - 1) <= _TOLERANCE


def _perplexity(file: Path, text: str, *flags: object) -> float:
    with serve_model(file, "--target_device", "CPU", *flags) as server:
        body = {"model": MODEL, "prompt": text, "echo": True, "logprobs": 0, "max_tokens": 1}
        reply = server.http.post("/v1/completions", json=body).raise_for_status().json()
    return math.exp(-fmean(reply["choices"][0]["logprobs"]["token_logprobs"][1 : reply["usage"]["prompt_tokens"]]))


def _widened(file: Path, target: Path) -> Path:
    source = gguf.GGUFReader(file)
    out = gguf.GGUFWriter(target, source.fields["general.architecture"].contents())
    for field in source.fields.values():
        if not field.name.startswith("GGUF.") and field.name != "general.architecture":
            out.add_key_value(field.name, field.contents(), field.types[0], *field.types[1:2])
    for tensor in source.tensors:
        out.add_tensor(tensor.name, gguf.dequantize(tensor.data, tensor.tensor_type))
    gguf_miniatures.finish(out)
    return target


def _record(program: Path) -> None:
    lines = []
    flags = ["--host", "127.0.0.1", "--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]
    flags += ["--parallel", "1", "--ctx-size", "512", "--threads", "1"]
    for name, case in gguf_miniatures.CASES.items():
        with tempfile.TemporaryDirectory() as scratch:
            file = gguf_miniatures.write(name, Path(scratch, "model.gguf"))
            with serve("--model", file, *flags, command=[program], port_flag="--port", ready="/health") as server:
                best = []
                for prompt in gguf_miniatures.PROMPTS:
                    # Half a character would be held back, so a grammar chooses the token. The list is from before that.
                    body = {
                        "prompt": prompt,
                        "n_predict": 1,
                        "n_probs": 1,
                        "grammar": 'root ::= "aa"',
                        "cache_prompt": False,
                    }
                    reply = server.http.post("/completion", json=body).raise_for_status().json()
                    best.append(round(reply["completion_probabilities"][0]["top_logprobs"][0]["logprob"], 4))
        print(name, best, flush=True)
        lines.append(json.dumps(case | {"logprobs": best}) + "\n")
    gguf_miniatures.FILE.write_text("".join(lines), encoding="utf-8")


if __name__ == "__main__":
    run(main)
