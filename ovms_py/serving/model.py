"""What every loaded model has, whatever its kind."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import ClassVar, TypeVar

from ovms_py.dialect import Dialect
from ovms_py.engine.snapshot import Origin
from ovms_py.engine.supervisor import Engine
from ovms_py.errors import Overloaded
from ovms_py.kinds import Kind
from ovms_py.settings import ModelSettings, ServerSettings

T = TypeVar("T")

_TOKENIZING = ThreadPoolExecutor(4, "tokenizing")  # apart, so that large prompts never delay a load or a restart
_MOST_TOKENIZING = 512


class Model:
    kind: ClassVar[Kind]

    def __init__(self, settings: ModelSettings, dialect: Dialect, server: ServerSettings) -> None:
        self.settings, self.dialect = settings, dialect
        self.engine = Engine(settings, dialect.context_length, server)
        self._tokenizing = 0

    async def start(self, origin: Origin) -> None:
        await self.engine.start(origin)

    async def tokenizing(self, work: Callable[[], T]) -> T:
        """Run `work`, which renders or encodes a client's text, off the event loop."""
        if self._tokenizing >= _MOST_TOKENIZING:
            raise Overloaded("Too many prompts are waiting to be read. Try again shortly.", code="queue_full")
        self._tokenizing += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(_TOKENIZING, work)
        finally:
            self._tokenizing -= 1

    async def aclose(self) -> None:
        await self.engine.aclose()
