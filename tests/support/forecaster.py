"""Scripted replies for a server's process. They pass through the real constraint and parser."""

import json

from harness.model import Model
from support.replies import saying

KEY = "sesame"
THOUGHT, ANSWER = "The user wants the weather.", "It is sunny."
PLACE, FORECAST = {"city": "Paris, in France"}, {"sky": "sunny"}


def script(messages, tools, is_structured):
    """Call the weather tool if there is one, and answer once its result has come back."""
    names = [tool.get("function", tool)["name"] for tool in tools or []]
    has_result = any(it["role"] == "tool" and "sunny" in str(it["content"]) for it in messages)
    if "weather" in names and not has_result:
        call = {"name": "weather", "arguments": PLACE}
    elif "final_result" in names:  # Pydantic AI takes structured output through a tool.
        call = {"name": "final_result", "arguments": FORECAST}
    else:
        return json.dumps(FORECAST) if is_structured else ANSWER
    return f"<tool_call>\n{json.dumps(call)}\n</tool_call>"


def start():
    chat = Model.chat

    def scripted(model, messages, **keywords):
        text = script(messages, keywords["tools"], "schema" in keywords)
        if "think" in str(messages[-1]["content"]):
            text = f"<think>\n{THOUGHT}\n</think>\n\n{text}"
        return chat(model, messages, samplers=[saying(model.tokenizer, text)], **keywords)

    Model.chat = scripted
