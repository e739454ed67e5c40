"""A loaded model that writes text."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace

from io_processing import OutputParser
from io_processing.conversation import Conversation
from io_processing.vocabulary import TextDecoder
from ovms_py.dialect import Dialect, Prompt
from ovms_py.engine.snapshot import Origin
from ovms_py.errors import InvalidRequest
from ovms_py.kinds import TEXT
from ovms_py.serving.metrics import RequestMeter
from ovms_py.serving.model import Model
from ovms_py.settings import ModelSettings, ServerSettings
from ovms_py.text.choice import Choice, PlainText
from ovms_py.text.generation import Generation
from ovms_py.text.guide import Guide
from ovms_py.text.plan import plan
from ovms_py.text.request import NamedTool, Request


class LanguageModel(Model):
    kind = TEXT

    def __init__(self, settings: ModelSettings, dialect: Dialect, server: ServerSettings) -> None:
        super().__init__(settings, dialect, server)
        self._guide = Guide(settings, dialect)

    async def start(self, origin: Origin) -> None:
        self._guide.keep_to(origin)
        await super().start(origin)

    async def aclose(self) -> None:
        await asyncio.gather(self._guide.aclose(), super().aclose())

    async def count_tokens(self, request: Request) -> int:
        """The length of the prompt that `generate` would use."""
        return len((await self.tokenizing(lambda: self._prompt(_apply_tool_choice(request)))).ids)

    @asynccontextmanager
    async def generate(self, request: Request) -> AsyncIterator[Generation]:
        """Whatever is wrong with the request is raised on entry. Leaving cancels what is still running."""
        with RequestMeter(self.settings.name, stream=request.stream) as meter:
            self.engine.available().check_room()
            request = _apply_tool_choice(request)
            prompt = await self.tokenizing(lambda: self._prompt(request))
            grammar = await self._guide.grammar(request, prompt)
            tasks = plan(request, prompt.ids, grammar, self.settings, self.dialect, self.engine.available().limits)
            readers = [self._reader(request, prompt, guided=bool(grammar)) for _ in range(request.n)]
            choices = [Choice(request, reader, self.dialect.vocabulary) for reader in readers]
            generation = Generation(prompt, tasks, choices, self.engine.available(), meter)
            meter.accept(len(prompt.ids))
            try:
                yield generation
            finally:
                generation.cancel()
                for reader in readers:
                    if isinstance(reader, OutputParser):
                        meter.count_calls(reader.counts.parsed, reader.counts.repaired, reader.counts.broken)

    def _prompt(self, request: Request) -> Prompt:
        if isinstance(request.prompt, Conversation):
            prompt = self.dialect.render(request.prompt)
        elif isinstance(request.prompt, str):
            prompt = self.dialect.render_text(request.prompt)
        else:
            prompt = Prompt(self.dialect.vocabulary.text(*request.prompt), list(request.prompt))
        if not prompt.ids:
            raise InvalidRequest("The prompt has no tokens.", param=request.prompt_field)
        return prompt

    def _reader(self, request: Request, prompt: Prompt, *, guided: bool) -> OutputParser | PlainText:
        format, skip_special = self.dialect.output_format, request.skip_special_tokens
        if prompt.handover and skip_special:
            return OutputParser(format, prompt.handover, prompt.tools, guided=guided, prefill=prompt.prefill)
        continues = prompt.prefill or not prompt.handover
        return PlainText(TextDecoder(self.dialect.vocabulary, skip_special=skip_special, continues=continues))


def _apply_tool_choice(request: Request) -> Request:
    """Leave the conversation only the tools that the model may call."""
    choice, conversation = request.tool_choice, request.prompt
    if not isinstance(conversation, Conversation) or choice in ("auto", "required"):
        return request
    tools = [tool for tool in conversation.tools if NamedTool(tool.name) == choice]
    return replace(request, prompt=replace(conversation, tools=tools))
