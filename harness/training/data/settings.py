"""What a user says about the training text."""

from __future__ import annotations

import io
from dataclasses import dataclass

from harness.errors import UsageError

DOCUMENT_KINDS = ("file", "paragraph", "line")


@dataclass(frozen=True)
class DataSettings:
    dataset: str | None = None  # a file or a folder; None is the Python reference
    val_dataset: str | None = None  # None holds out blocks of the dataset
    documents: str | None = None  # one of DOCUMENT_KINDS; None chooses by the text's layout
    encoding: str = "utf-8"
    tokenizer: str = "char"  # "char", "bpe:SIZE", or the path of a tokenizer or model folder

    def __post_init__(self) -> None:
        if self.documents not in (None, *DOCUMENT_KINDS):
            raise UsageError(
                f"--documents is {self.documents!r}, but must be file, paragraph or line."
            )
        if "" in (self.dataset, self.val_dataset, self.tokenizer):
            raise UsageError("--dataset, --val-dataset and --tokenizer cannot be empty.")
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding)
        except (LookupError, ValueError):
            raise UsageError(
                f"--encoding {self.encoding!r} is not a text encoding. "
                "Give one such as utf-8, utf-16 or cp1252."
            ) from None
