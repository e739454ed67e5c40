"""Decides what a request's reply must be like, and gets the grammar for it."""

import logging
from dataclasses import replace

from io_processing.grammar.constraints import Fault
from io_processing.grammar.demand import ALLOWANCES, Demand, Grammar, Markup, words_first
from io_processing.grammar.response_format import loose_schema
from io_processing.prompt import Prompt
from ovms_py.engine.protocol import Limits
from ovms_py.errors import InvalidRequest, invalid
from ovms_py.processor import Processor
from ovms_py.settings import ModelSettings
from ovms_py.text.grammar.preflight import Preflight
from ovms_py.text.grammar.trial import Rejection
from ovms_py.text.plan import check_features
from ovms_py.text.request import Request

_log = logging.getLogger(__name__)


class Guide:
    def __init__(self, settings: ModelSettings, processor: Processor, preflight: Preflight) -> None:
        self._guides_tools = settings.enable_tool_guided_generation
        self._processor, self._format = processor, processor.output_format
        self._preflight = preflight

    async def grammar(self, request: Request, prompt: Prompt, limits: Limits) -> Grammar | None:
        """None if the reply is free. Raises InvalidRequest."""
        tools = prompt.tools if self._format.family else ()
        must_call = request.tool_choice not in ("auto", "none")
        if must_call and not tools:
            missing = (
                "a tool parser, which this model lacks (see --tool_parser)" if prompt.tools else "at least one tool"
            )
            raise invalid("tool_choice", f"forcing a call needs {missing}.")
        is_asked_for = must_call or request.response_format or any(tool.strict for tool in tools)
        if not is_asked_for and not (self._guides_tools and tools):
            return None
        demand = Demand(
            markup=self._markup(request, prompt),
            tools=[replace(tool, description="") for tool in tools],
            must_call=must_call,
            several_calls=request.parallel_tool_calls and isinstance(request.tool_choice, str),
            response_format=request.response_format,
            # With its special tokens, a reply is not JSON.
            can_check=request.skip_special_tokens and loose_schema(request.response_format) is not None,
        )
        try:
            check_features(request, limits, guided=True)
            if prompt.prefill and demand.response_format and not demand.markup.is_reasoning:
                message = "response_format cannot be enforced on an answer that the last message has begun."
                raise InvalidRequest(message, param="response_format")
            return await checked(self._preflight, demand)
        except InvalidRequest as error:
            if is_asked_for:
                raise
            _log.info("Tool calls are not guided in this request. %s", error.message)
            return None

    async def grammar_of_words(self, request: Request, prompt: Prompt, limits: Limits) -> Grammar | None:
        """For an answer that may not begin with a call."""
        if request.response_format:
            return await self.grammar(request, replace(prompt, tools=()), limits)
        return Grammar(words_first(self._format.syntaxes), (), 0, None)

    def _markup(self, request: Request, prompt: Prompt) -> Markup:
        """A model that does not think, once its prose is barred, flees into a reasoning block and never answers."""
        markup = Markup.of(self._format, prompt.handover) if prompt.handover else Markup()
        if request.response_format and not markup.written and self._processor.reasoning_parser.is_guess:
            return replace(markup, think=None)
        return markup


async def checked(preflight: Preflight, demand: Demand) -> Grammar:
    """The tightest grammar that passes the pre-flight. Raises InvalidRequest."""
    can_loosen = demand.can_check or not all(tool.strict for tool in demand.tools)
    for allowance in ALLOWANCES if can_loosen else ALLOWANCES[:1]:
        outcome = await preflight.build(demand, allowance)
        if isinstance(outcome, Grammar):
            if (failure := await preflight.compile(outcome)) is None:
                return outcome
            fault = _blame(demand, failure, outcome.costliest)
        else:
            fault = _blame(demand, outcome, None) if isinstance(outcome, Rejection) else outcome
    raise InvalidRequest(f"{fault}.", param=fault.param)


def _blame(demand: Demand, failure: Rejection, costliest: Fault | None) -> Fault:
    if costliest:
        return replace(costliest, reason=failure.reason)
    param = "response_format" if demand.response_format else "tools"
    return Fault(param, param, (), failure.reason)
