"""Builds the C backends as one abi3 extension. Everything else is in pyproject.toml.

With no working compiler they are left out, unless HARNESS_REQUIRE_C is set. A compiler that
lacks an instruction set loses only those kernels. An error in our own code always stops the build.

HARNESS_WINDOWS_PYTHON names the folder of a Python for Windows, to build for that from elsewhere.
"""

import os
import platform
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from cffi import FFI
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError

if sys.platform == "darwin":
    # A universal Python would compile each instruction set's files for both architectures.
    os.environ.setdefault("ARCHFLAGS", f"-arch {platform.machine()}")

MODULE = "harness_backends.native._native"
# What Python sees. Each header is plain enough for cffi to read.
NATIVE = Path("backends/native")
HEADERS = ["api.h", *sorted(header.name for header in NATIVE.glob("*_api.h"))]
WINDOWS_PYTHON = os.environ.get("HARNESS_WINDOWS_PYTHON")
if sys.platform == "win32":
    WINDOWS_PYTHON = sys.base_prefix

# No contraction: a multiply-add is fused where the source says so and nowhere else, which
# bit-identical logits depend on.
FLAGS = ["-O3", "-g0", "-std=gnu11", "-ffp-contract=off", "-fno-math-errno"]
FLAGS += ["-fvisibility=hidden", "-Wall", "-Wextra"]
# Without this, gcc ignores the pragma that unrolls training's tiles. clang has no use for it.
FLAGS += ["--param=max-average-unrolled-insns=400", "-Wno-unused-command-line-argument"]


class InstructionSet(NamedTuple):
    machine: str
    flags: list[str]
    instruction: str  # to try, since the assembler may be older than the compiler


# A file named *_<set>.c is compiled with that set's flags, and only for its architecture.
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f"]
YMM, ZMM = "%ymm0, %ymm0, %ymm0", "%zmm0, %zmm0, %zmm0"
INSTRUCTION_SETS = {
    "avx2": InstructionSet("x86_64", AVX2, f"vpaddd {YMM}"),
    "avx_vnni": InstructionSet("x86_64", [*AVX2, "-mavxvnni"], f"{{vex}} vpdpbusd {YMM}"),
    "avx512": InstructionSet("x86_64", AVX512, f"vpaddd {ZMM}"),
    "vnni": InstructionSet("x86_64", [*AVX512, "-mavx512bw", "-mavx512vnni"], f"vpdpbusd {ZMM}"),
    "bf16": InstructionSet("x86_64", [*AVX512, "-mavx512bw", "-mavx512bf16"], f"vdpbf16ps {ZMM}"),
    "neon": InstructionSet("aarch64", [], "nop"),
    "dotprod": InstructionSet(
        "aarch64", ["-march=armv8.2-a+dotprod"], "sdot v0.4s, v0.16b, v0.16b"
    ),
}
MACHINE = platform.machine().lower().replace("arm64", "aarch64").replace("amd64", "x86_64")

# Compiling this tells a missing compiler or header from an error in our own code.
TRIAL = """
#include <Python.h>
#include <stdatomic.h>
#include <string.h>
int trial(void) { return 0; }
"""


def instruction_set_of(source: Path) -> str | None:
    names = [name for name in INSTRUCTION_SETS if source.stem.endswith(f"_{name}")]
    return max(names, key=len, default=None)


