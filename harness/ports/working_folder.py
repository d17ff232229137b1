"""Where a port runs. Many read ``tokenizer.bin`` from there, and the user's must stay as it is."""

from __future__ import annotations

import os
from pathlib import Path

from harness.files.atomic import atomic_write
from harness.ports.template import Template
from harness.system.file_system import link_or_copy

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
        if not os.path.lexists(folder / entry.name):
            link_or_copy(folder / entry.name, entry)
    return folder
