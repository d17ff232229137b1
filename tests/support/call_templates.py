"""Small chat templates, one for each way in which real ones write tool calls and reasoning.

Each comes with its special tokens, and with CALLS spelt out by hand in its format.
"""

from typing import NamedTuple

from support.replies import tool

TEXT = {"type": "string"}
PLACE = {"type": "object", "properties": {"x": {"type": "number"}, "unit": {"enum": ["m", "km"]}}}
TOOLS = [
    tool(
        "note",
        ["text"],
        text=TEXT,
        urgent={"type": "boolean"},
        tags={"type": "array", "items": TEXT},
        where=PLACE,
    ),
    tool("note_all"),
]
# The keys are in another order than the schema's, and the text looks like a number.
NOTE = {"tags": ["a, b", "ü"], "text": "12", "urgent": True, "where": {"unit": "km", "x": 1.5}}
CALLS = [("note", NOTE), ("note_all", {})]
_JSON = '{"tags": ["a, b", "ü"], "text": "12", "urgent": true, "where": {"unit": "km", "x": 1.5}}'


class Format(NamedTuple):
    template: str
    tokens: list[str]
    spelt: str


def template(calls="", reasoning="", system="{{ tools | tojson if tools }}", prompt=""):
    """``calls`` is Jinja for a message's calls, each of which is ``c`` with the function ``f``."""
    return (
        f"{system}{{% for m in messages %}}<|im_start|>{{{{ m.role }}}}{{{{ m.name }}}}\n"
        f"{{% if m.reasoning_content %}}{reasoning}{{% endif %}}{{{{ m.content }}}}"
        f"{{% for c in m.tool_calls %}}{{% set f = c.function %}}{calls}{{% endfor %}}"
        "<|im_end|>{% endfor %}"
        f"{{% if add_generation_prompt %}}<|im_start|>assistant\n{prompt}{{% endif %}}"
    )


THINK = "<think>\n{{ m.reasoning_content }}\n</think>\n\n"
_NEWLINE = "{{ '\\n' if not loop.first }}"
_GEMMA_VALUE = """{% macro value(v) %}{% if v is string %}<escape>{{ v }}<escape>\
{% elif v is mapping %}{{ '{' }}{% for k in v %}{{ ',' if not loop.first }}{{ k }}:\
{{ value(v[k]) }}{% endfor %}}{% elif v is sequence %}[{% for x in v %}\
{{ ',' if not loop.first }}{{ value(x) }}{% endfor %}]{% else %}{{ v | tojson }}{% endif %}\
{% endmacro %}"""

FORMATS = {
    "hermes": Format(
        template(_NEWLINE + "<tool_call>\n{{ f | tojson }}\n</tool_call>", THINK),
        [],
        f'<tool_call>\n{{"name": "note", "arguments": {_JSON}}}\n</tool_call>\n'
        '<tool_call>\n{"name": "note_all", "arguments": {}}\n</tool_call>',
    ),
    "no tools": Format(
        template(system=""),
        [],
        f'<tool_call>\n{{"name": "note", "arguments": {_JSON}}}\n</tool_call>\n'
        '<tool_call>\n{"name": "note_all", "arguments": {}}\n</tool_call>',
    ),
    "bare json": Format(
        template(
            "{{ raise_exception('One call only') if loop.length > 1 }}"
            '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'
        ),
        ["<|python_tag|>"],
        f'{{"name": "note", "parameters": {_JSON}}}',
    ),
    "list with ids": Format(
        template(
            "{{ raise_exception('Bad id') if c.id | length != 9 }}"
            "{{ '[TOOL_CALLS][' if loop.first else ', ' }}"
            '{{ (f | tojson)[:-1] }}, "id": "{{ c.id }}"}{{ "]" if loop.last }}'
        ),
        ["[TOOL_CALLS]"],
        f'[TOOL_CALLS][{{"name": "note", "arguments": {_JSON}, "id": "callid000"}}, '
        '{"name": "note_all", "arguments": {}, "id": "callid001"}]',
    ),
    "name, id, arguments": Format(
        template("[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]{{ f.arguments | tojson }}"),
        ["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"],
        f"[TOOL_CALLS]note[CALL_ID]callid000[ARGS]{_JSON}"
        "[TOOL_CALLS]note_all[CALL_ID]callid001[ARGS]{}",
    ),
    "described, not written": Format(
        template(system="{% if tools %}Use <|tool_call|>. {{ tools | tojson }}{% endif %}"),
        ["<|tool_call|>"],
        f'<|tool_call|>[{{"name": "note", "arguments": {_JSON}}}, '
        '{"name": "note_all", "arguments": {}}]',
    ),
    "xml": Format(
        template(
            _NEWLINE + "<tool_call>\n<function={{ f.name }}>\n"
            "{% for k, v in f.arguments.items() %}<parameter={{ k }}>\n"
            "{{ v | tojson if v is iterable and v is not string else v }}\n</parameter>\n"
            "{% endfor %}</function>\n</tool_call>"
        ),
        [],
        '<tool_call>\n<function=note>\n<parameter=tags>\n["a, b", "ü"]\n</parameter>\n'
        "<parameter=text>\n12\n</parameter>\n<parameter=urgent>\nTrue\n</parameter>\n"
        '<parameter=where>\n{"unit": "km", "x": 1.5}\n</parameter>\n</function>\n</tool_call>\n'
        "<tool_call>\n<function=note_all>\n</function>\n</tool_call>",
    ),
    "gemma": Format(
        _GEMMA_VALUE
        + template(
            "<start_function_call>call:{{ f.name }}{{ value(f.arguments) }}<end_function_call>"
            "{{ '<start_function_response>' if loop.last }}"
        ),
        ["<start_function_call>", "<end_function_call>", "<escape>", "<start_function_response>"],
        "<start_function_call>call:note{tags:[<escape>a, b<escape>,<escape>ü<escape>],"
        "text:<escape>12<escape>,urgent:true,where:{unit:<escape>km<escape>,x:1.5}}"
        "<end_function_call><start_function_call>call:note_all{}<end_function_call>",
    ),
    "python": Format(
        template(),
        ["<|tool_call_start|>", "<|tool_call_end|>"],
        "<|tool_call_start|>[note(tags=['a, b', 'ü'], text=\"12\", urgent=True, "
        "where={'unit': 'km', 'x': 1.5}), note_all()]<|tool_call_end|>",
    ),
    "python, unescaped": Format(
        template(
            "{{ '<|tool_call_start|>[' if loop.first else ', ' }}{{ f.name }}("
            "{% for k, v in f.arguments.items() %}{{ ', ' if not loop.first }}{{ k }}="
            "{% if v is string %}'{{ v }}'{% else %}{{ v }}{% endif %}{% endfor %})"
            "{{ ']<|tool_call_end|>' if loop.last }}"
        ),
        ["<|tool_call_start|>", "<|tool_call_end|>"],
        "<|tool_call_start|>[note(tags=['a, b', 'ü'], text='12', urgent=True, "
        "where={'unit': 'km', 'x': 1.5}), note_all()]<|tool_call_end|>",
    ),
}
