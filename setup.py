"""Builds the C backends as one abi3 extension. Everything else is in pyproject.toml.

With no working compiler they are left out, unless HARNESS_REQUIRE_C is set. With one, an error in
our own code always stops the build.
"""

import os
import platform
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cffi import FFI
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError

if sys.platform == "win32":
    sys.exit("llama-harness needs Linux or macOS. On Windows, install it inside WSL 2.")
if sys.platform == "darwin":
    # A universal Python would compile each instruction set's files for both architectures.
    os.environ.setdefault("ARCHFLAGS", f"-arch {platform.machine()}")

MODULE = "harness_backends.native._native"
API = Path("backends/native/api.h")

# No contraction: a multiply-add is fused where the source says so and nowhere else, which
# bit-identical logits depend on.
FLAGS = ["-O3", "-g0", "-std=gnu11", "-ffp-contract=off", "-fno-math-errno", "-pthread"]
FLAGS += ["-fvisibility=hidden", "-Wall", "-Wextra"]
# Without this, gcc ignores the pragma that unrolls training's tiles. clang has no use for it.
FLAGS += ["--param=max-average-unrolled-insns=400", "-Wno-unused-command-line-argument"]

# A file named *_<set>.c is compiled with that set's flags, and only for its architecture.
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
INSTRUCTION_SETS = {
    "avx2": ("x86_64", AVX2),
    "avx512": ("x86_64", [*AVX2, "-mavx512f"]),
    "vnni": ("x86_64", [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512vnni"]),
    "bf16": ("x86_64", [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512bf16"]),
    "neon": ("aarch64", []),
    "dotprod": ("aarch64", ["-march=armv8.2-a+dotprod"]),
}
MACHINE = platform.machine().replace("arm64", "aarch64").replace("amd64", "x86_64")

# Needs all that the real code needs from the system, and none of the real code.
TRIAL = """
#include <Python.h>
#include <pthread.h>
#include <stdatomic.h>
int trial(void) { return 0; }
"""


def flags_for(instruction_set: str) -> list[str] | None:
    """None if it belongs to another architecture."""
    machine, flags = INSTRUCTION_SETS.get(instruction_set, (MACHINE, []))
    return FLAGS + flags if machine == MACHINE else None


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
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            for objects in pool.map(self.compile, sorted(Path("backends").rglob("*.c"))):
                extension.extra_objects += objects
        extension.sources = [self.write_bindings()]
        super().build_extension(extension)

    def try_compiler(self) -> None:
        source = Path(self.build_temp, "trial.c")
        source.parent.mkdir(parents=True, exist_ok=True)
        source.write_text(TRIAL)
        flags = [flag for name in INSTRUCTION_SETS for flag in flags_for(name) or []]
        objects = self.compiler.compile([str(source)], self.build_temp, extra_postargs=flags)
        self.compiler.link_shared_object(objects, "trial.so", self.build_temp, libraries=["m"])

    def compile(self, source: Path) -> list[str]:
        if flags := flags_for(source.stem.rpartition("_")[2]):
            return self.compiler.compile([str(source)], self.build_temp, extra_postargs=flags)
        return []

    def write_bindings(self) -> str:
        ffi = FFI()
        ffi.cdef(re.sub(r"#(pragma|include).*", "", API.read_text()))
        ffi.set_source(MODULE, f'#include "{API.name}"')
        path = str(Path(self.build_temp, "bindings.c"))
        ffi.emit_c_code(path)
        return path


setup(
    ext_modules=[
        Extension(
            MODULE,
            sources=[],
            include_dirs=[str(API.parent)],
            libraries=["m"],
            extra_link_args=["-pthread"],
            py_limited_api=True,
        )
    ],
    cmdclass={"build_ext": BuildNative},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
