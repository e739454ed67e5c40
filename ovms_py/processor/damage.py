"""Repair or refuse a tokenizer whose pre-tokenizer transformers 5 replaced with GPT-2's when it saved it again."""

import hashlib

from tokenizers import Regex, Tokenizer, pre_tokenizers

from ovms_py.errors import SetupError
from ovms_py.model_files.folder import ModelFolder

_SAMPLE_SIZE = 2000
_MAX_SPLIT_SHARE = 0.02  # healthy vocabularies have next to none, and Granite 4's after the damage has a fifth
_GRANITE_4 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# By the fingerprint of a vocabulary: whose it is, and the steps of the pre-tokenizer that was published with it.
_ORIGINALS = {
    "382b386459ef54c9": (
        "Granite 4",
        [
            pre_tokenizers.Split(Regex(_GRANITE_4), "removed", invert=True),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ],
    ),
    "f5f01d320c3a4ae0": (
        "SmolLM2",
        [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)],
    ),
}


def repair(folder: ModelFolder, tokenizer: Tokenizer, *, generates: bool) -> str | None:
    """Mends `tokenizer` in memory and says how, if it is damaged. Raises SetupError if it is beyond repair."""
    step = tokenizer.pre_tokenizer
    if not (isinstance(step, pre_tokenizers.ByteLevel) and step.use_regex):
        return None
    if folder.provenance and folder.provenance.checks:  # the pull compared it with its source's tokenizer
        return None
    # The texts of an embedder or a reranker go through openvino_tokenizer.xml, which this cannot mend.
    if generates and (original := _ORIGINALS.get(_fingerprint(tokenizer))):
        family, steps = original
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
        return f"tokenizer.json was saved without {family}'s pre-tokenizer, which is restored in memory"
    if (share := _split_share(tokenizer)) > _MAX_SPLIT_SHARE:
        raise SetupError(
            f"{folder.path / 'tokenizer.json'} was damaged when the model was converted: it cuts up {share:.0%} of "
            "its own tokens, so the model would read texts unlike any that it was trained on.\n"
            "Convert the original PyTorch model again, with --pull --source_model and --overwrite_models"
            + (", or copy its tokenizer.json over this one." if generates else ".")
        )
    return None


def _fingerprint(tokenizer: Tokenizer) -> str:
    """Of the ordinary tokens, since the models of a family differ in their added ones."""
    size, added = tokenizer.get_vocab_size(with_added_tokens=False), tokenizer.get_added_tokens_decoder()
    ordinary = (tokenizer.id_to_token(token) or "" for token in range(size) if token not in added)
    return hashlib.sha256("\n".join(ordinary).encode()).hexdigest()[:16]


def _split_share(tokenizer: Tokenizer) -> float:
    """The share of its tokens that its pre-tokenizer splits. The one that it was trained with splits none."""
    size, added = tokenizer.get_vocab_size(with_added_tokens=False), tokenizer.get_added_tokens_decoder()
    texts = [tokenizer.decode([token]) for token in range(0, size, size // _SAMPLE_SIZE + 1) if token not in added]
    split = [text for text in texts if "\ufffd" not in text and len(tokenizer.pre_tokenizer.pre_tokenize_str(text)) > 1]
    return len(split) / max(len(texts), 1)
