"""Where a port runs. Many read ``tokenizer.bin`` from there, and the user's must stay as it is."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from harness.files.atomic import atomic_write
from harness.ports.template import Template

TOKENIZER = "tokenizer.bin"


def working_folder(template: Template, tokenizer: Path, scratch: Path) -> Path:
    """The port's own folder, or a likeness of it under ``scratch`` that holds this tokenizer.

    Links keep every relative path working, even one that no argument spells, such as a class path.
    """
    if template.takes("tokenizer"):
        return template.folder
    folder, contents = scratch / "work", tokenizer.read_bytes()
    folder.mkdir(exist_ok=True)
    for place in (folder, scratch):  # a port in a subfolder of llama2.c reads ../tokenizer.bin
        with atomic_write(place / TOKENIZER) as file:
            file.write(contents)
    for entry in template.folder.iterdir():
        with suppress(FileExistsError):
            (folder / entry.name).symlink_to(entry)
    return folder
