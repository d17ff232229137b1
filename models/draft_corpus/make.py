"""Writes corpus.txt.gz, the model-written text that draft tokens come from. See README.md."""

import gzip
import random
from collections.abc import Iterator
from pathlib import Path

import harness

REPLIES = {"smollm2-135m": 2586, "smollm2-360m": 1260}
SETTINGS = {"max_tokens": 200, "temperature": 0.6, "top_p": 0.9, "repetition_penalty": 1.0}

SUBJECTS = """
    volcanoes; photosynthesis; gravity; electricity; black holes; the water cycle; evolution; DNA;
    earthquakes; magnets; sound waves; the human heart; the brain; climate change; solar panels;
    batteries; the Moon; ocean currents; honeybees; whales; rainforests; chemical reactions; atoms;
    ancient Egypt; the Silk Road; the printing press; the Industrial Revolution; the Cold War;
    the Renaissance; the Vikings; the Ottoman Empire; the First World War; the space race; the Maya;
    democracy; contract law; inflation; interest rates; supply and demand; taxes; the stock market;
    insurance; marketing; project management; remote work; customer service; supply chains;
    machine learning; the internet; databases; encryption; cloud computing; operating systems;
    smartphones; electric cars; social media; video games; robots; sleep; nutrition; exercise;
    stress; memory; friendship; parenting; meditation; jazz; painting; poetry; cinema; architecture;
    photography; chess; football; mythology; ethics; language; education; farming; recycling; tea;
    probability; geometry; algebra; calculus; statistics; Japan; Brazil; Canada; India; Kenya
"""
GOALS = """
    save money; learn Spanish; prepare for a job interview; run a marathon; start a small business;
    grow tomatoes; buy a used car; move to a new city; study for an exam; give a presentation;
    bake bread; cook rice; make pancakes; roast a chicken; make a chocolate cake; cook pasta;
    paint a room; fix a flat tyre; choose a laptop; rent a flat; learn the guitar; sleep better;
    organise a wedding; travel on a budget; go camping; spend a week in Portugal; lose weight;
    write a novel; manage my time; ask for a raise; look after a cat; make new friends; buy a house
"""
PROGRAMS = """
    reverses a string; checks whether a number is prime; finds the largest item in an array;
    removes duplicates; computes a factorial; does a binary search; reads a CSV file; parses a date;
    validates an email address; flattens nested data; transposes a matrix; checks for a palindrome;
    computes an average; implements a stack; implements a queue; walks a binary tree;
    retries a call; finds the shortest path in a graph; sends an HTTP request; saves data as JSON;
    sorts by a key; generates Fibonacci numbers; converts temperatures; models a bank account;
    caches results; lists the files in a folder; queries a database; groups records by a field;
    makes a password
"""
LANGUAGES = "Python; Python; Python; Python; JavaScript; JavaScript; Java; C; C++; Go; Rust"
PEOPLE = """
    a young girl; an old man; a teacher; a doctor; a detective; a farmer; a robot; a little boy;
    a scientist; two sisters; a king; a dragon; a rabbit; a musician; a sailor; an astronaut
"""
OCCASIONS = """
    to thank a colleague; to apply for a job; to ask for a refund; to invite a friend to dinner;
    to move a meeting; to apologise for a delay; to follow up with a client; to ask for time off;
    to introduce a new product; to decline an offer; to complain about a delivery; to a professor
"""
RECORDS = """
    a user; a product; an order; a book; an employee; a film; a weather report; a calendar event;
    an invoice; an API error; a blog post; a flight; a student; a restaurant; a support ticket
"""
REQUESTS = """
    Explain {subject} in simple terms.
    What should everyone know about {subject}?
    Why does the subject of {subject} matter?
    Give a short history of {subject}.
    List five facts about {subject}.
    Compare {subject} and {other}.
    What is the link between {subject} and {other}?
    Write the opening of an essay on {subject}.
    Summarise the main ideas of {subject}.
    What are the advantages and disadvantages of {subject}?
    Tell me about {subject}.
    Write a poem about {subject}.
    How do I {goal}?
    I want to {goal}. Can you give me some tips?
    Give me step-by-step instructions to {goal}.
    What mistakes do people make when they {goal}?
    Hi! I am trying to {goal}, and I feel stuck. Any advice?
    Write {language} code that {program}.
    Show me a {language} function that {program}, with an example.
    How would you write a {language} program that {program}? Explain the code.
    Write unit tests for {language} code that {program}.
    Write an SQL table and a query for {record}.
    Tell a story about {person} and {subject}.
    Write a tale in which {person} tries to {goal}.
    Write a dialogue in which {person} asks about {subject}.
    Draft a letter {occasion}.
    Draft a polite message {occasion}, mentioning {subject}.
    Give an example of {record} as JSON.
    Write a JSON schema for {record}.
    Reply with a JSON array of three items about {subject}.
    A shop sells {a} boxes at ${b} each, with a discount of {c}%. What is the total? Explain.
    Solve {a}x + {b} = {c}, step by step.
    A field is {a} metres by {b} metres. Find its area and perimeter.
    Make up a word problem with the numbers {a} and {b}, and solve it.
"""


def items(text: str) -> list[str]:
    return [" ".join(item.split()) for item in text.split(";")]


def prompts(count: int, seed: str) -> Iterator[str]:
    draw, requests = random.Random(seed), REQUESTS.strip().splitlines()
    lists = {"subject": SUBJECTS, "other": SUBJECTS, "goal": GOALS, "program": PROGRAMS}
    lists |= {"language": LANGUAGES, "person": PEOPLE, "occasion": OCCASIONS, "record": RECORDS}
    for _ in range(count):
        words = {name: draw.choice(items(text)) for name, text in lists.items()}
        numbers = {name: draw.randint(2, 60) for name in "abc"}
        yield draw.choice(requests).strip().format(**words, **numbers)


def replies(name: str, threads: int | None = None) -> Iterator[str]:
    rows = ({"prompt": prompt} for prompt in prompts(REPLIES[name], name))
    with harness.load(name, "quant_int8", threads=threads, cache="float16") as model:
        for done in model.stream_batch(rows, chat=True, batch_size=32, seed=0, **SETTINGS):
            yield done.text


if __name__ == "__main__":
    text = "\f".join(reply for name in REPLIES for reply in replies(name))
    Path(__file__).with_name("corpus.txt.gz").write_bytes(gzip.compress(text.encode(), mtime=0))
