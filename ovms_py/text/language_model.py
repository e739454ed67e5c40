"""A loaded model that writes text."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager, closing
from dataclasses import replace
from functools import partial
from itertools import cycle

from io_processing.conversation import Conversation
from io_processing.prompt import Prompt
from ovms_py.engine.protocol import Generate, PromptImage
from ovms_py.errors import InvalidRequest, SetupError
from ovms_py.kinds import TEXT
from ovms_py.processor.infill import Infill
from ovms_py.serving.metrics import RequestMeter
from ovms_py.serving.model import KnownPrompt, Model, ModelVersion
from ovms_py.settings import ServerSettings
from ovms_py.text import preamble, prompt_images
from ovms_py.text.choice import Choice
from ovms_py.text.generation import Generation
from ovms_py.text.grammar.guide import Guide
from ovms_py.text.grammar.preflight import Preflight
from ovms_py.text.outputs import Outputs
from ovms_py.text.plan import choose_aids, plan
from ovms_py.text.request import NamedTool, Request, ToolChoice
from ovms_py.text.turn import TurnPlan


class LanguageModel(Model):
    kind = TEXT

    def __init__(self, version: ModelVersion, server: ServerSettings) -> None:
        super().__init__(version, server)
        for builder in self.processor.builders.values():
            if reserved := sorted(builder.template.reserved_names.intersection(server.chat_template_kwargs)):
                raise SetupError(f"--chat_template_kwargs cannot set {reserved[0]!r}, which the server sets itself")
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
                plans = await self._plan(request)
                outputs = Outputs.submit([each.task for each in plans], self.engine, meter)
                choices = [  # the choices of a beam search share one plan
                    Choice(each, its, self.processor, self._guide, self._plan)
                    for each, its in zip(cycle(plans), outputs)
                ]
                generation.add(plans[0].prompt, choices)
                meter.accept(len(plans[0].prompt.ids))
                if self.on_prompt and (known := preamble.remembered(request)):
                    self.on_prompt(known)
            yield generation

    @property
    def can_warm(self) -> bool:
        """Not on an NPU, whose cache holds one salt at a time, and whose prefill cannot give way to a request."""
        return self.engine.scheduler.limits.caches_prefixes

    def warm(self, prompt: KnownPrompt) -> AsyncGenerator[bool, None]:
        async def task_for(request: Request) -> Generate:
            [turn] = await self._plan(request)
            return turn.task

        assert isinstance(prompt.content, Request)
        return preamble.read(prompt.content, task_for, self.engine, self.version.folder)

    async def _plan(self, request: Request) -> list[TurnPlan]:
        prompt, images = await self.prompt(request)
        if not isinstance(request.prompt, Conversation):
            request = self._with_stop_tokens(request, prompt)
        limits = self.engine.available().limits
        grammar = await self._guide.grammar(request, prompt, limits)
        aids = choose_aids(request, prompt, self._server, limits)
        tasks = plan(request, prompt, images, grammar.text if grammar else None, self.settings, self.processor, limits)
        if aids.min_call_probability:
            tasks = [replace(task, sampling=replace(task.sampling, logprobs=True)) for task in tasks]
        return [TurnPlan(request, prompt, task, aids, bool(grammar and grammar.needs_check)) for task in tasks]

    async def prompt(self, request: Request) -> tuple[Prompt, Sequence[PromptImage]]:
        if isinstance(request.prompt, Conversation):
            variables = {**self._server.chat_template_kwargs, **request.prompt.template_variables}
            conversation = replace(request.prompt, template_variables=variables)
            conversation = prompt_images.visible(
                _with_callable_tools(conversation, request.tool_choice), self.processor
            )
            salt = request.sampling.cache_salt
            pictures = await prompt_images.load(conversation, self._server, salt)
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

    def _bare_prompt(self, given: Infill | str | Sequence[int]) -> Prompt:
        if isinstance(given, Infill):
            return self.processor.render_infill(given)
        if isinstance(given, str):
            return self.processor.render_text(given)
        return Prompt(self.processor.vocabulary.text(*given), list(given))

    def _with_stop_tokens(self, request: Request, prompt: Prompt) -> Request:
        """A middle ends at its family's tokens, also where an editor has written the prompt's markers itself.

        Editors name special tokens as stop strings too, which would never match, since the text leaves those out.
        """
        vocabulary, infill, sampling = self.processor.vocabulary, self.processor.infill, request.sampling
        skipped = vocabulary.special if request.skip_special_tokens else frozenset()
        stops = set(skipped.intersection(map(vocabulary.control_tokens.get, request.stop)))
        if infill and not sampling.ignore_eos and infill.is_used_in(prompt.ids):
            stops |= infill.end_tokens
        return replace(request, sampling=replace(sampling, stop_token_ids=(*sampling.stop_token_ids, *sorted(stops))))


def _with_callable_tools(conversation: Conversation, choice: ToolChoice) -> Conversation:
    if choice in ("auto", "required"):
        return conversation
    return replace(conversation, tools=[tool for tool in conversation.tools if NamedTool(tool.name) == choice])
