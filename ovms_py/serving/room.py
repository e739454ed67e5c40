"""The limit on loaded models: which one leaves when another is wanted."""

import asyncio
import logging
from typing import Protocol

logger = logging.getLogger(__name__)


class Tenant(Protocol):
    name: str
    last_used: float

    @property
    def is_idle(self) -> bool: ...

    async def unload(self) -> bool: ...


class Room:
    """Places go by name, so a changed model shares that of the one that it replaces."""

    def __init__(self, places: int) -> None:
        """With 0 places there is no limit."""
        self._places = places
        self._tenants: set[Tenant] = set()
        self._turn = asyncio.Lock()  # newcomers enter in order of arrival
        self._leaving: Tenant | None = None
        self._changed = asyncio.Event()

    def has_place_for(self, name: str) -> bool:
        """Whether it can enter at once, with no other leaving."""
        names = self._names()
        return not self._places or name in names or (len(names) < self._places and not self._turn.locked())

    def is_leaving(self, tenant: Tenant) -> bool:
        """It must get no new requests, or steady traffic would keep the newcomer out for ever."""
        return tenant is self._leaving

    async def enter(self, tenant: Tenant) -> None:
        if not self.has_place_for(tenant.name):
            async with self._turn:
                await self._make_place(tenant.name)
        self._tenants.add(tenant)

    def leave(self, tenant: Tenant) -> None:
        self._tenants.discard(tenant)
        self.notify()

    def notify(self) -> None:
        """To be called when a tenant may have become idle."""
        self._changed.set()
        self._changed = asyncio.Event()

    async def changed(self) -> None:
        await self._changed.wait()

    async def _make_place(self, newcomer: str) -> None:
        try:
            while len(self._names()) >= self._places:
                # Of busy ones, the one that was asked first stays the choice, or none would ever run dry.
                tenant = min(self._tenants, key=lambda it: (not it.is_idle, not self.is_leaving(it), it.last_used))
                if not self.is_leaving(tenant):
                    logger.info("%s makes room for %s", tenant.name, newcomer)
                    self._leaving = tenant
                    self.notify()
                await (tenant.unload() if tenant.is_idle else self.changed())
        finally:
            self._leaving = None
            self.notify()

    def _names(self) -> set[str]:
        return {tenant.name for tenant in self._tenants}
