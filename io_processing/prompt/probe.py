"""Learn a template's habits by rendering made-up conversations and looking for their words in the result."""

import re
from dataclasses import dataclass, replace
from functools import lru_cache
from os.path import commonprefix
from typing import Any

from io_processing.conversation import Conversation, Message, Tool, ToolCall
from io_processing.prompt.adapt import Habits, render
from io_processing.prompt.images import MARK, ImageTag
from io_processing.prompt.template import ChatTemplate, PromptError

# Every word that must come out again starts with "probe".
TOOL = Tool(
    "probe_tool",
    "Looks a word up.",
    {
        "type": "object",
        "properties": {"probe_key": {"type": "string", "description": "The word."}},
        "required": ["probe_key"],
    },
)
CALL = ToolCall(TOOL.name, '{"probe_key": "probe_value"}', "aaaaaaaa1")
QUESTION = Message("user", "probe_question")
CALLING = Message("assistant", tool_calls=[CALL])
RESULT = Message("tool", "probe_result", tool_call_id=CALL.id, name=CALL.name)

_SYSTEM = Message("system", "probe_system")
_ANSWER = Message("assistant", "probe_answer")
_FOLLOW_UP = Message("user", "probe_follow_up")
_SECOND_CALL = ToolCall(TOOL.name, '{"probe_key": "probe_second"}', "aaaaaaaa2")
_SECOND_RESULT = replace(RESULT, content="probe_other", tool_call_id=_SECOND_CALL.id)
_LONG_ID = "call_0123456789abcdef01234567"


@lru_cache(maxsize=4)  # detection and the prompt builder both ask
def probe(template: ChatTemplate) -> Habits:
    """Raises PromptError if the template cannot even render one user message."""
    trial = _Trial(template, Habits(), [])
    _probe_turns(trial)
    _probe_tools(trial)
    _probe_reasoning(trial)
    return trial.habits


def writes_images(template: ChatTemplate, tag: ImageTag) -> bool:
    question = replace(QUESTION, content=MARK + QUESTION.content)
    text = _Trial(template, probe(template), []).text(question, images_as_parts=True)
    return text.count(tag.written) == 1 and QUESTION.content in text


def after_answer(template: ChatTemplate) -> str:
    """What the template writes after a final answer. Earlier answers may be closed by a token that ends no turn."""
    conversation = Conversation([QUESTION, _ANSWER], template_variables={"add_generation_prompt": False})
    try:
        return render(template, probe(template), conversation).partition(_ANSWER.content)[2]
    except PromptError:
        return ""


def written_call(template: ChatTemplate) -> tuple[str, str]:
    """A prompt, and the reply with CALL that the template shows after it."""
    habits = probe(template)
    trial = _Trial(template, habits, [TOOL] if habits.tools else [])
    asking, whole = trial.text(QUESTION), trial.text(QUESTION, CALLING, RESULT)
    if not (asking and whole):
        return "", ""
    # The text before the question may differ between the two, and so may the end of the assistant's header.
    header = asking.rpartition(QUESTION.content)[2]
    before, question, after = whole.rpartition(QUESTION.content)
    header = re.sub(r"[<\[][^<>\[\]\s]*\Z", "", commonprefix([header, after]))  # noqa: RUF071 (not paths)
    return before + question + header, after[len(header) :].partition(RESULT.content)[0]


@dataclass
class _Trial:
    """Starts from the most cautious habits, and keeps each change that the template turns out to support."""

    template: ChatTemplate
    habits: Habits
    tools: list[Tool]

    def render(self, *messages: Message, **changes: Any) -> str:
        return render(self.template, replace(self.habits, **changes), Conversation(messages, self.tools))

    def text(self, *messages: Message, **changes: Any) -> str:
        try:
            return self.render(*messages, **changes)
        except PromptError:
            return ""

    def adopt(self, *messages: Message, **changes: Any) -> bool:
        """Keep `changes` if, with them, all the words of the messages are rendered."""
        said = [message.content for message in messages] + [c.arguments for m in messages for c in m.tool_calls]
        text = self.text(*messages, **changes)
        works = bool(text) and all(word in text for word in re.findall(r"probe\w+", " ".join(said)))
        if works:
            self.habits = replace(self.habits, **changes)
        return works


