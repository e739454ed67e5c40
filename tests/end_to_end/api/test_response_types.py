"""Each type of tool and input item in the `openai` package is served, or is left out by decision."""

import json
from typing import get_args, get_type_hints

import pytest
from openai.types.responses import ResponseInputItemParam, ToolParam

from ovms_py.api.openai.responses import compaction, items, tools
from scripts.support.launcher import MODEL
from tests.end_to_end.api.protocols import prompt_of, response, response_stream, user
from tests.end_to_end.api.script import RESPONSES_TOOLS

# They need OpenAI's servers, or a model that takes video.
LEFT_OUT_TOOLS = """clock code_interpreter file_search image_generation mcp programmatic_tool_calling video_read
    web_search web_search_2025_08_26 web_search_preview web_search_preview_2025_03_11""".split()  # noqa: SIM905
LEFT_OUT_ITEMS = """clock_call code_interpreter_call file_search_call image_generation_call mcp_approval_request
    mcp_approval_response mcp_call mcp_list_tools program program_output reasoning_deadline video_metadata_call
    video_metadata_call_output video_read_call video_read_call_output web_search_call""".split()  # noqa: SIM905
SCREEN = {"display_width": 800, "display_height": 600, "environment": "windows"}
CLICK = {"type": "click", "x": 3, "y": 4, "button": "left"}


def words(annotation):
    return {annotation} if isinstance(annotation, str) else set().union(*map(words, get_args(annotation)))


def types_in(union):
    return set().union(*(words(get_type_hints(member)["type"]) for member in get_args(union)))


def test_every_type_of_the_package_is_decided_on():
    served_items = items.HistoryItem | items.CompactionTrigger | items.ItemReference
    assert types_in(ToolParam) - types_in(tools.OneTool | tools.Namespace) == set(LEFT_OUT_TOOLS)
    assert types_in(ResponseInputItemParam) - types_in(served_items) == set(LEFT_OUT_ITEMS)


def test_the_others_are_left_out(server):
    asked = [*({"type": kind} for kind in LEFT_OUT_ITEMS), *user("Hi")]
    hosted = [
        *({"type": kind} for kind in LEFT_OUT_TOOLS),
        {"type": "shell", "environment": {"type": "container_auto"}},
    ]
    reply = response(server, input=asked, tools=hosted, max_output_tokens=1)
    assert (prompt_of(reply), reply["tools"]) == ("user: Hi\nassistant:\n", [])


@pytest.mark.parametrize(
    ("tool", "fields", "result", "shown"),
    [
        (
            {"type": "shell", "environment": {"type": "local"}},
            {"action": {"commands": ["ls"]}},
            {"output": [{"stdout": "a.txt\n", "stderr": "", "outcome": {"type": "exit", "exit_code": 2}}]},
            '{"commands": ["ls"]}}\ntool: a.txt\nExit code 2.',
        ),
        (
            {"type": "local_shell"},
            {"action": {"type": "exec", "command": ["ls", "-l"], "env": {}}},
            {"output": "a.txt", "id": "lsh_1", "call_id": None},
            '{"command": ["ls", "-l"]}}\ntool: a.txt',
        ),
        (
            {"type": "apply_patch"},
            {"operation": {"type": "create_file", "path": "a.txt", "diff": "+one\n+\n+two\n+"}},
            {"status": "failed", "output": "Read-only."},
            "tool: Failed. Read-only.",
        ),
        (
            {"type": "computer"},
            {"actions": [CLICK]},
            {"output": {"type": "computer_screenshot", "image_url": "data:image/png;base64,AAAA"}},
            '{"action": "click", "x": 3, "y": 4, "button": "left"}}\ntool: ',
        ),
        ({"type": "computer_use_preview", **SCREEN}, {"action": CLICK}, {}, "800 by 600"),
    ],
    ids=lambda value: value.get("type", "") if isinstance(value, dict) else "",
)
def test_a_tool_that_the_client_runs_is_called_and_answered(server, play, tool, fields, result, shown):
    name = tool["type"].removesuffix("_use_preview")
    asked = {"input": play.cue(name), "tools": [tool], "stream_tool_arguments": True}
    first = response_stream(server, **asked)[-1]["response"]
    [call] = first["output"]
    assert first["tools"] == [tool] and call.items() >= (fields | {"type": f"{name}_call"}).items()
    answer = {"type": f"{name}_call_output", "call_id": call["call_id"]} | result
    by_id, by_value = (
        prompt_of(response(server, tools=[tool], max_output_tokens=1, **body))
        for body in (
            {"input": [answer], "previous_response_id": first["id"]},
            {"input": [*user(asked["input"]), call, answer]},
        )
    )
    assert by_id == by_value and f'assistant: {{"name": "{name}"' in by_id and shown in by_id


