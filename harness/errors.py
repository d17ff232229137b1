"""Errors a user can act on. Each message names the cause and the remedy."""

__all__ = [
    "BackendError",
    "CheckpointError",
    "DownloadError",
    "HarnessError",
    "TokenizerError",
    "UsageError",
]


class HarnessError(Exception):
    """The base class of every error that llama-harness raises on purpose."""


class CheckpointError(HarnessError):
    """A model is missing, damaged, or of a kind that cannot be run."""


class TokenizerError(HarnessError):
    """A tokenizer is missing, damaged, or does not belong to the model."""


class DownloadError(HarnessError):
    """A file could not be fetched, or arrived damaged."""


class BackendError(HarnessError):
    """A backend is unknown, unavailable here, or out of resources."""


class UsageError(HarnessError, ValueError):
    """An argument or an input is not valid, or an object was used after it was closed."""


class PromptTooLong(UsageError):
    """The prompt does not fit the model's context."""


class TextTooLong(PromptTooLong):
    """A text to embed or rerank is past the model's limit. ``index`` counts texts from 0."""

    def __init__(self, index: int, limit: int, with_query: bool = False) -> None:
        super().__init__(index, limit, with_query)
        self.index, self.limit, self._with_query = index, limit, with_query

    def __str__(self) -> str:
        return (
            f"The text at index {self.index}{', with the query,' if self._with_query else ''} is "
            f"longer than this model's limit of {self.limit:,} tokens. Split it, or set truncate "
            "to true to use only its start."
        )
