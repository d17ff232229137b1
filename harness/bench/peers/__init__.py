"""Peers: other engines that ``bench`` times. Each is a library, a program or a running server."""

from __future__ import annotations

from typing import TYPE_CHECKING

from harness.errors import UsageError
from harness.hookspecs import hookimpl

if TYPE_CHECKING:
    from harness.bench.contracts import Peer

INT8_SUFFIX = "-int8"


@hookimpl
def harness_peers() -> list[Peer]:
    from harness.bench.peers.libraries import LlamaCpp, Peft, PyTorch, Transformers
    from harness.bench.peers.onnx_runtime import OnnxRuntime
    from harness.bench.peers.openvino import OpenVino

    return [
        LlamaCpp("llama.cpp", "float32"),
        LlamaCpp("llama.cpp" + INT8_SUFFIX, "int8"),
        OpenVino("openvino", "float32"),
        OpenVino("openvino" + INT8_SUFFIX, "int8"),
        OnnxRuntime("onnxruntime", "float32"),
        OnnxRuntime("onnxruntime" + INT8_SUFFIX, "int8"),
        Transformers(),
        PyTorch(),
        Peft(),
    ]


def parse_peer(spec: str) -> list[Peer]:
    """Parse a ``--peer`` value: an installed peer's ``NAME``, ``NAME=COMMAND`` or ``NAME=URL``.

    One value can give two peers, since llama.cpp is timed in both float32 and int8.
    """
    from harness import plugins
    from harness.bench.peers.llama2c import Llama2cProgram
    from harness.bench.peers.llama_programs import PROGRAMS, RunningServer
    from harness.ports.command import Template
    from harness.ports.program import find_program, mentions, split_command

    name, equals, text = spec.partition("=")
    name = name.strip()
    if not equals:
        installed = plugins.installed().peers()
        if named := [peer for peer in installed if peer.name in (name, name + INT8_SUFFIX)]:
            return named
        raise UsageError(
            f"There is no peer {name!r}. Choose from {', '.join(peer.name for peer in installed)}, "
            "or name a program as NAME=COMMAND, such as llama2.c=./run."
        )
    if not name or not name.isprintable():
        raise UsageError(f"The peer {spec!r} needs a printable name, as in llama2.c=./run.")
    if text.startswith(("http://", "https://")):
        return [RunningServer(name, text)]
    program, *arguments = split_command(text)
    command = [find_program(program), *arguments]
    for file_name, kind in PROGRAMS.items():
        if mentions(command, file_name):
            return [kind(name, "float32", command), kind(name + INT8_SUFFIX, "int8", command)]
    return [Llama2cProgram(name, Template.parse(text))]