def test_a_built_in_tool_can_be_demanded_and_a_misfit_is_not_given_its_type(server, play):
    offered = [*RESPONSES_TOOLS, {"type": "shell"}]
    reply = response(
        server, input=play.cue("shell"), tools=offered, tool_choice={"type": "shell"}, max_output_tokens=99
    )
    assert reply["output"][0]["type"] == "shell_call" and "get_weather" not in prompt_of(reply)
    reply = response(server, input=play.cue("custom"), tools=[{"type": "apply_patch"}], tool_call_retries=0)
    assert reply["output"][0]["type"] == "function_call"


def test_the_agents_sdk_runs_its_shell_and_its_editor(server, play):
    import agents
    from openai import AsyncOpenAI

    done = []

    def run(request):
        done.append(request.data.action.commands)
        return "a.txt"

    class Editor:
        def create_file(self, operation):
            done.append((operation.path, agents.apply_diff("", operation.diff, mode="create")))

    model = agents.OpenAIResponsesModel(MODEL, AsyncOpenAI(base_url=f"{server.url}/v1", api_key="unused"))
    agent = agents.Agent("coder", model=model, tools=[agents.ShellTool(run), agents.ApplyPatchTool(Editor())])
    for reply in ("shell", "apply_patch"):
        agents.Runner.run_sync(agent, play.cue(reply))
    assert done == [["ls"], ("a.txt", "one\n\ntwo\n")]


def test_an_update_holds_for_the_rest_of_the_conversation(server, play):
    def after(update, previous=None):
        asked = [{"type": "configuration_update"} | update, *user(play.cue("json"))]
        earlier = previous and previous["id"]
        return response(server, input=asked, tools=RESPONSES_TOOLS, previous_response_id=earlier, max_output_tokens=30)

    weather = {"type": "function", "name": "get_weather"}
    format = {"type": "json_schema", "name": "one", "schema": {"const": {"city": "Lima"}}}
    swap = {"add": [{"definition": {"type": "shell"}}], "remove": [weather]}
    first = after({"tools": swap, "reasoning": {"effort": "high"}, "text": {"format": format}})
    second = after({"tools": {"replace": [{"reference": weather}]}}, first)
    for reply, name in ((first, "shell"), (second, "get_weather")):
        thinking, listed, *_ = prompt_of(reply).splitlines()
        assert [tool["function"]["name"] for tool in json.loads(listed.removeprefix("Tools: "))] == [name]
        assert (thinking, reply["text"]["format"]) == ("Thinking: True high", format)
    assert json.loads(first["output"][0]["content"][0]["text"]) == {"city": "Lima"}


def test_the_time_is_told_and_a_reference_needs_no_type(server, play):
    [said] = response(server, input=play.cue("text"))["output"]
    reminder = {"type": "current_time_reminder", "id": "a", "current_time": "2031-05-09T12:00:00Z"}
    prompt = prompt_of(response(server, input=[*user("Hi"), {"id": said["id"]}, reminder, *user("Late?")]))
    assert "assistant: One, two" in prompt and "2031-05-09T12:00:00Z" in prompt


def test_a_summary_stands_for_the_conversation(server, batching_server):
    rules, task = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Plan my trip to Oslo."}
    history = [rules, *user("Hi"), task, {"role": "assistant", "content": "Take train 4711."}]
    short = {"temperature": 0, "stop": [".", ","], "max_output_tokens": 100}
    compacted = batching_server.openai.responses.compact(model=MODEL, input=history, extra_body=short)
    output = [item.to_dict(warnings=False) for item in compacted.output]
    assert [item.get("role", item["type"]) for item in output] == ["system", "user", "compaction"]
    triggered = response_stream(batching_server, input=[*history, {"type": "compaction_trigger"}], **short)
    [item] = triggered[-1]["response"]["output"]
    for earlier in (output, [*history, item]):
        summary = compaction.INTRODUCTION + compaction.unpacked(earlier[-1]["encrypted_content"])
        prompt = prompt_of(response(server, input=[*earlier, *user("Go on")]))
        assert prompt == f"system: Be brief.\nuser: {task['content']}\nuser: {summary}\nuser: Go on\nassistant:\n"
    cut = response(
        batching_server, input=[*history, {"type": "compaction_trigger"}], **short | {"max_output_tokens": 1}
    )
    assert (cut["status"], cut["output"]) == ("incomplete", [])
