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
    """Base of every error that llama-harness raises on purpose."""


class CheckpointError(HarnessError):
    """A model is missing, damaged, or of a kind that cannot be run."""


class TokenizerError(HarnessError):
    """A tokenizer is missing, damaged, or does not belong to the model."""


class DownloadError(HarnessError):
    """A file could not be fetched, or arrived damaged."""


class BackendError(HarnessError):
    """A backend is unknown, unavailable here, or out of resources."""


class UsageError(HarnessError, ValueError):
    """An argument is out of range, or an object was used after it was closed."""


class PromptTooLong(UsageError):
    """The prompt does not fit the model's context."""
