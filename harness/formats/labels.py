"""What a tuned classifier records: its labels, and how it was prompted in training.

It is one JSON object: a file in a model's or an adapter's folder, or a string in GGUF metadata.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from harness.errors import CheckpointError
from harness.files.atomic import write_file
from harness.files.reading import parse_json, read_json
from harness.formats.huggingface import folder_of

LABELS_FILE, GGUF_KEY, VERSION = "harness_labels.json", "llama_harness.labels", 1


class LabelRecord(NamedTuple):
    labels: tuple[str, ...]
    input_column: str | None = None
    output_column: str | None = None
    system: str | None = None

    @property
    def prompting(self) -> tuple[str | None, str | None, str | None]:
        return self.input_column, self.output_column, self.system

    def as_json(self) -> str:
        return json.dumps({"version": VERSION, **self._asdict()}, indent=1)

    def write(self, folder: Path) -> None:
        write_file(folder / LABELS_FILE, f"{self.as_json()}\n".encode())


def read_labels(path: Path, metadata: Mapping[str, Any] | None) -> LabelRecord | None:
    """Return the record of a model or an adapter, if any. ``metadata`` is a GGUF file's."""
    if folder := folder_of(path):
        file = folder / LABELS_FILE
        return _checked(read_json(file, CheckpointError), file) if file.exists() else None
    if metadata and GGUF_KEY in metadata:
        return _checked(parse_json(str(metadata[GGUF_KEY]), path, CheckpointError), path)
    return None


def _checked(fields: Mapping[str, Any], path: Path) -> LabelRecord:
    version, labels = fields.get("version"), fields.get("labels")
    if type(version) is int and version > VERSION:
        raise CheckpointError(f"{path} was written by a later llama-harness. Upgrade it.")
    prompting = [fields.get(name) for name in LabelRecord._fields[1:]]
    if not (
        version == VERSION
        and isinstance(labels, list)
        and all(isinstance(it, str) and it.strip() for it in labels)
        and 0 < len(labels) == len(set(labels))
        and all(isinstance(it, str | None) for it in prompting)
    ):
        raise CheckpointError(
            f'The labels in {path} are damaged: they need a "version" of {VERSION}, different '
            'texts as "labels", and text or null in the other fields. Restore the file.'
        )
    return LabelRecord(tuple(labels), *prompting)
