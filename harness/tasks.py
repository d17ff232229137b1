"""What a model is for, and the one refusal for asking it to do something else."""

from __future__ import annotations

from typing import Any, Generic, Literal, TypeVar, cast

from harness.errors import UsageError

Task = Literal["generate", "embed", "rerank"]
T = TypeVar("T")

# For each task: the kind of model, what it does, how to use it, and one from the catalogue.
_WORDING: dict[Task, tuple[str, str, str, str]] = {
    "generate": (
        "a text generator",
        "generate or score text, or be trained, traced or converted",
        "`harness run`, model.chat or /v1/chat/completions",
        "smollm2-135m",
    ),
    "embed": (
        "an embedding model",
        "embed texts",
        "`harness embed`, model.embed or /v1/embeddings",
        "all-minilm-l6-v2",
    ),
    "rerank": ("a reranker", "rerank texts", "model.rerank or /v1/rerank", "ms-marco-minilm-l6-v2"),
}


def wrong_task(own: Task, wanted: Task) -> UsageError:
    (kind, _, use, _), (other_kind, action, _, example) = _WORDING[own], _WORDING[wanted]
    return UsageError(
        f"This model is {kind}, so it cannot {action}. Use it with {use}, or choose "
        f"{other_kind}, such as {example}."
    )


class OnlyFor(Generic[T]):
    """An attribute that only the models of one task set. Reading it on any other model refuses.

    It has no ``__set__``, so an instance's own value hides it and costs nothing to read.
    """

    def __init__(self, task: Task) -> None:
        self._task = task

    def __get__(self, model: Any, owner: type | None = None) -> T:
        if model is None:
            return cast(T, self)
        raise wrong_task(model.task, self._task)
