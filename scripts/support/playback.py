"""Model folders that play scripted replies through the real engine, for families whose weights are out of reach.

    model = playback.build({"call": '⟦[TOOL_CALLS]⟧get_time⟦[ARGS]⟧{}', "answer": "Noon."}, "devstral")

A conversation whose last message ends in `model.cue("call")` gets that reply. In a reply, ⟦X⟧ is the single token X
and the rest is ordinary tokens, whatever it spells. Of several cues in a prompt, the one listed last wins, so a tool
result that ends in `model.cue("answer")` continues the loop above.
"""

import hashlib
import json
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from scripts.support.tested_models import REPOSITORY, pulled

TAGS: dict[str, dict[str, Any]] = json.loads(Path(__file__).with_name("tags.json").read_text(encoding="utf-8"))
MARKED = re.compile("⟦(.*?)⟧")
TEMPLATE = (
    "{% if tools %}Tools: {{ tools | tojson }}{{ '\\n' }}{% endif %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content or '' }}"
    "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant:\\n' }}{% endif %}"
)


@dataclass(frozen=True)
class Playback:
    folder: Path  # shared between runs: copy it before changing it
    cues: dict[str, str]
    lengths: dict[str, int]  # of each reply in tokens, without the end token

    def cue(self, reply: str) -> str:
        return f"Play{self.cues[reply]}"

    def messages(self, reply: str) -> list[dict[str, str]]:
        return [{"role": "user", "content": self.cue(reply)}]


def build(
    replies: Mapping[str, str],
    *families: str,
    template: str = TEMPLATE,
    after_cue: str | Mapping[str, str] = "\nassistant:\n",
    tokenizer: Path | None = None,
    context: int = 131072,
) -> Playback:
    """A model with the tag tokens that tags.json gives `families`, kept on disk for the next run.

    `after_cue` is what `template` writes after the last message's text: one string, or one for each reply.
    `tokenizer` is a folder that transformers can load; the default is SmolLM2's.
    """
    tokenizer = Path(tokenizer or pulled("small"))
    if isinstance(after_cue, str):
        after_cue = dict.fromkeys(replies, after_cue)
    recipe = (replies, [TAGS[family] for family in families], template, after_cue, context)
    sources = [file.read_bytes() for file in sorted(Path(__file__).parent.glob("playback*.py"))]
    key = (recipe, sources, (tokenizer / "tokenizer.json").read_bytes())
    folder = cached(key, lambda folder: _write(folder, tokenizer, *recipe))
    return Playback(folder, **json.loads((folder / "playback.json").read_text()))


def cached(key: object, write: Callable[[Path], object]) -> Path:
    """A folder that `write` fills the first time that `key` is asked for."""
    folder = REPOSITORY / ".playback" / hashlib.sha256(repr(key).encode()).hexdigest()[:16]
    if not folder.exists():
        folder.parent.mkdir(exist_ok=True)
        staging = Path(tempfile.mkdtemp(dir=folder.parent))
        write(staging)
        with suppress(OSError):  # another run was quicker
            staging.rename(folder)
        shutil.rmtree(staging, ignore_errors=True)
    return folder


def _write(
    folder: Path,
    base: Path,
    replies: Mapping[str, str],
    families: Sequence[Mapping[str, Any]],
    template: str,
    after_cue: Mapping[str, str],
    context: int,
) -> None:
    # These take seconds to import, which a run that finds its models built need not spend.
    import openvino
    from openvino_tokenizers import convert_tokenizer
    from tokenizers import AddedToken, Tokenizer
    from transformers import AutoTokenizer

    from scripts.support import playback_graph

    tokenizer = AutoTokenizer.from_pretrained(base)
    layout = tokenizer.backend_tokenizer.to_str()
    ordinary = Tokenizer.from_str(json.dumps(json.loads(layout) | {"added_tokens": []}))
    for tags in families:
        for kind, special in (("special", True), ("added", False)):
            tokenizer.add_tokens([AddedToken(tag, special=special, normalized=False) for tag in tags[kind]], special)
    if families:
        tokenizer.eos_token = families[0]["eos"]
    tokenizer.chat_template = template

    def spell(reply: str) -> Iterator[int]:
        for index, piece in enumerate(MARKED.split(reply)):
            if index % 2:
                yield tokenizer.backend_tokenizer.token_to_id(piece)
            else:
                yield from ordinary.encode(piece, add_special_tokens=False).ids

    spoken = {name: list(spell(reply)) for name, reply in replies.items()}
    scripts, cues = [], {}
    for (name, ids), (cue, word) in zip(spoken.items(), _rare_words(tokenizer, spoken.values()), strict=False):
        lead = len(tokenizer.encode(word + after_cue[name], add_special_tokens=False)) - 1
        scripts.append(playback_graph.Script(cue, lead, ids))
        cues[name] = word

    def save_tokenizer(folder: Path) -> None:
        tokenizer.save_pretrained(folder)
        graphs = convert_tokenizer(tokenizer, with_detokenizer=True, clean_up_tokenization_spaces=False)
        for name, graph in zip(("tokenizer", "detokenizer"), graphs, strict=True):
            openvino.save_model(graph, folder / f"openvino_{name}.xml")

    # Converting a tokenizer is the slow part, and many models share one.
    converted = cached((layout, families, template, openvino.__version__), save_tokenizer)
    shutil.copytree(converted, folder, dirs_exist_ok=True)
    model = playback_graph.build(len(tokenizer), tokenizer.eos_token_id, scripts)
    openvino.save_model(model, folder / "openvino_model.xml", compress_to_fp16=False)
    ends = {"eos_token_id": tokenizer.eos_token_id}
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "max_position_embeddings": context}
    shape = {"vocab_size": len(tokenizer), "num_hidden_layers": 1, "num_attention_heads": 1, "hidden_size": 32}
    lengths = {name: len(ids) for name, ids in spoken.items()}
    files = {"config": config | shape | ends, "generation_config": ends, "playback": {"cues": cues, "lengths": lengths}}
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def _rare_words(tokenizer: Any, spoken: Iterable[Sequence[int]]) -> Iterator[tuple[int, str]]:
    taken = {token for ids in spoken for token in ids}
    for token in range(tokenizer.vocab_size - 1, 0, -1):
        word = tokenizer.decode([token])
        is_name = re.fullmatch(" [A-Z][a-z]{6,}", word)
        if is_name and token not in taken and tokenizer.encode(word, add_special_tokens=False) == [token]:
            yield token, word
