"""What every route shares: how its body is read, and that its work ends when its client leaves."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, cast

from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute
from starlette.requests import ClientDisconnect
from starlette.types import Receive

from ovms_py.api.http.body import read_body
from ovms_py.serving.registry import Registry
from ovms_py.settings import ServerSettings

HttpRequest = Request  # as opposed to what a client asks of a model
_CLIENT_LEFT = 499  # nginx's status for a reply that nobody receives


def registry_of(http: HttpRequest) -> Registry:
    return cast(Registry, http.app.state.registry)


def settings_of(http: HttpRequest) -> ServerSettings:
    return cast(ServerSettings, http.app.state.settings)


def json_router() -> APIRouter:
    """A route with a body takes `(body, http)`: a subclass of RequestModel, and the request."""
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
    """FastAPI describes the body, but does not read it: that would be on the event loop, and without limits."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        plain = super().get_route_handler()
        model: Any = self.body_field.field_info.annotation if self.body_field else None

        async def handle(http: Request) -> Any:
            try:
                if model is None:
                    return await plain(http)
                return await while_connected(http.receive, self.endpoint(await read_body(http, model), http))
            except ClientDisconnect:
                return Response(status_code=_CLIENT_LEFT)

        return handle