class BuildNative(build_ext):
    def build_extension(self, extension: Extension) -> None:
        Path(self.get_ext_fullpath(MODULE)).unlink(missing_ok=True)  # from an earlier build
        try:
            self.try_compiler()
        except CCompilerError as error:
            if os.environ.get("HARNESS_REQUIRE_C"):
                sys.exit(f"HARNESS_REQUIRE_C is set, but no C compiler works: {error}")
            self.warn(f"No C compiler works, so the C backends are left out: {error}")
            extension.optional = True
            return
        sets = [name for name, known in INSTRUCTION_SETS.items() if known.machine == MACHINE]
        lacking = [name for name in sets if not self.can_compile(name)]
        common = [*FLAGS, "-DLEFT_OUT=" + "|".join(["0", *lacking]).upper()]  # for dispatch.c
        flags = {
            name: common + INSTRUCTION_SETS[name].flags for name in sets if name not in lacking
        }
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            jobs = [
                pool.submit(self.compile, source, flags[name] if name else common)
                for source in sorted(Path("backends").rglob("*.c"))
                if (name := instruction_set_of(source)) in (None, *flags)
            ]
            for job in jobs:
                extension.extra_objects += job.result()
        extension.sources = [self.write_bindings()]
        self.link(extension)

    def try_compiler(self) -> None:
        self.link_trial(self.compile_trial(TRIAL, []))

    def can_compile(self, name: str) -> bool:
        _, flags, instruction = INSTRUCTION_SETS[name]
        try:
            self.compile_trial(f'void trial(void) {{ __asm__("{instruction}"); }}\n', flags)
        except CCompilerError as error:
            self.warn(f"The {name} kernels need a newer compiler, and are left out: {error}")
            return False
        return True

    def compile_trial(self, code: str, flags: list[str]) -> list[str]:
        source = Path(self.build_temp, "trial.c")
        source.parent.mkdir(parents=True, exist_ok=True)
        source.write_text(code)
        return self.compile(source, FLAGS + flags)

    def compile(self, source: Path, flags: list[str]) -> list[str]:
        return self.compiler.compile(
            [str(source)], self.build_temp, extra_postargs=[*flags, "-pthread"]
        )

    def link_trial(self, objects: list[str]) -> None:
        self.compiler.link_shared_object(objects, "trial.so", self.build_temp, libraries=["m"])

    def link(self, extension: Extension) -> None:
        super().build_extension(extension)

    def write_bindings(self) -> str:
        ffi = FFI()
        for header in HEADERS:
            ffi.cdef(re.sub(r"#(pragma|include).*", "", (NATIVE / header).read_text()))
        ffi.set_source(MODULE, "".join(f'#include "{header}"\n' for header in HEADERS))
        path = str(Path(self.build_temp, "bindings.c"))
        ffi.emit_c_code(path)
        return path


class BuildForWindows(BuildNative):
    """Calls clang directly: setuptools would choose MSVC, which lacks the vector extensions."""

    def get_ext_filename(self, fullname: str) -> str:
        return str(Path(*fullname.split(".")).with_suffix(".pyd"))

    def compile(self, source: Path, flags: list[str]) -> list[str]:
        output = Path(self.build_temp, "_".join(source.parts[-2:]) + ".o")
        self.clang("-c", source, "-o", output, f"-I{WINDOWS_PYTHON}/include", *flags)
        return [str(output)]

    def link_trial(self, objects: list[str]) -> None:
        self.link_library(objects, Path(self.build_temp, "trial.pyd"))

    def link(self, extension: Extension) -> None:
        bindings = self.compile(Path(extension.sources[0]), ["-O2", "-w", f"-I{NATIVE}"])
        self.link_library(bindings + extension.extra_objects, Path(self.get_ext_fullpath(MODULE)))

    def link_library(self, objects: list[str], output: Path) -> None:
        output.parent.mkdir(parents=True, exist_ok=True)
        python = Path(WINDOWS_PYTHON, "libs", "python3.lib")
        self.clang("-shared", "-o", output, *objects, python, f"-L{python.parent}", "-lucrt")

    def clang(self, *arguments: str | Path) -> None:
        settings = f"{os.environ.get('CC', 'clang')} {os.environ.get('CFLAGS', '')}"
        try:
            subprocess.run([*shlex.split(settings.replace("\\", "/")), *arguments], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise CCompilerError(error) from None


setup(
    ext_modules=[
        Extension(
            MODULE,
            sources=[],
            include_dirs=[str(NATIVE)],
            libraries=["m"],
            extra_link_args=["-pthread"],
            py_limited_api=True,
        )
    ],
    cmdclass={"build_ext": BuildForWindows if WINDOWS_PYTHON else BuildNative},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
