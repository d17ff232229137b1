"""What a user says about the training text."""

from __future__ import annotations

import io
from dataclasses import dataclass
from typing import Literal

from harness.errors import UsageError

DOCUMENT_KINDS = ("file", "paragraph", "line")

Places = str | tuple[str, ...] | None  # a file or a folder, or several


def listed(places: Places) -> tuple[str, ...]:
    return (places,) if isinstance(places, str) else places or ()


@dataclass(frozen=True)
class DataSettings:
    dataset: Places = None  # None is the Python reference
    val_dataset: Places = None  # None holds out blocks of the dataset
    documents: str | None = None  # one of DOCUMENT_KINDS; None chooses by the text's layout
    encoding: str = "utf-8"
    tokenizer: str = "char"  # "char", "bpe:SIZE", or the path of a tokenizer or model folder
    template: str | None = None  # a chat template, in place of the tokenizer's
    order: Literal["random", "even"] = "random"  # of a text's windows
    data_rules: Literal[1, 2] = 2  # a run keeps those that it began with, and so its ids

    @property
    def first_rules(self) -> bool:
        return self.data_rules == 1

    def __post_init__(self) -> None:
        if self.documents not in (None, *DOCUMENT_KINDS):
            raise UsageError(
                f"--documents is {self.documents!r}, but must be file, paragraph or line."
            )
        if "" in (*listed(self.dataset), *listed(self.val_dataset), self.tokenizer, self.template):
            raise UsageError(
                "--dataset, --val-dataset, --tokenizer and --template cannot be empty."
            )
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding)
        except (LookupError, ValueError):
            raise UsageError(
                f"--encoding {self.encoding!r} is not a text encoding. "
                "Give one such as utf-8, utf-16 or cp1252."
            ) from None
