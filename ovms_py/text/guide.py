"""Decides what a request's reply must be like, and gets the grammar for it."""

import logging
from dataclasses import replace
from typing import TYPE_CHECKING

from io_processing.grammar.constraints import Fault
from io_processing.grammar.demand import ALLOWANCES, Demand, Grammar, Markup
from io_processing.prompt import Prompt
from ovms_py.engine.snapshot import Origin
from ovms_py.errors import InvalidRequest
from ovms_py.settings import ModelSettings
from ovms_py.text.preflight import Preflight
from ovms_py.text.request import Request
from ovms_py.text.trial import Rejection

if TYPE_CHECKING:  # The pre-flight's process imports this package too, and is to stay small.
    from ovms_py.dialect import Dialect

GUIDES_TOOLS_BY_DEFAULT = False

_log = logging.getLogger(__name__)


class Guide:
    def __init__(self, settings: ModelSettings, dialect: "Dialect") -> None:
        chosen = settings.enable_tool_guided_generation
        # With a draft model, a guided reply is decoded greedily, which is too much to impose unasked.
        self._guides_tools = GUIDES_TOOLS_BY_DEFAULT and not settings.draft if chosen is None else chosen
        devices = (settings.device, settings.draft.device) if settings.draft else ()
        self._drafts_on_npu = any(device.startswith("NPU") for device in devices if device)
        self._format = dialect.output_format
        self._preflight = Preflight(settings.path)

    def keep_to(self, origin: Origin) -> None:
        self._preflight.origin = origin

    async def aclose(self) -> None:
        await self._preflight.aclose()

    async def grammar(self, request: Request, prompt: Prompt) -> str | None:
        """An XGrammar structural tag, or None if the reply is free. Raises InvalidRequest."""
        demand = self._demand(request, prompt)
        is_asked_for = demand.must_call or bool(demand.response_format) or any(tool.strict for tool in demand.tools)
        if not is_asked_for and not (self._guides_tools and demand.tools):
            return None
        try:
            if self._drafts_on_npu:  # that pipeline picks its tokens without the sampler, which applies grammars
                message = "Guided generation cannot be used with a draft model on an NPU."
                raise InvalidRequest(message, param="response_format" if demand.response_format else "tools")
            _check_compatible(request, prompt, demand)
            return (await checked(self._preflight, demand)).text
        except InvalidRequest as error:
            if is_asked_for:
                raise
            _log.info("Tool calls are not guided in this request. %s", error.message)
            return None

    def _demand(self, request: Request, prompt: Prompt) -> Demand:
        tools = prompt.tools
        must_call = request.tool_choice not in ("auto", "none")
        if must_call and not (tools and self._format.family):
            missing = "a tool parser, which this model lacks (see --tool_parser)" if tools else "at least one tool"
            raise InvalidRequest(f"tool_choice: forcing a call needs {missing}.", param="tool_choice")
        return Demand(
            markup=Markup.of(self._format, prompt.handover) if prompt.handover else Markup(),
            tools=[replace(tool, description="") for tool in tools] if self._format.family else (),
            must_call=must_call,
            several_calls=request.parallel_tool_calls and isinstance(request.tool_choice, str),
            response_format=request.response_format,
        )


async def checked(preflight: Preflight, demand: Demand) -> Grammar:
    """The tightest grammar that passes the pre-flight. Raises InvalidRequest."""
    can_loosen = not all(tool.strict for tool in demand.tools)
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


def _check_compatible(request: Request, prompt: Prompt, demand: Demand) -> None:
    """The engine would go on past the grammar's end with the first two, and pass over it with the third."""
    sampling = request.sampling
    uses = {"ignore_eos": sampling.ignore_eos, "min_tokens": sampling.min_tokens > 0, "best_of": sampling.best_of > 1}
    for param, is_used in uses.items():
        if is_used:
            raise InvalidRequest(f"{param} cannot be used with guided generation.", param=param)
    if prompt.prefill and demand.response_format and not demand.markup.is_reasoning:
        message = "response_format cannot be enforced on an answer that the last message has begun."
        raise InvalidRequest(message, param="response_format")
