"""A whole tool loop (ask, call, result, answer) with each real client, streamed and not."""

import asyncio
import json
import re

import agents
import anthropic
import openai
import pydantic_ai
import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from pydantic import BaseModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

from scripts.support.checkout import ROOT
from scripts.support.launcher import MODEL
from tests.end_to_end.api.script import ANSWER, CHAT_TOOLS, MESSAGES_TOOLS, RESPONSES_TOOLS

both_ways = pytest.mark.parametrize("streamed", [False, True], ids=["unary", "streamed"])
GUIDE = (ROOT / "docs/clients.md").read_text(encoding="utf-8").partition("## Python libraries")[2]
START, *SNIPPETS = re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL)


class Place(BaseModel):
    city: str


@pytest.fixture
def get_weather(play):
    """Only its result cues the answer. Each test must have run it for both cities."""
    cities = []

    def get_weather(city: str) -> str:
        """Get the weather."""
        cities.append(city)
        return play.cue("answer") if city == "Lima" else "rain"

    yield get_weather
    assert sorted(cities) == ["Lima", "Oslo"]


def async_client(server):
    return openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)


@both_ways
def test_openai_chat(server, play, get_weather, streamed):
    def ask(messages):
        if not streamed:
            return server.openai.chat.completions.create(model=MODEL, messages=messages, tools=CHAT_TOOLS).choices[0]
        with server.openai.chat.completions.stream(model=MODEL, messages=messages, tools=CHAT_TOOLS) as stream:
            return stream.get_final_completion().choices[0]

    messages = play.messages("everything")
    first = ask(messages)
    assert (first.finish_reason, first.message.reasoning_content) == ("tool_calls", "Two cities.")
    messages.append(first.message)
    for call in first.message.tool_calls:
        result = get_weather(**json.loads(call.function.arguments))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    assert ask(messages).message.content == ANSWER


@both_ways
def test_openai_responses(server, play, get_weather, streamed):
    def ask(items):
        if not streamed:
            return server.openai.responses.create(model=MODEL, input=items, tools=RESPONSES_TOOLS)
        with server.openai.responses.stream(model=MODEL, input=items, tools=RESPONSES_TOOLS) as stream:
            return stream.get_final_response()

    items = play.messages("everything")
    items += ask(items).output
    for call in items[-2:]:
        result = get_weather(**json.loads(call.arguments))
        items.append({"type": "function_call_output", "call_id": call.call_id, "output": result})
    assert ask(items).output_text == ANSWER


def test_openai_parse_helpers(server, play):
    chat, responses, oslo = server.openai.chat.completions, server.openai.responses, Place(city="Oslo")
    assert (
        chat.parse(model=MODEL, messages=play.messages("json"), response_format=Place).choices[0].message.parsed == oslo
    )
    assert responses.parse(model=MODEL, input=play.cue("json"), text_format=Place).output_parsed == oslo
    tools = [openai.pydantic_function_tool(Place, name="get_weather")]
    [call] = chat.parse(model=MODEL, messages=play.messages("call"), tools=tools).choices[0].message.tool_calls
    assert call.function.parsed_arguments == oslo
    assert responses.parse(model=MODEL, input=play.cue("call"), tools=tools).output[-1].parsed_arguments == oslo


