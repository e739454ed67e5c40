"""Tokenizer folders with Mistral's real vocabularies, which the mistral-common package ships."""

import base64
import json
import shutil
from importlib.metadata import distribution
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors

from scripts.support.playback import cached

DATA = Path(distribution("mistral-common").locate_file("mistral_common/data"))
TEKKEN = DATA / "tekken_240911.json"
SENTENCEPIECE = DATA / "mistral_instruct_tokenizer_241114.model.v7"
RESERVED = 1000  # Tekken's first ids are for special tokens

_FIRST_NAMES = "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS]"
_NAMES = dict(enumerate([*_FIRST_NAMES.split(), "[TOOL_CALLS]"]))


def tekken(*, with_args=True):
    """The release in the package is older than [ARGS]. Later ones gave that name to a reserved id."""
    names = _NAMES | ({32: "[ARGS]", 33: "[CALL_ID]"} if with_args else {})
    return _kept(f"tekken-{with_args}", lambda folder: _write_tekken(folder, names))


def sentencepiece():
    return _kept("sentencepiece", _write_sentencepiece)


def tekken_ranks():
    """The pattern that cuts text into words, and each token's bytes with its rank."""
    content = json.loads(TEKKEN.read_text(encoding="utf-8"))
    used = content["vocab"][: content["config"]["default_vocab_size"] - RESERVED]
    return content["config"]["pattern"], {base64.b64decode(entry["token_bytes"]): entry["rank"] for entry in used}


def _kept(name, write):
    return cached((name, Path(__file__).read_bytes()), write)


def _write_tekken(folder, names):
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    pattern, ranks = tekken_ranks()
    letters = bytes_to_unicode()
    shown = {piece: "".join(map(letters.get, piece)) for piece in ranks}
    special = [names.get(token, f"<SPECIAL_{token}>") for token in range(RESERVED)]
    ids = {text: token for token, text in enumerate([*special, *shown.values()])}
    halves = ((piece[:cut], piece[cut:]) for piece in ranks for cut in range(1, len(piece)))
    merges = [(shown[left], shown[right]) for left, right in halves if left in ranks and right in ranks]
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=True))
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), to_bytes])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([AddedToken(text, normalized=False) for text in special])
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def _write_sentencepiece(folder):
    import openvino
    from openvino_tokenizers import convert_tokenizer
    from transformers import LlamaTokenizer

    shutil.copy(SENTENCEPIECE, folder / "tokenizer.model")
    tokenizer = LlamaTokenizer.from_pretrained(folder, add_bos_token=True)
    tokenizer.save_pretrained(folder)
    (folder / "tokenizer.model").unlink()
    graphs = convert_tokenizer(tokenizer, with_detokenizer=True)
    for name, graph in zip(("tokenizer", "detokenizer"), graphs, strict=True):
        openvino.save_model(graph, folder / f"openvino_{name}.xml")
