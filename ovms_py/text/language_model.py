"""A loaded model that writes text."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager, closing
from dataclasses import replace
from functools import partial

from io_processing.conversation import Conversation
from io_processing.prompt import Prompt
from ovms_py.engine.protocol import PromptImage
from ovms_py.errors import InvalidRequest
from ovms_py.images import load_images
from ovms_py.kinds import TEXT
from ovms_py.serving.metrics import RequestMeter
from ovms_py.serving.model import Model, ModelVersion
from ovms_py.settings import ServerSettings
from ovms_py.text import prompt_images
from ovms_py.text.choice import Choice
from ovms_py.text.generation import Generation
from ovms_py.text.grammar.guide import Guide
from ovms_py.text.grammar.preflight import Preflight
from ovms_py.text.plan import plan
from ovms_py.text.request import NamedTool, Request, ToolChoice


class LanguageModel(Model):
    kind = TEXT

    def __init__(self, version: ModelVersion, server: ServerSettings) -> None:
        super().__init__(version, server)
        self._server = server
        self._preflight = Preflight(self.settings.path, version.fingerprint)
        self._guide = Guide(self.settings, self.processor, self._preflight)

    async def aclose(self) -> None:
        await asyncio.gather(self._preflight.aclose(), super().aclose())

    async def count_tokens(self, request: Request) -> int:
        """The length of the prompt that `generate` would use."""
        prompt, _ = await self.prompt(request)
        return len(prompt.ids)

    @asynccontextmanager
    async def generate(self, *requests: Request) -> AsyncIterator[Generation]:
        """Whatever is wrong with a request is raised on entry. Leaving cancels what is still running."""
        with ExitStack() as meters, closing(Generation(self.processor)) as generation:
            for request in requests:
                meter = meters.enter_context(RequestMeter(self.settings.name, stream=request.stream))
                self.engine.available().check_queue()
                prompt, images = await self.prompt(request)
                grammar = await self._guide.grammar(request, prompt, self.engine.available().limits)
                scheduler = self.engine.available()
                tasks = plan(request, prompt, images, grammar, self.settings, self.processor, scheduler.limits)
                choices = [
                    Choice(request, prompt, self.processor, meter, guided=bool(grammar)) for _ in range(request.n)
                ]
                generation.start(prompt, tasks, choices, scheduler)
                meter.accept(len(prompt.ids))
            yield generation

    async def prompt(self, request: Request) -> tuple[Prompt, Sequence[PromptImage]]:
        if isinstance(request.prompt, Conversation):
            conversation = prompt_images.visible(
                _with_callable_tools(request.prompt, request.tool_choice), self.processor
            )
            salt = request.sampling.cache_salt
            pictures = await load_images(prompt_images.images_of(conversation), self._server, salt)
            prompt, images = await self.tokenizing(
                partial(prompt_images.render, conversation, pictures, self.processor)
            )
            # The worker keeps an encoded image under its digest.
            images = [replace(image, digest=image.digest + salt.encode()) for image in images]
        else:
            prompt, images = await self.tokenizing(partial(self._bare_prompt, request.prompt)), []
        if not prompt.ids:
            raise InvalidRequest("The prompt has no tokens.", param=request.prompt_field)
        return prompt, images

    def _bare_prompt(self, given: str | Sequence[int]) -> Prompt:
        if isinstance(given, str):
            return self.processor.render_text(given)
        return Prompt(self.processor.vocabulary.text(*given), list(given))


def _with_callable_tools(conversation: Conversation, choice: ToolChoice) -> Conversation:
    if choice in ("auto", "required"):
        return conversation
    return replace(conversation, tools=[tool for tool in conversation.tools if NamedTool(tool.name) == choice])
