"""Whether a model thinks, and for how long. Each server has its own fields for that, and every route takes them all."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field, ValidationError, ValidatorFunctionWrapHandler, WrapValidator

from ovms_py.api.http.body import RequestModel
from ovms_py.api.http.wire import Json

T = TypeVar("T")
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Budget = Annotated[int, Field(ge=-1, lt=2**32, description="Tokens of reasoning. 0 allows none, and -1 any number.")]
Mode = Literal["enabled", "adaptive", "between_tools", "disabled"]


def _absent_if_unclear(given: Any, read: ValidatorFunctionWrapHandler) -> Any:
    """Apps have fields of their own under these everyday names, and such a field counts as an unknown one."""
    try:
        return read(given)
    except ValidationError:
        return None


Lenient = Annotated[T | None, WrapValidator(_absent_if_unclear)]


class ThinkingOptions(RequestModel):
    """Anthropic's `thinking`, and the `reasoning` of OpenAI and OpenRouter."""

    type: Lenient[Mode] = None
    enabled: Lenient[bool] = None
    effort: Lenient[Effort] = None
    budget_tokens: Lenient[Budget] = None
    max_tokens: Lenient[Budget] = None


class ThinkingFields(RequestModel):
    """Of two fields that say the same kind of thing, the earlier one wins. A switch wins over a level of effort."""

    reasoning_effort: Lenient[Effort] = None
    thinking_budget_tokens: Budget | None = None
    thinking_token_budget: Budget | None = None
    thinking: Lenient[bool | Mode | Effort | ThinkingOptions] = None
    think: Lenient[bool | Mode | Effort | ThinkingOptions] = None
    reasoning: Lenient[bool | Mode | Effort | ThinkingOptions] = None
    enable_thinking: Lenient[bool] = None

    def thinking_budget(self) -> int | None:
        nested = (budget for each in self._options() for budget in (each.budget_tokens, each.max_tokens))
        return _first(self.thinking_budget_tokens, self.thinking_token_budget, *nested)

    def thinking_variables(self, effort: Effort | None = None) -> Json:
        """`effort` is a level that the protocol keeps in a place of its own."""
        options = self._options()
        enabled = _first(*(each.enabled if each.type is None else each.type != "disabled" for each in options))
        effort = _first(effort, self.reasoning_effort, *(each.effort for each in options))
        return thinking_variables(effort, enabled=enabled)

    def _options(self) -> list[ThinkingOptions]:
        """A bare value stands for the member that takes it."""
        return [
            given if isinstance(given, ThinkingOptions) else ThinkingOptions.model_validate(dict.fromkeys(_BARE, given))
            for given in (self.thinking, self.think, self.reasoning, self.enable_thinking)
            if given is not None
        ]


_BARE = ("type", "enabled", "effort")


def _first(*values: T | None) -> T | None:
    return next((value for value in values if value is not None), None)


def thinking_variables(effort: Effort | None, *, enabled: bool | None = None) -> Json:
    """Templates differ in the name of the switch, and some have only levels. Each ignores what it does not know."""
    if enabled is False or (enabled is None and effort == "none"):
        return {"enable_thinking": False, "thinking": False, "reasoning_effort": "none"}
    level = {} if effort in (None, "none") else {"reasoning_effort": effort}
    return {"enable_thinking": True, "thinking": True, **level} if enabled or level else {}
