"""What a conversion may replace."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path

from harness.errors import UsageError
from harness.formats import huggingface
from harness.sources import runs
from harness.text.description import OTHER_TEMPLATES

# What a Hugging Face folder may hold and still be replaced.
_MODEL_FILE = re.compile(
    r"(generation_|tokenizer_)?config\.json|model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
    r"|tokenizer\.(json|model|bin)|(special_tokens_map|added_tokens)\.json|chat_template\.j\w+"
    f"|{OTHER_TEMPLATES}"
)


def require_room(
    destination: Path, format: str, beside: Mapping[Path, bytes], sources: list[Path], force: bool
) -> None:
    """Refuse to replace the files being read, and anything else unless ``force`` is set."""
    read = [file for source in sources for file in _model_files(source)]
    if run := runs.run_that_saves_to(destination):
        raise UsageError(f"{destination} is where the run {run} saves. Write elsewhere.")
    for path in filter(Path.exists, [destination, *beside]):
        if path.is_file() and path in beside and path.read_bytes() == beside[path]:
            continue
        if path.is_dir() != (format == "hf"):
            found, wanted = ("folder", "file") if path.is_dir() else ("file", "folder")
            raise UsageError(f"{path} is a {found}, but {format} is a {wanted}. Rename.")
        replaced = sorted(path.iterdir()) if path.is_dir() else [path]
        if any(old.exists() and old.samefile(file) for old in replaced for file in read):
            raise UsageError(f"Writing {path} would replace the source. Choose another name.")
        if path.is_dir() and (others := set(replaced) - set(_model_files(path))):
            raise UsageError(
                f"{path} holds {min(others).name}, which is no part of a model and would be "
                "lost. Name a new or empty folder."
            )
        if replaced and not force:
            raise UsageError(f"{path} exists. Choose another name, or replace it with --force.")


def _model_files(path: Path) -> list[Path]:
    folder = huggingface.folder_of(path)
    inside = (
        [] if folder is None else [f for f in folder.iterdir() if _MODEL_FILE.fullmatch(f.name)]
    )
    return [file for file in (path, *inside) if file.is_file() or file.name == OTHER_TEMPLATES]
