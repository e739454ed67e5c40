"""Parse a 100 kB and a 1 MB argument in each syntax, and compare their CPU times. Linear work gives a ratio of 10."""

import json
import re
import time
from collections.abc import Sequence
from statistics import fmean

from io_processing import OutputFormat, OutputParser, Tool, ToolCall, Vocabulary
from scripts.support.command import ScriptError, argument_parser, run

TOKEN_BYTES = 4
SMALL, LARGE = 100_000, 1_000_000
LINE = 'if rows[i] < limit: print({"key": (i, "välue")})\n'
TOOLS = [Tool("save", parameters={"type": "object", "properties": {"text": {"type": "string"}}})]

# ⟦X⟧ is the single token X. QUOTED and RAW stand for the argument, with and without quotes and escapes.
CALLS = {
    "hermes3": '⟦<tool_call>⟧{"name": "save", "arguments": {"text": QUOTED}}⟦</tool_call>⟧',
    "devstral": '⟦[TOOL_CALLS]⟧save⟦[ARGS]⟧{"text": QUOTED}',
    "qwen3coder": "⟦<tool_call>⟧<function=save><parameter=text>\nRAW\n</parameter></function>⟦</tool_call>⟧",
    "pythonic": "[save(text=QUOTED)]",
    "gemma4": '⟦<|tool_call>⟧call:save{text:⟦<|"|>⟧RAW⟦<|"|>⟧}⟦<tool_call|>⟧',
    "gptoss": '⟦<|start|>⟧assistant⟦<|channel|>⟧commentary to=functions.save⟦<|message|>⟧{"text": QUOTED}⟦<|end|>⟧',
}


def tokenize(reply: str) -> tuple[Vocabulary, list[int]]:
    """A vocabulary made for this one reply, and the reply's ids."""
    parts = [part.encode() for part in re.split("⟦(.*?)⟧", reply)]
    tokens: list[bytes] = []
    for index, part in enumerate(parts):
        tokens += [part] if index % 2 else [part[at : at + TOKEN_BYTES] for at in range(0, len(part), TOKEN_BYTES)]
    ids = {piece: token for token, piece in enumerate(dict.fromkeys(tokens))}
    vocabulary = Vocabulary(list(ids), lambda _: [], special=[ids[tag] for tag in parts[1::2]])
    return vocabulary, [ids[piece] for piece in tokens]


def measure(family: str, size: int) -> tuple[float, int]:
    """CPU seconds and tokens for one call, fed a token at a time."""
    text = LINE * (size // len(LINE.encode()))
    reply = CALLS[family].replace("QUOTED", json.dumps(text, ensure_ascii=False)).replace("RAW", text)
    vocabulary, ids = tokenize(reply)
    parser = OutputParser(OutputFormat(vocabulary, family, None), [], TOOLS)
    start = time.process_time()
    events = [event for token in ids for event in parser.feed([token])] + parser.finish(cut=False)
    seconds = time.process_time() - start
    if [json.loads(event.arguments) for event in events if isinstance(event, ToolCall)] != [{"text": text}]:
        raise ScriptError(f"{family} did not read the call back")
    return seconds, len(ids)


def main(argv: Sequence[str]) -> int:
    argument_parser("benchmark parser", __doc__).parse_args(argv)
    print("| Family | 100 kB | 1 MB | Ratio | Per token |\n|---|---|---|---|---|")
    for family in CALLS:
        # Ten small runs last as long as the large one and surround it, so other load weighs on both alike.
        runs = [measure(family, size) for size in [SMALL] * 5 + [LARGE] + [SMALL] * 5]
        large, tokens = runs.pop(5)
        small = fmean(seconds for seconds, _ in runs)
        print(f"| `{family}` | {small:.2f} s | {large:.2f} s | {large / small:.1f} | {large / tokens * 1e6:.1f} µs |")
    return 0


if __name__ == "__main__":
    run(main)
