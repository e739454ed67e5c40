"""The token ids that an embedder or a reranker reads, as its own tokenizer would frame and cut them."""

import json
import re
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from tokenizers import Tokenizer, models

from ovms_py.engine.protocol import BATCH, Embed, Rerank
from ovms_py.errors import InvalidRequest, SetupError, invalid
from ovms_py.model_files.folder import ModelFolder
from ovms_py.model_files.layout import tokenizer_graph
from ovms_py.model_files.text import read_json
from ovms_py.processor import Processor
from ovms_py.processor.openvino_tokenizer import TokenizerXml
from ovms_py.settings import ModelSettings

# Each special token's id and token type. A negative id stands for a text.
_Template = Sequence[tuple[int, int]]

# Their positions count on from the id of their padding token.
_OFFSET_POSITIONS = ("roberta", "xlm-roberta", "xlm-roberta-xl", "camembert", "mpnet", "data2vec-text", "longformer")
# Up to 8,000 characters. If the text goes on, they end with a word, where no tokenizer would merge across the cut.
_PIECE = re.compile(r".{1,8000}\Z|.{1,8000}(?<=\S)(?= \S)|.{1,8000}", re.DOTALL)
_PROMPT_END = 100  # characters


class _Inputs:
    _remedy = "Shorten it."

    def __init__(self, processor: Processor) -> None:
        self._processor, self._config = processor, processor.folder.config
        self._context = min(filter(None, (processor.context_length, _positions(self._config))), default=None)
        self.fixed_length: int | None = None  # of every text, on an NPU

    @property
    def _limit(self) -> int | None:
        return min(filter(None, (self.fixed_length, self._context)), default=None)

    def _whole(self, text: str, beside: int, label: str) -> list[int]:
        """Refuses a text that does not fit the context with `beside` more tokens."""
        if self._processor.is_huge(text):
            size = f"has {len(text)} characters"
        elif beside + len(ids := self._processor.encode(text)) > (self._limit or float("inf")):
            size = f"takes {beside + len(ids)} tokens"
        else:
            return ids
        cause = "" if self._limit == self._context else " on an NPU, unless --max_context raises it"
        raise InvalidRequest(
            f"{label} {size}, but this model's maximum context length is {self._limit}{cause}. {self._remedy}",
            param=label.partition("[")[0],
            code="context_length_exceeded",
        )


class EmbedderInputs(_Inputs):
    def __init__(self, settings: ModelSettings, processor: Processor) -> None:
        super().__init__(processor)
        if not settings.truncate:
            self._remedy = "Shorten it, or serve the model with --truncate true."
        self._modules = modules = processor.folder.sentence_modules
        self._template = _single_template(processor)
        self._trained_length = None if settings.max_context else modules.max_seq_length
        self._keeps_end = processor.folder.tokenizer_config.get("truncation_side") == "left"
        self._unpooled = 0
        if modules.prompt and modules.pooling and not modules.pooling.include_prompt:
            ids, _ = _fill(self._template, processor.encode(modules.prepared("")))
            self._unpooled = len(ids) - (self._template[-1][0] >= 0)  # the closing token is pooled with the text

    def tasks(self, texts: Sequence[str], *, truncate: bool) -> list[Embed]:
        prepared = map(self._modules.prepared, texts)
        rows = [self._ids(text, f"input[{index}]", truncate) for index, text in enumerate(prepared)]
        return [Embed(rows[at : at + BATCH], self._unpooled) for at in range(0, len(rows), BATCH)]

    def _ids(self, text: str, label: str, truncate: bool) -> Sequence[int]:
        special = len(self._template) - 1
        ids = self._enough_of(text) if truncate else self._whole(text, special, label)
        if length := min(filter(None, (self._limit, self._trained_length)), default=None):
            room = max(length - special, 0)
            ids = ids[max(len(ids) - room, 0) :] if self._keeps_end else ids[:room]
        if not (row := _fill(self._template, ids)[0]):
            raise invalid("input", f"{label} has no tokens, so this model has no vector for it")
        return row

    def _enough_of(self, text: str) -> list[int]:
        """Encoding takes some hundred times a text's size in memory, so most of a huge one is dropped first."""
        if self._limit and self._processor.is_huge(text):
            for size in (self._limit << doublings for doublings in range(3, len(text).bit_length())):
                ids = self._processor.encode(text[-size:] if self._keeps_end else text[:size])
                if size >= len(text) or len(ids) > self._limit + 100:  # past the tokens of a word that was cut
                    return ids
        return self._processor.encode(text)