@both_ways
def test_anthropic(server, play, get_weather, streamed):
    def ask(messages):
        request = {"model": MODEL, "max_tokens": 500, "messages": messages, "tools": MESSAGES_TOOLS}
        with anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0) as client:
            if streamed:
                with client.messages.stream(**request) as stream:
                    reply = stream.get_final_message()
            else:
                reply = client.messages.create(**request)
            counted = client.messages.count_tokens(model=MODEL, messages=messages, tools=MESSAGES_TOOLS)
        assert reply.usage.input_tokens + reply.usage.cache_read_input_tokens == counted.input_tokens
        return reply

    messages = play.messages("everything")
    first = ask(messages)
    assert (first.stop_reason, first.content[0].thinking) == ("tool_use", "Two cities.")
    results = [
        {"type": "tool_result", "tool_use_id": block.id, "content": get_weather(**block.input)}
        for block in first.content[-2:]
    ]
    messages += [{"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    assert ask(messages).content[-1].text == ANSWER


def run_agent(server, kind, question, tool, *, streamed, **settings):
    async def run():
        async with async_client(server) as client:
            agent = agents.Agent(
                name="Helper",
                model=kind(MODEL, client),
                tools=[agents.function_tool(tool)],
                model_settings=agents.ModelSettings(**settings),
            )
            if not streamed:
                return await agents.Runner.run(agent, question, max_turns=3)
            result = agents.Runner.run_streamed(agent, question, max_turns=3)
            async for _ in result.stream_events():
                pass
            return result

    return asyncio.run(run()).final_output


@both_ways
@pytest.mark.parametrize("kind", [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel])
def test_agents_sdk(server, play, get_weather, kind, streamed):
    assert run_agent(server, kind, play.cue("everything"), get_weather, streamed=streamed) == ANSWER


@pytest.mark.slow
def test_agents_sdk_on_real_weights(large_server):
    calls = []

    def calculate_tip(bill_total: float, tip_percentage: float) -> str:
        """Calculate the tip on a bill. The percentage is a number from 0 to 100."""
        calls.append((bill_total, tip_percentage))
        return f"The tip is ${bill_total * tip_percentage / 100:.2f}."

    question = "What is an 18% tip on a $250 bill? Use the tool."
    kind = agents.OpenAIResponsesModel
    answer = run_agent(large_server, kind, question, calculate_tip, streamed=True, temperature=0, max_tokens=100)
    assert calls == [(250, 18)]
    assert "45" in answer


@both_ways
@pytest.mark.parametrize("use_responses_api", [False, True], ids=["chat", "responses"])
def test_langchain(server, play, get_weather, use_responses_api, streamed):
    weather = tool(get_weather)
    options = {"base_url": f"{server.url}/v1", "api_key": "unused", "use_responses_api": use_responses_api}
    model = ChatOpenAI(model=MODEL, stream_usage=True, **options).bind_tools([weather])

    def ask(messages):
        if not streamed:
            return model.invoke(messages)
        first, *rest = model.stream(messages)
        return first + rest

    messages = [HumanMessage(play.cue("everything"))]
    reply = ask(messages)
    assert reply.usage_metadata["output_tokens"] == play.lengths["everything"] + 1
    assert ("Two cities." in str(reply.content)) == use_responses_api
    messages += [reply, *(weather.invoke(call) for call in reply.tool_calls)]
    assert ask(messages).text == ANSWER


@both_ways
@pytest.mark.parametrize("kind", [OpenAIResponsesModel, OpenAIChatModel])
def test_pydantic_ai(server, play, get_weather, kind, streamed):
    async def run():
        async with async_client(server) as client:
            agent = pydantic_ai.Agent(kind(MODEL, provider=OpenAIProvider(openai_client=client)), tools=[get_weather])
            return await agent.run(play.cue("everything"), event_stream_handler=read if streamed else None)

    async def read(context, events):
        async for _ in events:
            pass

    result = asyncio.run(run())
    assert (result.output, result.response.thinking) == (ANSWER, "Now I know.")


@pytest.mark.parametrize("snippet", SNIPPETS, ids=re.findall(r"^### (.*)", GUIDE, re.MULTILINE))
def test_the_snippet_in_the_docs(server, play, snippet, capsys):
    start = START.replace(" is sunny", f" {play.cue('answer')}")
    names = {}
    exec(start, names)
    names |= {"SERVER": server.url, "MODEL": MODEL, "QUESTION": play.cue("call")}
    exec(snippet, names)
    assert capsys.readouterr().out == ANSWER + "\n"
