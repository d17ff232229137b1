"""The generate workload: its prompts, and a backend's replies to them."""

from __future__ import annotations

import time
import tomllib
from functools import cache
from importlib import resources
from typing import Any

from harness.bench.contracts import Guesses, Task, Timing, Unsupported, Workload
from harness.checkpoint import Config
from harness.contracts import Engine
from harness.generation.continuation import Continuation
from harness.generation.scheduler import Scheduler
from harness.generation.settings import checked
from harness.generation.speculation import Speculator
from harness.text.chat import chat_ids, is_chat_model
from harness.text.tokenizer import Tokenizer

TOP_P = 0.9


@cache
def _prompts() -> dict[str, Any]:
    return tomllib.loads(resources.files(__package__).joinpath("prompts.toml").read_text("utf-8"))


def questions() -> list[str]:
    return list(_prompts()["questions"])


def prompt_count(task: Task) -> int:
    return len(_prompts()[task])


def prompt_for(workload: Workload, tokenizer: Tokenizer, config: Config) -> list[int]:
    """In the model's chat template, if it is a chat model."""
    assert workload.task
    index = workload.prompt
    text = _prompts()["warm_up"] if index is None else _prompts()[workload.task][index]
    if is_chat_model(tokenizer):
        ids = chat_ids(tokenizer, [{"role": "user", "content": text}])
    else:
        ids = tokenizer.encode(text)
    if len(ids) >= config.seq_len:
        raise Unsupported(f"a prompt of {len(ids)} tokens does not fit in the model's context")
    return ids


def timed_reply(
    engine: Engine, speculator: Speculator | None, tokenizer: Tokenizer, workload: Workload
) -> tuple[Timing, Guesses]:
    """From the first token to the last, sampling and decoding to text included."""
    settings = {"temperature": workload.temperature, "top_p": TOP_P, "seed": workload.seed}
    settings["max_tokens"] = workload.length
    prompt = prompt_for(workload, tokenizer, engine.config)
    reply = Continuation(prompt, checked(settings), tokenizer, engine.config, reply=True)
    scheduler = Scheduler(engine, speculator=speculator)
    request, times = scheduler.submit(reply), []
    while not request.finished:
        times += [time.perf_counter() for _ in scheduler.step()]
    if request.error:
        raise request.take_error()
    timing = Timing(len(times) - 1, times[-1] - times[0], own_clock=False)
    return timing, Guesses(reply.guesses, reply.guesses_kept)