def _probe_turns(trial: _Trial) -> None:
    basics: list[dict[str, Any]] = [{}, {"no_tools_as_list": True}, {"content_as_parts": True}]
    if not any(trial.adopt(QUESTION, **changes) for changes in basics):
        trial.render(QUESTION)  # if it fails, the template's own words say why
    if not trial.adopt(QUESTION, _ANSWER, _FOLLOW_UP):
        trial.adopt(QUESTION, _ANSWER, _FOLLOW_UP, reasoning_required=True)
    trial.adopt(Message("user"), Message("assistant"), QUESTION, empty_turns=True)
    trial.adopt(QUESTION, _FOLLOW_UP, _ANSWER, Message("assistant", "probe_more"), QUESTION, repeated_roles=True)
    if trial.adopt(_SYSTEM, QUESTION, system_role=True):
        second, late = Message("system", "probe_second"), Message("system", "probe_late")
        trial.adopt(_SYSTEM, second, QUESTION, _ANSWER, late, _FOLLOW_UP, late_system=True)
        # Many templates print any role that they are given. That does not mean that the model knows it.
        if trial.template.quotes("developer"):
            trial.adopt(Message("developer", "probe_developer"), QUESTION, developer_role=True)
    if _SYSTEM.content in trial.text(_SYSTEM, any_first_turn=True):
        trial.adopt(_SYSTEM, _ANSWER, QUESTION, any_first_turn=True)


def _probe_tools(trial: _Trial) -> None:
    trial.tools = [TOOL]
    if listings := trial.text(_SYSTEM, QUESTION, tools=True).count(TOOL.name):
        repeats_list = trial.text(_SYSTEM, _SYSTEM, QUESTION, tools=True).count(TOOL.name) > listings
        trial.habits = replace(trial.habits, tools=True, late_system=trial.habits.late_system and not repeats_list)
    else:
        trial.tools = []
    _probe_calls(trial)
    knows_tools = trial.habits.calls or trial.habits.tools  # else a printed "tool" role would be new to the model
    if knows_tools and trial.adopt(QUESTION, CALLING, RESULT, results=True):
        trial.adopt(QUESTION, _ANSWER, RESULT, stray_results=True)
        trial.adopt(QUESTION, CALLING, RESULT, _FOLLOW_UP, user_after_result=True)
        calling = Message("assistant", tool_calls=[replace(CALL, id=_LONG_ID)])
        trial.adopt(QUESTION, calling, replace(RESULT, tool_call_id=_LONG_ID), any_call_id=True)
    if trial.habits.calls:
        trial.adopt(QUESTION, replace(CALLING, content="Let me look."), RESULT, calls_beside_preamble=True)
        both = Message("assistant", tool_calls=[CALL, _SECOND_CALL])
        trial.adopt(QUESTION, both, RESULT, _SECOND_RESULT, parallel_calls=True)


def _probe_calls(trial: _Trial) -> None:
    """Given the wrong kind of arguments, a template fails, prints a Python dict, or encodes the text again."""
    forms = [
        {"calls": True, "results": results, "arguments_as_text": as_text, "null_content": null}
        for results in (True, False)
        for null in (False, True)
        for as_text in (False, True)
    ]
    garbled = ("{'probe_key'", '\\"probe_key')
    forms.sort(key=lambda form: any(sign in trial.text(QUESTION, CALLING, RESULT, **form) for sign in garbled))
    any(trial.adopt(QUESTION, CALLING, RESULT, **form) for form in forms)


def _probe_reasoning(trial: _Trial) -> None:
    # Templates tend to keep reasoning only since the last user turn, and some only beside a call.
    thought = "probe_thought"
    endings = [(replace(CALLING, reasoning=thought), RESULT), (replace(_ANSWER, reasoning=thought),)]
    for field in ("reasoning_content", "thinking", "reasoning", "thought", "tool_plan"):
        if any(thought in trial.text(QUESTION, *ending, reasoning_field=field) for ending in endings):
            trial.habits = replace(trial.habits, reasoning_field=field)
            break
    everything = Message("assistant", "Let me look.", thought, [CALL])
    trial.adopt(QUESTION, everything, RESULT, reasoning_beside_preamble=True)
