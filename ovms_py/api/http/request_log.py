"""One line in the log for each request. It holds neither the request's text nor its key.

An error's message may quote that text, so only its code and its field are logged.
"""

import ipaddress
import logging
import re
import time
from collections.abc import Container, Iterator
from dataclasses import dataclass
from http import HTTPMethod, HTTPStatus

from fastapi import FastAPI
from starlette.types import Message, Receive, Scope, Send

from ovms_py.serving.metrics import RequestRecord, start_record

logger = logging.getLogger(__name__)

_MODEL_NAME = re.compile(r"[\w./:@+-]{1,100}", re.ASCII)
_FIELD = re.compile(r"\w+(\[\d+\])?", re.ASCII)  # what follows it can be a key that the client chose
_CLIENT_LEFT = 499


@dataclass(frozen=True)
class LoggedPaths:
    """What the application tells the log of its paths."""

    words: Container[str]  # of its routes. Any other word in a path may be a secret
    probes: re.Pattern[str]  # logged only at DEBUG
    polls: re.Pattern[str]  # likewise, unless they fail


@dataclass
class _Outcome:
    status: int | None = None
    is_whole: bool = False
    has_client_left: bool = False
    has_crashed: bool = False


class RequestLog:
    """It goes around the whole application, so that it sees the guards' refusals and the answer to a crash."""

    def __init__(self, app: FastAPI, key: str | None) -> None:
        self._app, self._key = app, key
        self._paths: LoggedPaths = app.state.logged_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        record, outcome, started = start_record(), _Outcome(), time.perf_counter()

        async def watch_receive() -> Message:
            message = await receive()
            outcome.has_client_left |= message["type"] == "http.disconnect" and not outcome.is_whole
            return message

        async def watch_send(message: Message) -> None:
            outcome.status = message.get("status", outcome.status)
            outcome.is_whole = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        try:
            await self._app(scope, watch_receive, watch_send)
        except Exception:
            outcome.has_crashed = True
            raise
        finally:
            self._write(scope, record, outcome, started)

    def _write(self, scope: Scope, record: RequestRecord, outcome: _Outcome, started: float) -> None:
        status = outcome.status or (500 if outcome.has_crashed else _CLIENT_LEFT)
        level = logging.WARNING if max(status, record.failure.status if record.failure else 0) >= 500 else logging.INFO
        path = scope["path"]
        is_routine = self._paths.probes.fullmatch(path) or (status == 200 and self._paths.polls.fullmatch(path))
        if is_routine and scope["method"] in ("GET", "HEAD"):
            level = logging.DEBUG
        if logger.isEnabledFor(level):
            method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "*"
            words = [_address(scope), method, self._route(scope), str(status), f"{time.perf_counter() - started:.2f}s"]
            words += [*self._model(record), *_amounts(record, started), *_reason(record, outcome, status)]
            logger.log(level, "%s", " ".join(words))

    def _route(self, scope: Scope) -> str:
        """Each part of the path that the client made up becomes a star."""
        path: str = scope["path"]
        if "route" in scope and not scope.get("path_params"):
            return path.strip()
        return "/".join(part if part in self._paths.words else "*" for part in path.split("/")[:10])

    def _model(self, record: RequestRecord) -> Iterator[str]:
        """A name that is not served is worth knowing, as it may need an alias, but only if it looks like one."""
        if (name := record.model) is not None:
            is_safe = record.is_served or (_MODEL_NAME.fullmatch(name) and not (self._key and self._key in name))
            yield f"model={name if is_safe else '*'}"


def _address(scope: Scope) -> str:
    """It may come from the header X-Forwarded-For, which can hold anything."""
    host, _ = scope.get("client") or ("", 0)
    try:
        return str(ipaddress.ip_address(host.partition("%")[0]))
    except ValueError:
        return "*"


def _amounts(record: RequestRecord, started: float) -> Iterator[str]:
    meters = record.meters
    if audio := [meter.audio_seconds for meter in meters if meter.audio_seconds is not None]:
        yield f"audio={sum(audio):.1f}s"
    elif meters:
        yield f"prompt={sum(meter.prompt_tokens for meter in meters)}"
    if firsts := [(meter.first_token_at, meter.first_tokens) for meter in meters if meter.first_token_at]:
        (first, first_tokens), generated = min(firsts), sum(meter.generated_tokens for meter in meters)
        if not audio:
            yield f"cached={sum(meter.cached_tokens for meter in meters)}"
        yield f"generated={generated}"
        yield f"first_token={first - started:.2f}s"
        if (last := max(meter.last_token_at or 0 for meter in meters)) > first:
            yield f"speed={(generated - first_tokens) / (last - first):.1f}/s"
    for name, count in (
        ("breaches", sum(meter.calls.get("breach", 0) for meter in meters)),
        ("retries", sum(meter.retries for meter in meters)),
        ("withheld", sum(meter.calls.get("withheld", 0) for meter in meters)),
    ):
        if count:
            yield f"{name}={count}"


def _reason(record: RequestRecord, outcome: _Outcome, status: int) -> Iterator[str]:
    if failure := record.failure:
        yield f"reason={failure.code or HTTPStatus(failure.status).name.lower()}"
        if field := _FIELD.match(failure.param or ""):
            yield f"field={field[0]}"
    elif outcome.has_crashed:
        yield "reason=internal_server_error"
    elif outcome.has_client_left or status == _CLIENT_LEFT:
        yield "reason=client_left"
    elif not outcome.is_whole:
        yield "reason=cut_off"
