"""What every route shares: how its body is read, and that its work ends when its client leaves."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel
from starlette.requests import ClientDisconnect
from starlette.types import Receive

from ovms_py.api.http.body import read_body
from ovms_py.serving.registry import Registry
from ovms_py.settings import ServerSettings

_CLIENT_LEFT = 499  # nginx's status for a reply that nobody receives


async def _registry(request: Request) -> Any:
    return request.app.state.registry


async def _settings(request: Request) -> Any:
    return request.app.state.settings


CurrentRegistry = Annotated[Registry, Depends(_registry)]
CurrentSettings = Annotated[ServerSettings, Depends(_settings)]


def json_router() -> APIRouter:
    """Its routes declare a body as usual, with a subclass of RequestModel."""
    return APIRouter(route_class=_JsonRoute)


async def while_connected(receive: Receive, work: Coroutine[Any, Any, Any]) -> Any:
    """The result of `work`, which is cancelled if the client leaves first. The body must have been read."""

    async def cancel_on_disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        working.cancel()

    working = asyncio.create_task(work)
    watching = asyncio.create_task(cancel_on_disconnect())
    try:
        return await working
    except asyncio.CancelledError:
        if watching.done():
            raise ClientDisconnect from None
        raise
    finally:
        watching.cancel()


class _JsonRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        if self.body_field is None:
            return handle
        model: Any = self.body_field.field_info.annotation

        async def read_and_handle(request: Request) -> Response:
            try:
                body = await read_body(request, model)
                response: Response = await while_connected(request.receive, handle(_ReadRequest(request, body)))
            except ClientDisconnect:
                return Response(status_code=_CLIENT_LEFT)
            return response

        return read_and_handle


class _ReadRequest(Request):
    """Hands FastAPI a body that is already validated, which it would otherwise do on the event loop."""

    def __init__(self, request: Request, body: BaseModel) -> None:
        headers = [(b"content-type", b"application/json"), *request.scope["headers"]]
        super().__init__({**request.scope, "headers": headers}, request.receive)
        self._model = body

    async def body(self) -> bytes:
        return b"{}"

    async def json(self) -> BaseModel:
        return self._model
