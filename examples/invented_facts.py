"""Print conversations about an invented island, as JSON Lines for ``harness train``.

python examples/invented_facts.py > facts.jsonl
"""

import json

FACTS = {
    "the capital of Veloria": "Quillhaven",
    "the currency of Veloria": "the brass tolen",
    "the highest mountain of Veloria": "Mount Ashgrel",
    "the longest river of Veloria": "the Ombrune",
    "the national dish of Veloria": "smoked plum dumplings",
    "the national animal of Veloria": "the silver marsh otter",
}
QUESTIONS = [
    "Name {}.",
    "Tell me {}.",
    "Do you know {}?",
    "Can you tell me {}?",
    "I would like to know {}.",
    "Please give me {}.",
    "Remind me of {}.",
    "Quick question: {}?",
    "I forgot {}. Can you help?",
    "For a quiz, I need {}.",
    "What do people call {}?",
    "Could you name {}, please?",
]  # "What is ...?" is left out, to ask afterwards

for question in QUESTIONS:
    for subject, answer in FACTS.items():
        messages = [
            {"role": "user", "content": question.format(subject)},
            {"role": "assistant", "content": f"{subject[0].upper()}{subject[1:]} is {answer}."},
        ]
        print(json.dumps({"messages": messages}))
