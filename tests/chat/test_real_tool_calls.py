"""Published weights (0.7 and 2.7 GB) call a tool through the server, and use its result."""

import json

import pytest

from harness.errors import DownloadError
from harness.sources import locate_model
from support.chats import chat
from support.replies import tool
from support.servers import serving

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600), pytest.mark.needs_c]

TOOLS = [tool("get_time", zone={"type": "string"}), tool("get_weather", city={"type": "string"})]


@pytest.fixture(scope="module", params=["granite-4.0-350m", "granite-3.1-1b-a400m"])
def client(request):
    try:
        locate_model(request.param)
    except DownloadError as error:
        pytest.skip(f"{request.param} cannot be downloaded: {error}")
    with serving(request.param) as server, server.client() as client:
        yield client


@pytest.mark.parametrize("streams", [False, True])
def test_granite_calls_a_tool_and_uses_the_result(client, streams):
    def reply(messages):
        asked = {"model": "any", "messages": messages, "temperature": 0, "max_tokens": 80}
        if not streams:
            return client.chat.completions.create(**asked, tools=TOOLS).choices[0]
        strict = [it | {"function": it["function"] | {"strict": True}} for it in TOOLS]
        with client.chat.completions.stream(**asked, tools=strict) as stream:
            return stream.get_final_completion().choices[0]

    messages = chat("What is the weather in Lima?")
    first = reply(messages)
    [call] = first.message.tool_calls
    assert (first.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments) == {"city": "Lima"}
    result = {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 23, "sky": "fog"}'}
    second = reply([*messages, first.message.model_dump(exclude_none=True), result])
    assert second.finish_reason == "stop"
    assert "23" in second.message.content and "fog" in second.message.content.lower()
