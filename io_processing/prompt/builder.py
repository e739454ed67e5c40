"""One template and one vocabulary, made ready to turn any conversation into a prompt."""

import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from io_processing.conversation import Conversation, Image, Message, Tool
from io_processing.formats import ThinkTags
from io_processing.output.binding import OutputFormat
from io_processing.output.handover import Handover, read_handover
from io_processing.prompt import effort
from io_processing.prompt.adapt import Habits, render
from io_processing.prompt.history import mend
from io_processing.prompt.images import MARK, ImageTag, with_words
from io_processing.prompt.likely_values import likely_values
from io_processing.prompt.lookalikes import Guard
from io_processing.prompt.outline import Outlines
from io_processing.prompt.probe import probe, writes_images
from io_processing.prompt.template import ChatTemplate, PromptError
from io_processing.prompt.tool_prompt import shown_syntax
from io_processing.vocabulary import well_formed

logger = logging.getLogger(__name__)

_PREFILL_END = "PREFILL_ENDS_HERE"


@dataclass(frozen=True)
class Prompt:
    """What the model is given, and all that the reader of its reply needs to know of that."""

    text: str
    ids: list[int]
    prefill: bool = False  # it ends with the start of the assistant's own text
    handover: Handover | None = None  # None for a bare text or bare ids, whose continuation is not parsed
    tools: Sequence[Tool] = ()
    images: Sequence[Image] = ()  # in the order of their tags
    outlines: Sequence[Sequence[Sequence[int]]] = ()  # draft tokens: the fixed parts of its tools' calls
    likely_values: Sequence[Sequence[int]] = ()  # draft tokens: values for their arguments


class PromptBuilder:
    """Thread-safe. What the template cannot say about tools is said in the syntax of the format's family.

    With `built_in_tools`, the template's own way with tools is not used at all.
    """

    def __init__(
        self,
        template: ChatTemplate,
        format: OutputFormat,
        *,
        built_in_tools: bool = False,
        image_tag: ImageTag | None = None,
    ) -> None:
        self.template = template
        self.habits = probe(template).without_tool_support() if built_in_tools else probe(template)
        if image_tag and writes_images(template, image_tag):
            self.habits = replace(self.habits, images_as_parts=True)
        self._format, self._image_tag = format, image_tag
        self._efforts = effort.nearest_levels(template, self.habits)
        self._syntax = shown_syntax(format.family, template_lists_tools=self.habits.tools)
        self._guard = Guard(format.vocabulary, template)
        self._outlines = Outlines(self._syntax, format.vocabulary)

    def build(self, conversation: Conversation, check_text: Callable[[str], None] | None = None) -> Prompt:
        """Raises PromptError. `check_text` may refuse the text before the cost of encoding it is spent."""
        try:
            conversation = self._checked(conversation)
            images = [image for message in conversation.messages for image in message.images]
            marked = [with_words(message, lambda _: MARK) for message in conversation.messages]
            parts = self._parts(replace(conversation, messages=marked))
        except RecursionError:
            raise PromptError("a tool's schema, a call's arguments or a variable is nested too deeply") from None
        if images and not (self._image_tag and parts[1::2].count(self._image_tag.token) == len(images)):
            raise PromptError("the model's chat template does not show each of the images once")
        text = "".join(parts)
        if check_text:
            check_text(text)
        prefill = conversation.prefill and bool(conversation.messages[-1].content)
        ids = self._format.vocabulary.encode_parts(parts)
        handover = read_handover(self._format, ids, prefill=prefill)
        outlines, values = self._outlines.of(conversation.tools), likely_values(conversation, self._format.vocabulary)
        return Prompt(text, ids, prefill, handover, conversation.tools, images, outlines, values)

    def _checked(self, conversation: Conversation) -> Conversation:
        variables = conversation.template_variables
        if reserved := sorted(self.template.reserved_names.intersection(variables)):
            raise PromptError(f"the template variable {reserved[0]!r} is set by the server", "chat_template_kwargs")
        opens_turn = variables.get("add_generation_prompt", True)
        if not isinstance(opens_turn, bool):
            raise PromptError("add_generation_prompt must be true or false", "chat_template_kwargs")
        if isinstance(level := variables.get(effort.VARIABLE), str):
            variables = {**variables, effort.VARIABLE: self._efforts.get(level, level)}
        messages = mend(conversation.messages)
        if not messages:
            raise PromptError("a conversation needs at least one message")
        can_continue = messages[-1].role == "assistant" and not messages[-1].tool_calls
        if conversation.prefill and not can_continue:
            raise PromptError("only an assistant's message without tool calls can be continued")
        prefill = can_continue and (conversation.prefill or not opens_turn)
        if prefill:
            variables = {**variables, "add_generation_prompt": False}
        return Conversation(messages, conversation.tools, variables, prefill)

    def _parts(self, conversation: Conversation) -> list[str]:
        try:
            return self._guard.separate(conversation, partial(self._render, self.habits))
        except PromptError as refusal:
            # No probe foresees everything: templates also trip over legal schemas and odd orders of turns.
            for habits in self._humbler_habits():
                try:
                    parts = self._guard.separate(conversation, partial(self._render, habits))
                except PromptError:
                    continue
                logger.warning("Rendered a conversation in a plainer form after this error: %r", str(refusal))
                return parts
            raise

    def _humbler_habits(self) -> list[Habits]:
        strict_turns = replace(
            self.habits,
            empty_turns=False,
            repeated_roles=False,
            late_system=False,
            developer_role=False,
            any_first_turn=False,
            stray_results=False,
            user_after_result=False,
        )
        return [strict_turns, replace(self.habits, tools=False), strict_turns.without_tool_support()]

    def _render(self, habits: Habits, conversation: Conversation) -> str:
        text = well_formed(self._render_text(habits, conversation))
        if not (tag := self._image_tag) or not any(MARK in message.content for message in conversation.messages):
            return text
        return tag.spelled_in(text)

    def _render_text(self, habits: Habits, conversation: Conversation) -> str:
        if not conversation.prefill:
            return self._render_turns(habits, conversation)
        # Templates close every turn. Mark where the text ends, and cut there.
        *earlier, last = conversation.messages
        marked = replace(conversation, messages=[*earlier, replace(last, content=last.content + _PREFILL_END)])
        text, found, _ = self._render_turns(habits, marked).rpartition(_PREFILL_END)
        if not found:
            raise PromptError("the model's chat template drops the message that is to be continued")
        return text

    def _render_turns(self, habits: Habits, conversation: Conversation) -> str:
        """A template that lists tools but writes no calls expects each calling turn whole, as the model wrote it.

        A thinking model that sees its own call without a reasoning block before it goes on to write garbage.
        """
        tags = self._format.think_tags
        if tags and habits.tools and not habits.calls and tags.open in self.template.source:
            messages = [_with_reasoning(each, tags) if each.tool_calls else each for each in conversation.messages]
            text = render(self.template, habits, replace(conversation, messages=messages), self._syntax)
            # With thinking off, the template puts an empty block there itself.
            if not re.search(rf"{re.escape(tags.close)}\s*{re.escape(tags.open)}", text):
                return text
        return render(self.template, habits, conversation, self._syntax)


def _with_reasoning(message: Message, tags: ThinkTags) -> Message:
    block = f"{tags.open}{tags.label}\n{message.reasoning}\n{tags.close}"
    return replace(message, content="\n".join(filter(None, [block, message.content])), reasoning="")
