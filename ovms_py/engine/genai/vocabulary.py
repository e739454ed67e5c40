"""A tokenizer for the engine, made of a vocabulary alone, for an export that lacks OpenVINO's.

OpenVINO's converter needs transformers, and the engine needs little. Prompts reach it as ids, which the server takes
from tokenizer.json. It reads each token's bytes, for grammars, and it encodes only the texts of the checks at load,
for which the longest match will do.
"""

from collections.abc import Mapping, Sequence

import numpy
import openvino
import openvino.opset15 as op
from openvino_tokenizers.constants import UTF8ReplaceMode
from openvino_tokenizers.tokenizer_pipeline import (
    FuseStep,
    TokenizerPipeline,
    TrieTokenizerStep,
    UTF8ValidateStep,
    VocabDecoderStep,
)

from ovms_py.model_files.folder import ModelFolder
from ovms_py.model_files.layout import DETOKENIZER_GRAPH, TOKENIZER_GRAPH
from ovms_py.model_files.preprocessing.tokenizer_json import load_tokenizer_json, named_tokens, token_pieces

_NAMED = ("bos_token", "eos_token", "pad_token")


def graphs_of(folder: ModelFolder) -> dict[str, openvino.Model]:
    """From its tokenizer.json. Raises SetupError."""
    tokenizer = load_tokenizer_json(folder.path, folder.tokenizer_config)
    named = {name: tokenizer.token_to_id(text) for name, text in named_tokens(folder.tokenizer_config)}
    return graphs(
        token_pieces(tokenizer), {f"{name}_id": named[name] for name in _NAMED if named.get(name) is not None}
    )


def graphs(pieces: Sequence[bytes], special_ids: Mapping[str, int]) -> dict[str, openvino.Model]:
    """By file name. `special_ids` holds `eos_token_id` and its like."""
    made = {TOKENIZER_GRAPH: _encoder(pieces), DETOKENIZER_GRAPH: _decoder(pieces)}
    for graph in made.values():
        for name, token in special_ids.items():
            graph.set_rt_info(token, name)
    return made


def _encoder(pieces: Sequence[bytes]) -> openvino.Model:
    """Of one text at a time."""
    # The trie would never get past a byte that has no token.
    table = {bytes([byte]): 0 for byte in range(256)} | {piece: token for token, piece in enumerate(pieces) if piece}
    trie = TrieTokenizerStep([""], [0])
    trie.vocab, trie.indices = list(table), list(table.values())  # its constructor allows one piece for each id
    text = op.parameter([-1], openvino.Type.string)
    *_, tokens = trie.get_ov_subgraph(TokenizerPipeline.add_ragged_dimension(op.string_tensor_unpack(text).outputs()))
    ids = op.convert(op.unsqueeze(tokens, 0), "i64")
    mask = op.broadcast(numpy.int64(1), op.shape_of(ids))
    ids.output(0).set_names({"input_ids"})
    mask.output(0).set_names({"attention_mask"})
    return openvino.Model([ids, mask], [text])


def _decoder(pieces: Sequence[bytes]) -> openvino.Model:
    ids = op.parameter([-1, -1], numpy.int64)
    pipeline = TokenizerPipeline()
    decode = VocabDecoderStep(list(pieces), [len(pieces)])  # with no token to skip, GenAI cannot compile it
    pipeline.add_steps([decode, FuseStep(), UTF8ValidateStep(UTF8ReplaceMode.REPLACE)])
    return openvino.Model(pipeline.create_decoding_pipeline(op.convert(ids, "i32").outputs()), [ids])
