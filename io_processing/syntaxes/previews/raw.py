"""Previews a value that is raw text between tags, as in the XML syntaxes."""

import re

from io_processing.syntaxes.parameter_types import ParameterTypes
from io_processing.syntaxes.previews.preview import Preview

_MAY_BE_MARKUP = re.compile(r"\n?(?:<(?:/[\w-]*+(?:>\s*+)?)?)?\Z")  # the margin, and an end tag that is misspelled
_LONGEST_DOUBT = 256  # characters; past it, the value waits for its end, which keeps the work linear


class RawValue:
    """Shows the text once the schema makes it a string, but for an ending that may yet turn out to be markup."""

    def __init__(self, preview: Preview, types: ParameterTypes, key: str) -> None:
        self.margin = ""  # layout that the text may begin with
        self._preview, self._types, self._key = preview, types, key
        self._held = ""
        self._is_string = False
        preview.key(key)

    def extend(self, text: str) -> None:
        if len(self._held) > _LONGEST_DOUBT or not text:
            return
        self._held, self.margin = self._held + text.removeprefix(self.margin), ""
        doubt = _MAY_BE_MARKUP.search(self._held)
        certain = self._held[: doubt.start()] if doubt else self._held
        self._is_string = self._is_string or self._types.stays_text(self._key, certain)
        if self._is_string:
            self._held = self._held.removeprefix(certain)
            self._preview.text(certain)
