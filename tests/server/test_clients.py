"""Real clients, with only a base URL and a key set. The model's words are scripted."""

import asyncio

import pydantic
import pytest

from support.forecaster import ANSWER, FORECAST, KEY, PLACE, THOUGHT

pytestmark = pytest.mark.lengthy  # The clients take seconds to import.


class Forecast(pydantic.BaseModel):
    sky: str


@pytest.fixture(autouse=True)
def environment(forecaster, monkeypatch):
    for name, url in [
        ("OPENAI", forecaster.url),
        ("ANTHROPIC", forecaster.url.removesuffix("/v1")),
    ]:
        monkeypatch.setenv(f"{name}_BASE_URL", url)
        monkeypatch.setenv(f"{name}_API_KEY", KEY)
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("LANGSMITH_TRACING", "false")


@pytest.fixture
def cities():
    return []


@pytest.fixture
def weather(cities):
    def weather(city: str) -> str:
        """The weather in a city."""
        cities.append(city)
        return "sunny"

    return weather


def test_openai():
    import openai

    with openai.OpenAI() as client:
        parsed = client.responses.parse(model="any", input="Hi", text_format=Forecast)
        assert parsed.output_parsed == Forecast(**FORECAST)
        tools = [openai.pydantic_function_tool(pydantic.create_model("weather", city=(str, ...)))]
        with client.responses.stream(model="any", input="Do think.", tools=tools) as stream:
            reasoning, call = (first := stream.get_final_response()).output
        assert (reasoning.content[0].text, call.parsed_arguments.city) == (THOUGHT, PLACE["city"])
        assert 0 < first.usage.output_tokens_details.reasoning_tokens < first.usage.output_tokens
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "sunny"}
        with client.responses.stream(
            model="any", input=[result], tools=tools, previous_response_id=first.id
        ) as stream:
            assert stream.get_final_response().output_text == ANSWER
        with client.chat.completions.stream(
            model="any", messages=[{"role": "user", "content": "Hi"}], tools=tools
        ) as stream:
            [call] = stream.get_final_completion().choices[0].message.tool_calls
        assert call.function.parsed_arguments.city == PLACE["city"]


def test_the_agents_sdk(weather, cities):
    agents = pytest.importorskip("agents")
    agent = agents.Agent("Forecaster", tools=[agents.function_tool(weather)], output_type=Forecast)

    async def run_both_ways():
        whole = await agents.Runner.run(agent, "Do think.")
        streamed = agents.Runner.run_streamed(agent, "Do think.")
        async for _ in streamed.stream_events():
            pass
        return [whole.final_output, streamed.final_output]

    assert asyncio.run(run_both_ways()) == [Forecast(**FORECAST)] * 2
    assert cities == [PLACE["city"]] * 2


def test_pydantic_ai(weather, cities):
    pydantic_ai = pytest.importorskip("pydantic_ai")
    agent = pydantic_ai.Agent("openai:any", tools=[weather], output_type=Forecast)

    async def run_both_ways():
        whole = await agent.run("Do think.")
        async with agent.run_stream("Do think.") as streamed:
            return [whole.output, await streamed.get_output()]

    assert asyncio.run(run_both_ways()) == [Forecast(**FORECAST)] * 2
    assert cities == [PLACE["city"]] * 2


@pytest.mark.parametrize("use_responses_api", [None, True])
def test_langchain(weather, use_responses_api):
    model = pytest.importorskip("langchain_openai").ChatOpenAI(
        model="any", use_responses_api=use_responses_api
    )
    assert model.with_structured_output(Forecast).invoke("Hi") == Forecast(**FORECAST)
    first, *rest = model.bind_tools([weather]).stream("Hi")
    [call] = (message := sum(rest, first)).tool_calls
    assert (call["name"], call["args"]) == ("weather", PLACE)
    result = {"role": "tool", "tool_call_id": call["id"], "content": "sunny"}
    assert model.bind_tools([weather]).invoke(["Hi", message, result]).text == ANSWER


def test_anthropic(weather, cities):
    anthropic = pytest.importorskip("anthropic")
    asked = {
        "model": "any",
        "max_tokens": 2000,
        "messages": [{"role": "user", "content": "Do think."}],
    }
    with anthropic.Anthropic() as client:
        with client.messages.stream(**asked, thinking={"type": "adaptive"}) as stream:
            thinking, text = (message := stream.get_final_message()).content
        assert (thinking.thinking, text.text, message.stop_reason) == (THOUGHT, ANSWER, "end_turn")
        counted = client.messages.count_tokens(model="any", messages=asked["messages"])
        assert (
            counted.input_tokens
            == message.usage.input_tokens + message.usage.cache_read_input_tokens
        )
        assert client.messages.parse(**asked, output_format=Forecast).parsed_output == Forecast(
            **FORECAST
        )
        for streams in (False, True):
            runner = client.beta.messages.tool_runner(
                **asked, tools=[anthropic.beta_tool(weather)], stream=streams
            )
            assert (last := runner.until_done()).content[0].text == ANSWER
            # The last prompt holds the whole conversation, and not only the tool's result.
            first = client.messages.count_tokens(
                model="any",
                messages=asked["messages"],
                tools=[anthropic.beta_tool(weather).to_dict()],
            )
            assert last.usage.input_tokens + last.usage.cache_read_input_tokens > first.input_tokens
    assert cities == [PLACE["city"]] * 2
