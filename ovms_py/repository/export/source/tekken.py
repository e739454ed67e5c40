"""Mistral's own tokenizer format, tekken.json, written as the files that everything else reads."""

import json
import re
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors

from ovms_py.errors import SetupError
from ovms_py.model_files.folder import ModelFolder
from ovms_py.model_files.text import read_json

if TYPE_CHECKING:
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer

_THINK_TAGS = ["[THINK]", "[/THINK]"]
_UNNAMED = re.compile(r"<SPECIAL_\d+>")
_MISTRAL_TYPES = ("mistral", "mistral3", "ministral", "ministral3")
_WRONG_PATTERN = r"\p{N}{1,3}"  # part of the one that transformers once put in place of Tekken's


def find(folder: Path) -> Path | None:
    """The folder's tekken.json, or mistral-common's if the folder has only a faulty conversion of that vocabulary."""
    if (folder / "tekken.json").exists():
        return folder / "tekken.json"
    if ModelFolder(folder).config.get("model_type") not in _MISTRAL_TYPES:
        return None
    content = read_json(folder / "tokenizer.json")
    steps = (content.get("pre_tokenizer") or {}).get("pretokenizers", ())
    if not any(_WRONG_PATTERN in step.get("pattern", {}).get("Regex", "") for step in steps):
        return None
    return packaged() if _vocabulary(read(packaged())).items() <= content["model"]["vocab"].items() else None


def packaged() -> Path:
    """Every version has the same ordinary tokens."""
    return Path(str(files("mistral_common") / "data/tekken_240911.json"))


def read(path: Path) -> "Tekkenizer":
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer  # no other model needs the package

    try:
        return Tekkenizer.from_file(path)
    except (AssertionError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise SetupError(
            f"mistral-common cannot read {path.name} ({type(error).__name__}: {str(error)[:200]}). "
            "Fetch the file again or, if the model is new, upgrade mistral-common."
        ) from None


def write(path: Path, source: Path, target: Path) -> None:
    """Writes the tokenizer of the model in `source`, whose tekken.json is `path`, and a template if it has none."""
    tekken = read(path)
    names = [tekken.id_to_piece(token) for token in range(tekken.num_special_tokens)]
    published = read_json(source / "tokenizer.json")
    tokenizer = _renamed(published, names) if published else _built(tekken, names)
    words = pre_tokenizers.Split(Regex(read_json(path)["config"]["pattern"]), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    start = tokenizer.id_to_token(tekken.bos_id)
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[start, "$A"], pair=[start, "$A", start, "$B"], special_tokens=[(start, tekken.bos_id)]
    )
    tokenizer.save(str(target / "tokenizer.json"), pretty=False)

    settings = _settings(source, tekken, tokenizer)
    (target / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))
    if not (settings.get("chat_template") or any(source.glob("chat_template.*"))):
        (target / "chat_template.jinja").write_text(chat_template(tekken), encoding="utf-8")


def chat_template(tekken: "Tekkenizer") -> str:
    """One body serves every version, after a few lines that describe this one."""
    effort = tekken.model_settings_builder and tekken.model_settings_builder.reasoning_effort
    version = int(tekken.version.value.removeprefix("v"))
    # Parsers are chosen by the tags that a template spells, so the body spells only those that all versions share.
    facts = {
        "version": version,
        "arguments_tag": "[ARGS]" if version >= 11 else "",
        "think_tags": _THINK_TAGS if all(map(tekken.is_special, _THINK_TAGS)) else [],
        "efforts": list(effort.values) if effort else [],
        "usual_effort": effort.default if effort else "",
    }
    head = "".join(f"{{% set {name} = {json.dumps(value)} %}}\n" for name, value in facts.items())
    return head + Path(__file__).with_suffix(".jinja").read_text(encoding="utf-8")


def _vocabulary(tekken: "Tekkenizer") -> dict[str, int]:
    """The ordinary tokens in order of rank, spelled as byte-level BPE spells them."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    letters = bytes_to_unicode()
    tokens = range(tekken.num_special_tokens, tekken.n_words)
    return {tekken.id_to_byte_piece(token).decode("latin-1").translate(letters): token for token in tokens}


def _built(tekken: "Tekkenizer", names: list[str]) -> Tokenizer:
    # Tekken joins any two neighbours that make a token, the lowest rank first. So each way to halve one is a merge.
    ordinary = _vocabulary(tekken)
    halves = ((piece[:cut], piece[cut:]) for piece in ordinary for cut in range(1, len(piece)))
    merges = [(left, right) for left, right in halves if left in ordinary and right in ordinary]
    special = {name: token for token, name in enumerate(names)}
    tokenizer = Tokenizer(models.BPE(special | ordinary, merges, ignore_merges=True))
    tokenizer.add_special_tokens([AddedToken(name, normalized=False) for name in names])
    return tokenizer


def _renamed(published: dict[str, Any], names: list[str]) -> Tokenizer:
    """It may have tokens that a fine-tune added. If it was borrowed from an older model, it lacks the newer names."""
    vocabulary = published["model"]["vocab"]
    for entry in published["added_tokens"]:
        token, name = entry["id"], entry["content"]
        if token < len(names) and _UNNAMED.fullmatch(name) and names[token] not in vocabulary:
            vocabulary.pop(name, None)
            vocabulary[names[token]], entry["content"] = token, names[token]
    return Tokenizer.from_str(json.dumps(published))


def _settings(source: Path, tekken: "Tekkenizer", tokenizer: Tokenizer) -> dict[str, Any]:
    """Without the published lists of special tokens: transformers would add their outdated names as new tokens."""
    published = ModelFolder(source).tokenizer_config
    roles = {"bos_token": tekken.bos_id, "eos_token": tekken.eos_id, "pad_token": tekken.pad_id}
    settings: dict[str, Any] = {role: tokenizer.id_to_token(token) for role, token in roles.items()}
    settings |= {key: published[key] for key in (*roles, "chat_template") if published.get(key)}
    declared = published.get("added_tokens_decoder") or {}
    if added := {token: entry for token, entry in declared.items() if tokenizer.id_to_token(int(token)) is None}:
        settings["added_tokens_decoder"] = added
    return settings | {"tokenizer_class": "PreTrainedTokenizerFast"}
