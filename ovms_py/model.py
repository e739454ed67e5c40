"""What every loaded model has, whatever its task."""

from typing import ClassVar

from ovms_py.dialect import Dialect
from ovms_py.engine.client import Engine
from ovms_py.settings import ModelSettings, ServerSettings


class Model:
    purpose: ClassVar[str]

    def __init__(self, settings: ModelSettings, dialect: Dialect, server: ServerSettings) -> None:
        self.settings, self.dialect = settings, dialect
        self.engine = Engine(settings, dialect.context_length, server)

    async def aclose(self) -> None:
        await self.engine.aclose()
