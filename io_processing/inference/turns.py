"""The assistant's turn as a template writes it, in masked text."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from io_processing.conversation import Conversation, Message
from io_processing.inference import samples
from io_processing.inference.markup import Masks, shared_start
from io_processing.prompt.adapt import render
from io_processing.prompt.probe import QUESTION, RESULT, probe
from io_processing.prompt.template import ChatTemplate, PromptError


@dataclass(frozen=True)
class Turn:
    """All that follows the user's words. The parts are empty if the template refuses the message."""

    header: str  # what a prompt has too
    reply: str  # the rest, with the end of the turn and whatever the template appends
    cue: str  # what a prompt has in place of the reply


class Turns:
    def __init__(self, template: ChatTemplate, masks: Masks) -> None:
        self.template = template
        self.habits = probe(template)
        self._masks = masks
        self._prompt = self._after_question([])

    def of(self, message: Message, **variables: bool) -> Turn:
        text = self._after_question([message], add_generation_prompt=False, **variables)
        if message.tool_calls and message.tool_calls[0].name not in text:  # some write calls only in earlier turns
            results = [replace(RESULT, tool_call_id=call.id, name=call.name) for call in message.tool_calls]
            text = self._after_question([message, *results], **variables).partition(RESULT.content)[0]
        markup = text.partition(samples.MARK)[0]
        header = self._prompt if text.startswith(self._prompt) else shared_start(self._prompt, markup)
        return Turn(header, text.removeprefix(header), self._prompt.removeprefix(header) if text else "")

    def in_history(self, message: Message) -> str:
        """The turn once the user has spoken again, up to those words."""
        return self._after_question([message, Message("user", samples.FOLLOW_UP)]).partition(samples.FOLLOW_UP)[0]

    def _after_question(self, messages: Sequence[Message], **variables: bool) -> str:
        tools = samples.PLAIN_TOOLS if self.habits.tools else ()  # some templates trip over richer schemas
        conversation = Conversation([QUESTION, *messages], tools, variables)
        try:
            text = render(self.template, self.habits, conversation)
        except PromptError:
            return ""
        return self._masks.put_on(text.rpartition(QUESTION.content)[2])
