"""A ports file: the TOML list of ports that ``--ports`` names."""

from __future__ import annotations

import tomllib
from dataclasses import dataclass
from pathlib import Path

import msgspec

from harness.errors import UsageError
from harness.files.reading import read_text
from harness.ports.template import Template

REMEDY = "Give each port a [[port]] table with name and command, and perhaps language and folder."


@dataclass(frozen=True)
class Port:
    name: str
    language: str
    template: Template


class _Entry(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    command: str
    language: str = ""
    folder: str = "."


class _File(msgspec.Struct, forbid_unknown_fields=True):
    port: list[_Entry] = []


def read_ports(path: Path) -> list[Port]:
    try:
        entries = msgspec.convert(tomllib.loads(read_text(path, UsageError)), _File).port
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}. {REMEDY}") from None
    except msgspec.ValidationError as error:
        raise UsageError(f"{path} is not a ports file: {error}. {REMEDY}") from None
    if not entries:
        raise UsageError(f"{path} lists no port. {REMEDY}")
    ports: dict[str, Port] = {}
    for entry in entries:
        name = " ".join(entry.name.split())
        if not name or name in ports:
            raise UsageError(f"{path} has a port named {name!r}. Give each its own name.")
        try:
            folder = path.parent / Path(entry.folder).expanduser()
            template = Template.parse(entry.command, folder)
        except (UsageError, RuntimeError) as error:  # the second is for an unknown ~user
            raise UsageError(f"{path}, port {name}: {error}") from None
        ports[name] = Port(name, entry.language.strip(), template)
    return list(ports.values())
