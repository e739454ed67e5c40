"""The plug-in that the release's parser.md shows."""

from io_processing.formats import Family, ReasoningFormat, ThinkTags
from io_processing.syntaxes import JsonEnvelope

TOOLS = Family("acme", JsonEnvelope(start="<calls>", end="</calls>", array=True, separator=", "), tokens=("<calls>",))
REASONING = ReasoningFormat("acme", ThinkTags("<ponder>", "</ponder>"))
