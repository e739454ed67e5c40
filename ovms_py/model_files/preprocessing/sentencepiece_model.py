"""A SentencePiece file as a tokenizer of the `tokenizers` library, for an export that has no tokenizer.json.

InternLM2, and so most of InternVL2, is published thus. OpenVINO's tokenizer then wraps the same file, and does not
tell its vocabulary, which parsers and grammars need.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors

from ovms_py.errors import SetupError
from ovms_py.model_files.layout import DETOKENIZER_GRAPH

FILE = "tokenizer.model"


def is_only_source(folder: Path) -> bool:
    """Whether no other file of the folder has the vocabulary."""
    if (folder / "tokenizer.json").exists() or not all((folder / name).is_file() for name in (FILE, DETOKENIZER_GRAPH)):
        return False
    return b'type="Sentencepiece' in (folder / DETOKENIZER_GRAPH).read_bytes()


def load(folder: Path, settings: Mapping[str, Any], declared: Mapping[int, AddedToken]) -> Tokenizer:
    """`declared` are the added tokens of tokenizer_config.json, which may take the place of unused pieces."""
    model = _read(folder / FILE, is_legacy=settings.get("legacy") is not False)
    kinds, adds_space = model.SentencePiece, model.normalizer_spec.add_dummy_prefix
    own = {token: piece for token, piece in enumerate(model.pieces) if token not in declared}
    ids = {piece.piece: token for token, piece in own.items()}
    merges = scored_merges(((piece.piece, piece.score) for piece in own.values() if piece.type == kinds.NORMAL), ids)
    ids |= {entry.content: token for token, entry in declared.items() if token < len(model.pieces)}
    tokenizer = Tokenizer(models.BPE(ids, merges, byte_fallback=True, unk_token=model.trainer_spec.unk_piece))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁")] * adds_space + [normalizers.Replace(" ", "▁")]
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=int(adds_space))])
    tokenizer.add_tokens([AddedToken(piece.piece) for piece in own.values() if piece.type == kinds.USER_DEFINED])
    tokenizer.add_tokens(list(declared.values()))
    if settings.get("add_bos_token", True) and model.trainer_spec.bos_id >= 0:
        start = [("start", model.trainer_spec.bos_id)]
        tokenizer.post_processor = processors.TemplateProcessing(single="start $A", special_tokens=start)
    return tokenizer


def scored_merges(pieces: Iterable[tuple[str, float]], ids: Mapping[str, int]) -> list[tuple[str, str]]:
    """SentencePiece keeps no merges: it joins whichever two neighbours make the piece with the best score."""
    return [
        (text[:cut], text[cut:])
        for text, _ in sorted(pieces, key=lambda piece: -piece[1])
        for cut in range(1, len(text))
        if text[:cut] in ids and text[cut:] in ids
    ]


def _read(path: Path, *, is_legacy: bool) -> Any:
    """Refuses a file whose tokens `load` would not reproduce."""
    from google.protobuf.message import DecodeError
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    try:
        model = ModelProto.FromString(path.read_bytes())
    except (OSError, DecodeError) as error:
        raise SetupError(f"{path} cannot be read ({error}). Copy it from the original model again.") from None
    spaces, has_symbols = model.normalizer_spec, any(piece.type == piece.USER_DEFINED for piece in model.pieces)
    changes_text = spaces.precompiled_charsmap or spaces.remove_extra_whitespaces
    # A space would go after each symbol and each added token, where these put none.
    misplaces_spaces = spaces.add_dummy_prefix and (has_symbols or not is_legacy)
    if model.trainer_spec.model_type != model.trainer_spec.BPE or changes_text or misplaces_spaces:
        raise SetupError(
            f"{path} is of a kind that cannot be read: copy tokenizer.json from the original model into the folder"
        )
    return model
