import re
from pathlib import Path

from tests.io_processing.output.replies import Model

PAGE = Path(__file__).parents[3] / "docs" / "parser.md"
USE, NEW_FORMAT = re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)


def test_the_library_example_holds():
    names = {}
    exec(USE, names)
    assert names["parser"].counts.parsed == 1


def test_the_example_format_reads_a_reply(monkeypatch):
    names = {}
    exec(NEW_FORMAT, names)
    monkeypatch.setattr("io_processing.formats.FAMILIES", {"acme": names["TOOLS"]})
    monkeypatch.setattr("io_processing.formats.REASONING_FORMATS", {"acme": names["REASONING"]})
    model = Model("acme", "acme", tags={"special": ["</s>", "<calls>"], "added": [], "eos": "</s>"})
    reply = model.reply('<ponder>Hm.</ponder>⟦<calls>⟧[{"name": "f", "arguments": {}}]</calls>')
    assert (reply.reasoning, reply.content, reply.calls) == ("Hm.", "", [("f", "{}")])
