"""The item of a call, from when it is added until it is done."""

import json
import re

from io_processing.vocabulary import well_formed
from ovms_py.api.http.wire import Json, new_id

_BODY = r'(?:[^"\\]|\\.)*+'  # of a JSON string
_FIRST_STRING = re.compile(rf'\{{?"{_BODY}": "')
_STRING_SO_FAR = re.compile(_BODY)


class OpenCall:
    id_prefix, field, event = "fc_", "arguments", "function_call_arguments"

    def __init__(self, item: Json, output_index: int) -> None:
        self._item = item | {"id": new_id(self.id_prefix)}
        self.place = {"item_id": self._item["id"], "output_index": output_index}
        self.texts: list[str] = []

    def opening(self) -> Json:
        return self.finished("") | {"status": "in_progress"}

    def finished(self, text: str) -> Json:
        return self._item | {self.field: text, "status": "completed"}

    def text_in(self, piece: str) -> str:
        """What a piece of the call's JSON arguments adds to the item."""
        return piece

    def rest_of(self, text: str) -> str:
        sent = "".join(self.texts)
        return text.removeprefix(sent) if text.startswith(sent) else ""


class OpenCustomCall(OpenCall):
    """Its input is the text of the string that the arguments begin with. No piece ends inside a key or an escape."""

    id_prefix, field, event = "ctc_", "input", "custom_tool_call_input"
    _has_begun = _is_in_string = False

    def opening(self) -> Json:
        return self.finished("")

    def finished(self, text: str) -> Json:
        return self._item | {self.field: text}

    def text_in(self, piece: str) -> str:
        if not self._has_begun and piece != "{":
            opening = _FIRST_STRING.match(piece)
            self._has_begun, self._is_in_string, piece = True, bool(opening), piece[opening.end() if opening else 0 :]
        if not (self._is_in_string and (body := _STRING_SO_FAR.match(piece))):
            return ""
        self._is_in_string = body.end() == len(piece)
        return well_formed(json.loads(f'"{body[0]}"'))


def open_call(item: Json, output_index: int) -> OpenCall | None:
    """None for a kind of call that can only be sent whole."""
    kind = {"function_call": OpenCall, "custom_tool_call": OpenCustomCall}.get(item["type"])
    return kind(item, output_index) if kind else None