class RerankerInputs(_Inputs):
    """As in OVMS, the query gets at most half of the context, and a document is split to fit the rest."""

    def __init__(self, settings: ModelSettings, processor: Processor) -> None:
        super().__init__(processor)
        self._max_chunks = settings.max_allowed_chunks
        # A language model reads one prompt, which the client writes around the query and the document.
        self._joins = self._config.get("architectures") == ["Qwen3ForCausalLM"]
        self._template = _single_template(processor) if self._joins else _pair_template(processor.folder)
        self._special = sum(token >= 0 for token, _ in self._template)

    def tasks(
        self, query: str, documents: Sequence[str], most_tokens: int | None = None, most_chunks: int | None = None
    ) -> tuple[list[Rerank], list[int]]:
        """Also gives, for each row of the tasks, the index of its document."""
        asked = list(islice(self._tokens(query), self._limit and self._limit // 2))
        rows, owners = [], []
        for index, document in enumerate(documents):
            parts: Iterable[Sequence[Sequence[int]]]
            if self._joins:  # a part of such a prompt would mean nothing
                parts = [[self._whole(query + document, self._special, f"documents[{index}]")]]
            else:
                chunks = islice(self._chunks(document, len(asked), most_tokens), most_chunks)
                parts = ((asked, chunk) for chunk in chunks)
            for texts in parts:
                rows.append(_fill(self._template, *texts))
                owners.append(index)
                if not rows[-1][0]:
                    raise invalid("documents", f"neither the query nor documents[{index}] has any tokens to score")
                if len(rows) > self._max_chunks:
                    raise invalid(
                        "documents",
                        f"they make more than {self._max_chunks} chunks. Send fewer or shorter ones, "
                        "or serve the model with a higher --max_allowed_chunks",
                    )
        return [Rerank(*zip(*rows[at : at + BATCH], strict=True)) for at in range(0, len(rows), BATCH)], owners

    def _chunks(self, document: str, beside: int, most_tokens: int | None) -> Iterator[list[int]]:
        """At least one, even of an empty document."""
        ending = "" if self._special else self._end_of_prompt(document)
        end = self._processor.encode(ending) if ending else []
        room = self._limit and self._limit - self._special - beside - len(end)
        if room is not None and room < 1:
            raise invalid("query", f"it leaves no room for a document in a context of {self._limit} tokens")
        tokens = islice(self._tokens(document.removesuffix(ending)), most_tokens)
        yield [*islice(tokens, room), *end]
        while chunk := list(islice(tokens, room)):
            yield chunk + end

    def _end_of_prompt(self, document: str) -> str:
        """For a decoder, the client closes a document with the control tokens of a prompt. Each chunk needs them."""
        return "".join(self._processor.vocabulary.split(document[-_PROMPT_END:])[1:])

    def _tokens(self, text: str) -> Iterator[int]:
        """Encoding takes some hundred times a text's size in memory, so a long one is read in pieces, as needed."""
        return (token for piece in _PIECE.finditer(text) for token in self._processor.encode(piece[0]))


def _fill(template: _Template, *texts: Sequence[int]) -> tuple[Sequence[int], Sequence[int]]:
    """The ids and the token types. As lists, those of a large request would take ten times the memory."""
    ids, types, remaining = array("i"), array("b"), iter(texts)
    for token, token_type in template:
        part = next(remaining) if token < 0 else [token]
        ids.extend(part)
        types.extend([token_type] * len(part))
    return ids, types


def _single_template(processor: Processor) -> _Template:
    bare, framed = processor.encode("a"), processor.encode("a", add_special_tokens=True)
    start = next(at for at in range(len(framed) + 1) if framed[at : at + len(bare)] == bare)
    return [(token, 0) for token in (*framed[:start], -1, *framed[start + len(bare) :])]


def _pair_template(folder: ModelFolder) -> _Template:
    """OVMS's export script makes an OpenVINO tokenizer that adds no special tokens, but that still records them."""
    if (path := folder.path / "tokenizer.json").exists():
        probe = json.loads(Tokenizer(models.WordLevel({"a": 0}, "a")).to_str())
        probe["post_processor"] = read_json(path).get("post_processor")
        pair = Tokenizer.from_str(json.dumps(probe)).encode("a", "a")
        tokens = zip(pair.ids, pair.special_tokens_mask, pair.type_ids, strict=True)
        return [(token if is_special else -1, token_type) for token, is_special, token_type in tokens]
    note = TokenizerXml(tokenizer_graph(folder.path)).note("processed_post_processor_template")
    if pair := json.loads(note or "{}").get("pair"):
        return list(zip(pair["ids"], pair["type_ids"], strict=True))
    start, end = folder.config.get("bos_token_id"), folder.config.get("eos_token_id")
    if "roberta" in str(folder.config.get("model_type")) and type(start) is int and type(end) is int:
        return [(token, 0) for token in (start, -1, end, end, -1, end)]  # older tokenizers record nothing
    raise SetupError(
        f"The tokenizer in {folder.path} does not say how a query and a document are joined. "
        "Copy tokenizer.json from the original model into the folder."
    )


def _positions(config: Mapping[str, Any]) -> int | None:
    """The tokenizer's config usually tells this too, but OVMS's export script overwrites it with 16000."""
    rows, pad = config.get("max_position_embeddings"), config.get("pad_token_id", 1)
    is_offset = config.get("model_type") in _OFFSET_POSITIONS and type(rows) is int and type(pad) is int
    return config["max_position_embeddings"] - pad - 1 if is_offset else None
