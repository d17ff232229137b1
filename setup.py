"""Builds the C backends as one abi3 extension. Everything else is in pyproject.toml."""

import platform
import re
from pathlib import Path

from cffi import FFI
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

MODULE = "harness_backends.native._native"
API = Path("backends/native/api.h")

# No contraction: a multiply-add is fused where the source says so and nowhere else, which
# bit-identical logits depend on.
FLAGS = ["-O3", "-g0", "-std=gnu11", "-ffp-contract=off", "-fno-math-errno", "-pthread"]
FLAGS += ["-fvisibility=hidden", "-Wall", "-Wextra"]

# A file named *_<set>.c is compiled with that set's flags, and only for its architecture.
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
INSTRUCTION_SETS = {
    "avx2": ("x86_64", AVX2),
    "avx512": ("x86_64", [*AVX2, "-mavx512f"]),
    "vnni": ("x86_64", [*AVX2, "-mavx512f", "-mavx512vnni"]),
    "bf16": ("x86_64", [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512bf16"]),
    "neon": ("aarch64", []),
    "dotprod": ("aarch64", ["-march=armv8.2-a+dotprod"]),
}
MACHINE = platform.machine().replace("arm64", "aarch64")


class BuildNative(build_ext):
    def build_extension(self, extension: Extension) -> None:
        for source in sorted(Path("backends").rglob("*.c")):
            suffix = source.stem.rpartition("_")[2]
            machine, flags = INSTRUCTION_SETS.get(suffix, (MACHINE, []))
            if machine == MACHINE:
                extension.extra_objects += self.compiler.compile(
                    [str(source)], self.build_temp, extra_postargs=FLAGS + flags
                )
        extension.sources = [self.write_bindings()]
        self.force = True  # setuptools does not know that the objects changed
        super().build_extension(extension)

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
