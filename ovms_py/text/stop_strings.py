"""Cut text at a stop string, without ever letting a part of one through."""

from collections.abc import Sequence


class StopStrings:
    def __init__(self, stops: Sequence[str], *, include: bool) -> None:
        self.found: str | None = None
        self._stops = [stop for stop in stops if stop]
        self._include = include
        self._held = ""

    def feed(self, text: str) -> str:
        """The text that is now safe to send."""
        text, self._held = self._held + text, ""
        # The first to be complete wins, as it would if the text came a character at a time.
        if matches := [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]:
            end, start, self.found = min(matches)
            return text[: end if self._include else start]
        safe = min((_start_of_unfinished(stop, text) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        text, self._held = self._held, ""
        return text


def _start_of_unfinished(stop: str, text: str) -> int:
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
